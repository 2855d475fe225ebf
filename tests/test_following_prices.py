"""The main job: real training on real Slurm, resized as the price moves."""

import os
import time
from datetime import UTC, datetime, timedelta
from itertools import groupby, pairwise
from pathlib import Path
from statistics import mean, quantiles

import pytest

from harness import prices
from harness.training import Digits
from harness.waiting import wait_for

pytestmark = pytest.mark.slurm

CHEAP, DEAR, RUINOUS = 20, 150, 400
RULE = """
[signals]
folder = "signals"

[budget]
planned = false
steps = [{ above = 100, gpus = 1 }, { above = 300, gpus = 0 }]
"""


def test_a_job_follows_a_dropped_price_file_and_a_tight_deadline_runs_through_dear_hours(site):
    site.configure(RULE)
    prices.drop(site, prices.flat(CHEAP))
    nodes = site.sbatch()
    assert {node["name"]: [gpu["gpu_type"] for gpu in node["devices"]] for node in nodes} == {
        "n1": ["v100", "v100"],
        "n2": ["v100", "v100"],
        "n3": ["a100", "a100"],
        "n4": ["a100", "a100"],
    }
    assert "NVML is not installed" in site.ebbtide("nodes").stdout

    digits = Digits(site, "--gpus=1..3")
    assert len(digits.wait_to_train_on(3)["nodes"]) >= 2
    assert all(worker.uid != 0 for worker in site.workers())
    prices.drop(site, prices.flat(DEAR))
    digits.wait_to_train_on(1)
    prices.drop(site, prices.flat(RUINOUS))
    paused = digits.wait_for("it paused", lambda job: job["state"] == "paused")
    wait_for("its workers to leave", lambda: not site.workers())

    # Its declared length leaves no time to wait for the price to fall.
    urgent = site.submit("--duration=10m", "--deadline=20m", "--", "sleep", "3")
    urgent = site.wait_for_success(urgent)
    assert urgent["ended_at"] <= urgent["deadline"]
    assert site.json("status")["budget_gpus"] == 0
    assert site.job(digits.id)["state"] == "paused"

    prices.drop(site, prices.flat(DEAR))
    digits.wait_to_train_on(1)
    assert digits.sizes()[-1][1] >= paused["step"]
    prices.drop(site, prices.flat(CHEAP))
    digits.wait_to_train_on(3)
    assert digits.finish()["failures"] == 0

    site.submit("--", "sh", "-c", "setsid sleep 600 & sleep 600")
    wait_for("a last worker", site.workers)
    site.ebbtide("down")
    assert not site.workers()
    assert site.wait_for_allocation_to_end() in ("COMPLETING", "COMPLETED")
    site.wait_until_nothing_runs()


def test_by_default_a_job_with_time_to_spare_waits_for_the_cheap_hours(site):
    site.configure('[signals]\nfolder = "signals"\n')
    this_hour = datetime.now(UTC).replace(minute=0, second=0)
    prices.drop(site, prices.hourly(this_hour, [RUINOUS] * 3 + [CHEAP] * 45))
    site.sbatch(nodes=1)
    wait_for("the prices", lambda: site.json("status")["signals"])
    digits = Digits(site, "--gpus=1..2", "--duration=30m", "--deadline=12h")
    explained = site.json("explain", digits.id)
    assert (explained["state"], explained["promise"]) == ("queued", "provisional")
    first_start = datetime.fromisoformat(explained["planned"][0]["start"])
    assert first_start >= this_hour.replace(microsecond=0) + timedelta(hours=3)

    prices.drop(site, prices.hourly(this_hour, [CHEAP] * 3 + [RUINOUS] * 45))
    digits.wait_for("it trained", lambda job: job["step"])
    prices.drop(site, prices.hourly(this_hour, [RUINOUS] * 3 + [CHEAP] * 45))
    digits.wait_for("it paused", lambda job: job["state"] == "paused")
    prices.drop(site, prices.hourly(this_hour, [CHEAP] * 3 + [RUINOUS] * 45))
    assert digits.finish()["failures"] == 0


DAY_S = 360
# A morning and an evening peak, with a sunny noon between them.
GENERATED_DAY = [70, 65, 60, 60, 65, 80, 120, 160, 150, 110, 70, 30]
GENERATED_DAY += [10, 5, 10, 40, 80, 130, 180, 210, 170, 120, 95, 80]


@pytest.mark.full
def test_sizes_follow_a_replayed_day(site):
    """EBBTIDE_REPLAY_FILE names a price file to replay, and EBBTIDE_REPLAY_DAY the day in it."""
    day = datetime.fromisoformat(os.environ.get("EBBTIDE_REPLAY_DAY", "2023-06-14"))
    day = day.replace(tzinfo=UTC)
    file = os.environ.get("EBBTIDE_REPLAY_FILE")
    prices.drop(site, Path(file).read_text() if file else prices.hourly(day, GENERATED_DAY * 2))
    intervals = site.json("signal", "show", "signals/prices.csv")["intervals"]
    of_the_day = [i["value"] for i in intervals if i["start"].startswith(f"{day:%F}")]
    low, high = quantiles(of_the_day, n=3)
    site.configure(f"""
        [signals]
        folder = "signals"
        replay = {{ from = "{day:%FT%TZ}", day = "{DAY_S}s" }}

        [budget]
        planned = false
        steps = [{{ above = {low}, gpus = 2 }}, {{ above = {high}, gpus = 1 }}]
    """)
    site.sbatch(nodes=2)
    digits = Digits(site, "--gpus=1..4", step_s=1.2)

    seen = []
    end = time.monotonic() + DAY_S
    while time.monotonic() < end:
        signals = site.json("status")["signals"]
        job = site.job(digits.id)
        if job["step"]:
            seen += [(s["value_now"], job["size"]) for s in signals if s["kind"] == "price"]
        time.sleep(1)
    for price, samples in groupby(seen, key=lambda sample: sample[0]):
        print(f"{price:8.2f}: sizes {[size for size, _ in groupby(size for _, size in samples)]}")

    assert mean(s for price, s in seen if price <= low) > mean(s for p, s in seen if p > high) + 1
    changes = [after - before for (before, _), (after, _) in pairwise(digits.sizes())]
    assert min(changes) < 0 < max(changes)
    assert digits.finish()["failures"] == 0
