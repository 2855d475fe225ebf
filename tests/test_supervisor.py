"""`ebbtide up` on one machine."""

import re
import signal

import pytest

from harness.waiting import TIMEOUT_S, wait_for

SAVES_WHEN_STOPPED = """
    setsid sleep 600 &
    trap 'sleep 0.2; echo saved >> events; exit 0' TERM
    echo started >> events
    sleep 600 & wait
"""


def events(local):
    file = local.home / "events"
    return file.read_text().split() if file.exists() else []


def up_with_a_job(local):
    local.configure("[agent]\ncpu_slots = 1\n")
    up = local.start("up")
    local.wait_for_nodes(1)
    job = local.submit("--", "sh", "-c", SAVES_WHEN_STOPPED)
    wait_for("the worker", lambda: events(local))
    return up, job


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_lets_jobs_save_and_the_next_start_resumes_them(local, number):
    up, job = up_with_a_job(local)
    up.send_signal(number)
    assert up.wait(TIMEOUT_S) == 0
    assert events(local) == ["started", "saved"]
    assert not local.processes()

    local.start("up")
    wait_for("the job to resume", lambda: events(local) == ["started", "saved", "started"])
    assert local.job(job)["failures"] == 0


def test_a_worker_does_not_inherit_the_signals_that_nohup_ignores(local):
    local.command_line = lambda argv: ["nohup", *argv]
    local.start("up")
    local.wait_for_nodes(1)
    job = local.submit("--", "sh", "-c", "trap 'echo heard' HUP; kill -HUP $$")
    local.wait_for_success(job)
    assert local.logs(job).split() == ["heard"]


def test_down_ends_the_supervisor(local):
    up, _ = up_with_a_job(local)
    local.ebbtide("down")
    assert events(local) == ["started", "saved"]
    assert up.wait(TIMEOUT_S) == 0
    assert not local.processes()


def test_a_killed_supervisor_still_lets_jobs_save_and_leaves_nothing(local):
    up, _ = up_with_a_job(local)
    up.kill()
    local.wait_until_nothing_runs()
    assert events(local) == ["started", "saved"]


def test_a_stop_while_the_manager_is_dead_still_lets_jobs_save(local):
    up, _ = up_with_a_job(local)
    local.find("manager").signal(signal.SIGKILL)
    up.terminate()
    assert up.wait(TIMEOUT_S) == 0
    assert events(local) == ["started", "saved"]
    assert not local.processes()


def test_a_killed_agent_leaves_no_process_and_is_replaced(local):
    up_with_a_job(local)

    def sleepers():
        return {process.pid for process in local.processes() if process.argv[0] == "sleep"}

    old = wait_for("the daemon", lambda: len(found := sleepers()) == 2 and found)
    local.find("agent").signal(signal.SIGKILL)
    wait_for("the old worker to be gone", lambda: not sleepers() & old)
    wait_for("the job to start again", lambda: events(local) == ["started", "started"])


def test_a_second_ctrl_c_kills_a_job_that_will_not_stop(local):
    up = local.start("up")
    local.wait_for_nodes(1)
    deaf = "trap 'echo asked >> events' TERM; echo started >> events; while :; do sleep 0.1; done"
    local.submit("--stop-grace=1h", "--", "sh", "-c", deaf)
    wait_for("the worker", lambda: events(local))
    wait_for("the supervisor to end", lambda: up.send_signal(signal.SIGINT) or up.poll())
    assert up.returncode == 130
    local.wait_until_nothing_runs()


def test_a_bad_configuration_is_refused_before_anything_starts(local):
    local.configure("[slurm]\nsrun_arguments = []\n")
    refused = local.ebbtide("up", check=False)
    assert refused.returncode == 1
    assert all(word in refused.stderr for word in ("ebbtide.toml", "srun_arguments", "srun_args"))
    assert not local.state_dir.exists()


def test_a_second_supervisor_is_refused_and_disturbs_nothing(local):
    up_with_a_job(local)
    agent = local.find("agent")
    refused = local.ebbtide("up", check=False)
    assert refused.returncode == 1
    assert str(local.state_dir) in refused.stderr
    assert local.find("agent").pid == agent.pid
    assert events(local) == ["started"]


def test_the_example_configuration_holds_with_every_setting_switched_on(local):
    example = (local.programs / "examples/ebbtide.toml").read_text()
    example = re.sub(r"^#(?=\S)", "", example, flags=re.MULTILINE)
    local.configure(example.replace("ib0", "lo"))
    up = local.start("up")
    wait_for("an answer", lambda: up.poll() or local.ebbtide("status", check=False).returncode == 0)
    assert up.poll() is None


def test_dismissed_agents_stay_away_while_a_client_holds_up_the_manager(local):
    up, _ = up_with_a_job(local)
    local.start("events", "--follow")
    wait_for("the client", lambda: "was submitted\n" in local.output())
    up.send_signal(signal.SIGUSR1)
    assert up.wait(TIMEOUT_S) == 0
    assert "starting it again" not in local.output()
