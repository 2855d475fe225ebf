"""`ebbtide.Client` and `ebbtide.Worker` against a real manager."""

import csv
import os
import re
import signal
import sys
from datetime import datetime, timedelta, timezone

import pytest

import ebbtide


@pytest.fixture
def client(local):
    local.configure("[agent]\ncpu_slots = 2\n")
    local.start("up")
    local.wait_for_nodes(1)
    with ebbtide.Client(local.state_dir, patience=300) as client:
        yield client


def test_a_script_without_pytorch_reports_asks_to_grow_and_is_restarted(client, local):
    job = client.submit(
        [sys.executable, local.programs / "tests/scripts/counting.py", "{size}", "{restart_count}"],
        resize="restart",
        stop_signal="USR1",
        profile="count",
        retries=0,
        directory=local.home,
        environment=local.environment,
    )
    changes = client.watch(job.id)
    next(job for job in changes if job.step)
    (local.home / "grow").touch()
    next(job for job in changes if job.size == 2)
    saved = int((job.checkpoint_dir / "step").read_text())
    # The step of the old size still shows at first, and only the second new one is timed.
    grown = next(job for job in changes if job.step > saved + 1)
    assert grown.total_steps == 1_000_000

    local.find("manager").signal(signal.SIGKILL)
    (local.home / "enough").touch()
    *_, ended = changes
    assert (ended.state, ended.failures) == ("succeeded", 0)
    logs = client.logs(job.id)
    assert re.findall(r"saved (\d+)", logs) == [str(saved)]
    assert f"rank 1 of 2 begins at {saved}, given ['2', '1']" in logs

    rows = client.measured_speeds("count")
    (step_s,) = (row["step_s"] for row in rows if row["gpus"] == 2)
    printed = list(csv.DictReader(local.ebbtide("profile", "count").stdout.splitlines()))
    for speeds in rows, printed:
        job = {"gpus": {2}, "speeds": speeds, "steps": int(36_000 / step_s)}
        with pytest.raises(ebbtide.DeclinedError):
            client.submit(["true"], deadline=timedelta(hours=10), **job)
        client.wait(client.submit(["true"], deadline=timedelta(hours=11.5), **job).id)
    with pytest.raises(ValueError, match="give steps"):
        client.submit(["true"], speeds=rows, steps=[("other", 5)])


def test_jobs_can_be_listed_resized_cancelled_and_awaited(client):
    job = client.submit(["sleep", "1000"], name="nap", resize="restart")
    assert [(each.id, each.name) for each in client.jobs()] == [(job.id, "nap")]
    client.resize(job.id, 2, 2)
    next(job for job in client.watch(job.id) if job.size == 2)
    client.cancel(job.id)
    assert client.wait(job.id).state == client.job(job.id).state == "cancelled"
    with pytest.raises(ebbtide.RefusedError, match="ended"):
        client.cancel(job.id)

    failed = client.wait(client.submit(["sh", "-c", "exit 3"], retries=0).id)
    assert (failed.state, failed.exit_code) == ("failed", 3)


def test_a_batch_file_gives_its_size_and_warns_of_what_is_ignored(client, tmp_path):
    (tmp_path / "job").write_text("#!/bin/sh\n#SBATCH -G 2 -p gpu\necho $SLURM_GPUS\n")
    with pytest.warns(UserWarning, match="ignored in job: -p gpu"):
        job = client.submit(["job"], output="out", directory=tmp_path)
    client.wait(job.id)
    assert (tmp_path / "out").read_text() == "2\n"


def test_a_held_sweep_and_its_summary_are_changed_released_and_run_again(client):
    member = ["sh", "-c", 'test "$0" = 0 -o -n "$FIXED"', "{index}"]
    sweep = client.submit(member, array=range(2), hold=True, retries=0, duration=timedelta(hours=1))
    summary = client.submit(["true"], after=[sweep.id], now=True, duration=timedelta(hours=1))
    assert (sweep.held, sweep.members["queued"]) == (True, 2)
    client.release(sweep.id)
    assert client.wait(sweep.id).members["failed"] == 1
    assert "after job" in client.wait(summary.id).reason
    states = [(job.array_index, job.state) for job in client.jobs(array=sweep.id)]
    assert states == [(0, "succeeded"), (1, "failed")]

    client.rerun(sweep.id, environment={**os.environ, "FIXED": "1"})
    assert client.wait(client.rerun(summary.id).id).state == "succeeded"

    job = client.submit(["sleep", "1000"], resize="restart", duration=timedelta(hours=5))
    with pytest.raises(ebbtide.DeclinedError):
        client.update(job.id, deadline=timedelta(hours=1))
    client.update(job.id, deadline=timedelta(hours=9), priority=2)
    client.update(job.id, no_deadline=True)
    assert client.hold(job.id).held


def test_a_refusal_carries_its_reason(client, local, tmp_path):
    with pytest.raises(ebbtide.DeclinedError) as declined:
        client.submit(["true"], duration=timedelta(hours=5), deadline=timedelta(hours=1))
    assert declined.value.earliest_promise > datetime.now(timezone.utc) + timedelta(hours=4)
    with pytest.raises(ebbtide.RefusedError, match="77"):
        client.cancel(77)
    with pytest.raises(TypeError, match="lists"):
        client.submit("python train.py")
    with pytest.raises(TypeError, match="pair"):
        client.submit(["true"], gpus="1..2")
    with pytest.raises(TypeError, match="stop_grace=30 must be a timedelta"):
        client.submit(["true"], stop_grace=30)
    with pytest.raises(TypeError, match="number"):
        client.job("last")
    (tmp_path / "wrong").write_text("not a token")
    with (
        ebbtide.Client(local.state_dir, token_file=tmp_path / "wrong") as stranger,
        pytest.raises(ebbtide.RefusedError, match="token"),
    ):
        stranger.jobs()
    assert client.jobs() == []
    client.close()
    with pytest.raises(ebbtide.ManagerAwayError, match="closed"):
        client.jobs()


def test_a_missing_manager_is_named_with_the_remedy(tmp_path):
    with pytest.raises(ebbtide.EbbtideError, match="ebbtide up"):
        ebbtide.Client(tmp_path)
    (tmp_path / "admin.token").write_text("secret")
    with pytest.raises(ebbtide.ManagerAwayError, match=r"no manager is running.*ebbtide up"):
        ebbtide.Client(tmp_path, patience=0).submit(["true"])
