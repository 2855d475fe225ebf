"""A job on two nodes ends with the right weights, whatever fails under it."""

import signal
import time

import pytest

from harness.training import Digits
from harness.waiting import wait_for

pytestmark = pytest.mark.slurm

ONE_GPU_EACH = "--gpus-per-node=1"
SHORT_GRACE = '[agent]\ngrace = "20s"\n'


def train_on_two_nodes(site, *options):
    site.sbatch(ONE_GPU_EACH, nodes=2)
    digits = Digits(site, "--gpus=1..2", *options)
    assert digits.wait_to_train_on(2)["nodes"] == ["n1", "n2"]
    return digits


def worker_ids(site):
    return {worker.pid for worker in site.workers()}


def test_workers_train_on_through_a_killed_manager_and_regroup_after_a_killed_agent(site):
    digits = train_on_two_nodes(site)
    workers, step = worker_ids(site), site.job(digits.id)["step"]
    started = site.json("status")["started_at"]
    site.find("manager").signal(signal.SIGKILL)
    site.wait_for_nodes(2)
    assert site.json("status")["started_at"] != started
    digits.wait_for("it reported again", lambda job: (job["step"] or 0) > step + 5)
    assert worker_ids(site) == workers

    site.find("agent", "n2").signal(signal.SIGKILL)
    wait_for("the agent's worker to die", lambda: len(worker_ids(site) & workers) == 1)
    wait_for("a smaller generation", lambda: 1 in dict(digits.sizes()))
    digits.wait_to_train_on(2)
    assert len(worker_ids(site) & workers) == 1
    digits.finish()


@pytest.mark.full
def test_a_job_carries_on_without_a_crashed_node(site):
    digits = train_on_two_nodes(site)
    site.testbed("crash", "n2")
    assert digits.wait_to_train_on(1)["nodes"] == ["n1"]
    digits.finish()
    wait_for("the supervisor to give up the node", lambda: "has lost n2" in site.output())


@pytest.mark.full
def test_a_node_that_is_unplugged_for_40_s_stops_its_own_worker(site):
    site.configure(SHORT_GRACE)
    digits = train_on_two_nodes(site, "--stop-grace=5s")
    site.testbed("unplug", "n2")
    plug_at = time.monotonic() + 40
    wait_for("the cut-off worker to stop", lambda: len(site.workers()) == 1)
    time.sleep(max(0, plug_at - time.monotonic()))
    site.testbed("plug", "n2")
    assert digits.wait_to_train_on(1)["nodes"] == ["n1"]
    digits.finish()


@pytest.mark.full
def test_agents_end_the_allocation_of_a_crashed_batch_host_and_the_next_one_finishes_the_job(site):
    site.configure(SHORT_GRACE)
    digits = train_on_two_nodes(site, "--stop-grace=5s", "--checkpoint-interval=2s")
    site.testbed("crash", "n1")
    assert site.wait_for_allocation_to_end() in ("COMPLETING", "CANCELLED")
    site.wait_until_nothing_runs()
    site.testbed("boot", "n1")
    site.sbatch(ONE_GPU_EACH, nodes=2)
    digits.finish()


@pytest.mark.full
def test_a_job_loses_no_step_between_two_allocations(site):
    digits = train_on_two_nodes(site)
    step = site.job(digits.id)["step"]
    site.run("scancel", "--batch", "--signal=USR1", site.allocation)
    assert site.wait_for_allocation_to_end() in ("COMPLETING", "COMPLETED")
    site.wait_until_nothing_runs()

    site.sbatch(ONE_GPU_EACH, nodes=2)
    assert digits.finish()["failures"] == 0
    assert digits.sizes()[-1][1] >= step


@pytest.mark.full
def test_a_job_that_exits_with_0_when_its_allocation_is_cancelled_has_not_succeeded(site):
    site.sbatch(ONE_GPU_EACH, nodes=2)
    job = site.submit("--", "sh", "-c", "trap 'exit 0' TERM; touch ready; sleep 600 & wait")
    ready = site.home / "ready"
    wait_for("the worker", ready.exists)
    site.run("scancel", site.allocation)
    site.wait_until_nothing_runs()

    ready.unlink()
    site.sbatch(ONE_GPU_EACH, nodes=2)
    site.wait_for_job(job, "it ran again", lambda _: ready.exists())
