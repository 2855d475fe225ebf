"""What a researcher is told about a deadline, on real Slurm."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from harness.training import Digits

pytestmark = pytest.mark.slurm


def time_until(text):
    return datetime.fromisoformat(text) - datetime.now(UTC)


def test_a_hopeless_deadline_is_declined_with_one_that_can_be_promised(site):
    site.sbatch(nodes=2)
    long_job = ["--gpus=2", "--duration=10h", "--", "sleep", "600"]
    declined = site.ebbtide("--json", "submit", "--deadline=1h", *long_job, check=False)
    assert declined.returncode == 1
    assert "The earliest that can be" in declined.stderr
    assert site.json("jobs") == []

    earliest = json.loads(declined.stdout)["earliest_promise"]
    assert timedelta(hours=10) < time_until(earliest) < timedelta(hours=24)
    # The earliest promise moves on with the clock.
    deadline = datetime.fromisoformat(earliest) + timedelta(minutes=10)
    accepted = site.json("submit", f"--deadline={deadline:%FT%TZ}", *long_job)
    assert accepted["promise"] in ("firm", "provisional")


def test_a_promise_that_rests_on_a_wrong_duration_is_corrected_by_learning_and_kept(site):
    site.sbatch(nodes=2)
    digits = Digits(site, "--duration=8h", "--deadline=20h", step_s=0.2)
    assert digits.submitted["promise"] == "provisional"
    assert time_until(digits.submitted["expected_finish"]) > timedelta(hours=7)

    learned = digits.wait_for("its promise was firm", lambda job: job["promise"] == "firm")
    assert time_until(learned["expected_finish"]) < timedelta(hours=1)
    job = digits.finish()
    assert job["ended_at"] <= job["deadline"]
