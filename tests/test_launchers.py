"""A pasted torchrun or `accelerate launch` gives one job with the right ranks."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from harness.waiting import wait_for
from recipe import Remote

ON_TWO_NODES = ["0/3 local 0", "1/3 local 0", "2/3 local 1"]


@pytest.fixture
def user(local):
    """Nodes `a` and `b`, with one and two CPU slots."""
    local.environment["PATH"] = f"{Path(sys.executable).parent}:{local.environment['PATH']}"
    shutil.copy(local.programs / "tests/scripts/ranks.py", local.home)
    local.configure("[network]\ninterface = 'lo'\n")
    local.start("manager")
    for node, slots in ("a", 1), ("b", 2):
        local.start("agent", "--node", node, "--host=127.0.0.1", f"--cpu-slots={slots}")
    local.wait_for_nodes(2)
    return local


def ranks_of(user, job, rest):
    user.wait_for_success(job)
    return sorted(re.findall(rf"^rank (.*) {rest}$", user.logs(job), re.MULTILINE))


@pytest.mark.parametrize(
    "launcher",
    [
        "torchrun --standalone --nproc_per_node=2",
        "accelerate launch --num_processes 8 --mixed_precision no",
        pytest.param("python -m torch.distributed.run --run-path", marks=pytest.mark.full),
        pytest.param("accelerate launch --multi_gpu --num_processes 2", marks=pytest.mark.full),
    ],
)
def test_a_launcher_starts_one_rank_for_each_gpu_on_unequal_nodes(user, launcher):
    if "accelerate" in launcher:
        pytest.importorskip("accelerate")
    job = user.submit("--gpus=3", "--retries=0", "--", *launcher.split(), "ranks.py", "{size}")
    assert ranks_of(user, job, "sum 3 3") == ON_TWO_NODES


def test_a_script_with_more_than_a_launcher_runs_once(user):
    script = "echo before && torchrun --nproc_per_node=8 ranks.py x && python -c 'print(\"after\")'"
    job = user.submit("--gpus=2", "--retries=0", "--", "sh", "-c", script)
    assert ranks_of(user, job, "sum 1 x") == ["0/2 local 0", "1/2 local 1"]
    assert re.findall("before|after", user.logs(job)) == ["before", "after"]


def test_a_batch_file_for_several_nodes_gives_one_job(user):
    (user.home / "job").write_text(
        "#!/bin/bash\n#SBATCH --nodes=3 --gres=gpu:1\n"
        "head=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -1)\n"
        "srun torchrun --nnodes=3 --rdzv_backend=c10d --rdzv_endpoint=$head:29500 ranks.py x\n"
    )
    assert ranks_of(user, user.submit("--retries=0", "job"), "sum 3 x") == ON_TWO_NODES


def test_a_launcher_passes_on_the_stop_signal_and_a_ranks_failure(user):
    (user.home / "rank").write_text(
        "[ -e resumed ] && { [ $RANK = 1 ] && exit 5; exec sleep 999; }\n"
        "trap 'echo saved; exit' USR1; echo ready; while sleep 0.1; do :; done\n"
    )
    options = ["--gpus=2", "--resize=restart", "--stop-signal=USR1", "--retries=0"]
    job = user.submit(*options, "--", "sh", "-c", "torchrun --no-python sh rank && touch next")
    wait_for("both ranks", lambda: user.logs(job).count("ready") == 2)
    restriction = user.json("restrict", "--gpus=0", "--for=1h")["id"]
    wait_for("both to save", lambda: user.logs(job).count("saved") == 2)
    (user.home / "resumed").touch()
    user.ebbtide("restrict", "lift", restriction)
    assert user.ebbtide("wait", job, check=False).returncode == 5
    assert not (user.home / "next").exists()


@pytest.mark.full
def test_a_job_under_torchrun_is_resized_in_place_while_its_script_is_edited(user):
    remote = Remote(user.home / "script")
    script = Path(shutil.copy(remote.command[1], user.home / "train.py"))
    launcher = ["torchrun", "--standalone", "--nproc_per_node=2", script]
    job = user.submit("--gpus=2..2", "--resize=in-place", "--", *launcher, *remote.command[2:])

    def await_size(size):
        user.wait_for_job(job, f"size {size}", lambda _: size in [n for _, n in remote.steps()])

    await_size(2)
    script.write_text("raise SystemExit('the next experiment')")
    user.ebbtide("resize", job, "--gpus=3..3")
    await_size(3)
    remote.hurry()
    assert user.wait_for_success(job)["failures"] == 0
    remote.assert_result_is_that_of_one_undisturbed_worker()
