"""A job runs its code as it was submitted, and its output appears as it is printed."""

import shutil
import sys

import pytest

from harness.waiting import wait_for

TRAIN = """
import importlib.util, inspect, multiprocessing, pathlib, sys
import helper, package.inner, space.part

def version(_=None):
    return "script 1"

if __name__ == "__main__":
    here = pathlib.Path(__file__).parent
    spec = importlib.util.spec_from_file_location("config", here / "configs/base.py")
    spec.loader.exec_module(config := importlib.util.module_from_spec(spec))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        spawned = pool.apply(version)
    print("got", version(), spawned, helper.V, package.inner.V, space.part.V, config.V,
          inspect.getsource(version).split()[-1], inspect.getsource(helper).strip(),
          (here / "data").read_text(), sys.argv[1:], sys.path[0] == str(here))
"""
AS_SUBMITTED = """got script 1 script 1 1 1 1 1 1" V = 1 new data ['a'] True"""
MODULES = ("helper.py", "package/inner.py", "space/part.py", "configs/base.py")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def user(local):
    local.configure("[agent]\ncpu_slots = 2\n")
    local.start("up")
    local.wait_for_nodes(1)
    return local


def run_after(user, change, *arguments):
    """Submits a job, makes the change while it is queued, and returns its output."""
    restriction = user.json("restrict", "--gpus=0", "--for=1h")["id"]
    job = user.submit("--retries=0", *arguments)
    change()
    user.ebbtide("restrict", "lift", restriction)
    user.ebbtide("wait", job, check=False)
    return user.logs(job)


@pytest.mark.parametrize("how", ["script", "module", "shell"])
@pytest.mark.parametrize("change", ["edited", "removed"])
def test_a_job_runs_the_code_that_was_submitted(user, how, change):
    project = user.home / "project"
    write(project, dict.fromkeys(MODULES, "V = 1\n") | {"package/__init__.py": ""})
    write(
        project, {"train.py": TRAIN, "run.sh": f'cd "$(dirname $0)"; {sys.executable} train.py a'}
    )
    command = {
        "script": [sys.executable, "project/train.py", "a"],
        "module": ["sh", "-c", f"cd project && {sys.executable} -m train a"],
        "shell": ["bash", "project/run.sh"],
    }[how]

    def next_experiment():
        shutil.rmtree(project)
        write(project, {"data": "new data"})
        if change == "edited":
            write(project, dict.fromkeys(MODULES, "V = 2\n") | {"run.sh": "exit 1"})
            write(project, {"train.py": "\n\n" + TRAIN.replace("script 1", "script 2")})
            # Leaves .pyc files of the new code.
            assert "script 2 2 2 2 2" in user.run(sys.executable, project / "train.py").stdout

    output = run_after(user, next_experiment, "--", *command)
    assert AS_SUBMITTED in output
    assert "helper.py has changed; the job runs it as it was submitted" in output


def test_a_traceback_quotes_the_lines_that_ran(user):
    write(user.home, {"train.py": "raise KeyError(6 * 7)\n"})
    edit = {"train.py": "print('next')\n"}
    output = run_after(user, lambda: write(user.home, edit), "--", sys.executable, "train.py")
    assert "raise KeyError(6 * 7)" in output
    assert user.job(1)["exit_code"] == 1


def test_a_trainings_record_has_the_digest_of_the_code_that_ran(user):
    script = "from ebbtide.torch._script import code_digest; print('digest', code_digest())"
    write(user.home, {"train.py": script})
    expected = user.run(sys.executable, "train.py").stdout
    edit = {"train.py": "print('next')"}
    assert expected in run_after(user, lambda: write(user.home, edit), sys.executable, "train.py")


def test_live_code_is_read_at_the_start(user):
    write(user.home, {"train.py": "print('old')"})
    edit, command = {"train.py": "print('new')"}, ["--", sys.executable, "train.py"]
    assert run_after(user, lambda: write(user.home, edit), "--live-code", *command) == "new\n"


def test_a_job_that_submits_another_gives_it_the_present_code_and_the_sites_customizing(user):
    write(user.home, {"site/sitecustomize.py": "print('site')", "second.py": "print('old')"})
    user.environment["PYTHONPATH"] = str(user.home / "site")
    script = f"echo 'print(2)' > second.py; ebbtide submit -- {sys.executable} second.py"
    user.wait_for_success(user.submit("--", "sh", "-c", script))
    user.wait_for_success(2)
    assert user.logs(2) == "site\n2\n"


def test_a_line_appears_as_it_is_printed_and_outlasts_a_cancel(user):
    code = "import time; size = 'own'; print(f'{size}'); time.sleep(999)"
    job = user.submit("--output=out", "--", sys.executable, "-c", code)
    wait_for("the line", lambda: user.logs(job) == "own\n")
    user.ebbtide("cancel", job)
    wait_for("the file", lambda: (user.home / "out").read_text() == "own\n")
