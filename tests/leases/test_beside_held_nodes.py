"""Nodes that are leased beside those of an allocation, and allocations that follow each other."""

import json
import signal

import pytest

from harness import prices
from harness.leases import FOLLOW_THE_PRICE, pool, slurm_jobs
from harness.training import Digits
from harness.waiting import wait_for

pytestmark = pytest.mark.slurm


def extra(gpu_type, most_nodes, *sbatch_args):
    return pool(gpu_type=gpu_type, gpus=1, most_nodes=most_nodes, sbatch_args=sbatch_args)


def successor(site, *options):
    script = str(site.programs / "examples/ebbtide.sbatch")
    arguments = json.dumps(["--nodes=1", "--gpus-per-node=1", *options, script])
    return f'[successor]\nqueue_wait = "10s"\nsbatch_args = {arguments}\n'


def node_state(site, node):
    """From the whole list: asked for one node, Slurm 22.05 may call an idle one mixed."""
    listed = site.run("sinfo", "--Node", "--noheader", "--format=%N %T").stdout
    return dict(line.split() for line in listed.splitlines())[node]


def other_jobs(site):
    """The Slurm jobs that the instance has submitted, and that have not ended."""
    listed = site.run("squeue", "--noheader", "--states=PENDING,RUNNING", "--format=%A").stdout
    return set(listed.split()) - {site.allocation}


def test_dear_hours_leave_a_leased_node_idle_and_cheap_hours_bring_it_back(site):
    site.configure(FOLLOW_THE_PRICE + extra("v100", 1, "--nodelist=n2"))
    prices.drop(site, prices.flat(20))
    site.sbatch("--gpus-per-node=1", nodes=1)
    assert other_jobs(site) == set()
    digits = Digits(site, "--gpus=2", "--resize=in-place")
    held, leased = digits.wait_to_train_on(2)["nodes"]
    assert (held, leased) == ("n1", f"n2+{other_jobs(site).pop()}")

    prices.drop(site, prices.flat(400))
    wait_for("n2 to be idle", lambda: node_state(site, "n2") == "idle")
    assert site.job(digits.id)["state"] == "paused"

    prices.drop(site, prices.flat(20))
    wait_for("n2 to be leased again", lambda: node_state(site, "n2") != "idle")
    assert digits.finish()["failures"] == 0
    site.ebbtide("down")
    site.wait_until_nothing_runs()
    assert other_jobs(site) == set()


@pytest.mark.full
def test_a_manager_without_gpus_finds_its_leases_again_after_a_crash(site):
    site.configure(extra("a100", 2))
    site.sbatch("--gpus-per-node=0", "--cpus-per-task=1", nodes=1)
    digits = Digits(site, "--gpus=2", "--resize=in-place", "--deadline=20h", "--duration=10m")
    assert digits.submitted["promise"] == "provisional"
    digits.wait_to_train_on(2)
    leases = other_jobs(site)
    site.find("manager").signal(signal.SIGKILL)
    site.wait_for_nodes(3)
    assert other_jobs(site) == leases
    digits.finish()
    wait_for("the leases to be given back", lambda: not other_jobs(site))
    assert slurm_jobs(site, "%A", "%D") == [(lease, "2") for lease in leases]


@pytest.mark.full
def test_a_lease_ends_by_itself_when_no_manager_comes_back(site):
    site.configure('[agent]\ngrace = "15s"\n' + extra("a100", 1))
    site.sbatch("--gpus-per-node=0", nodes=1)
    job = site.submit("--stop-grace=1s", "--", "sleep", "1000")
    site.wait_for_job(job, "it ran", lambda job: job["state"] == "running")
    site.testbed("crash", "n1")
    wait_for("the lease to end", lambda: not other_jobs(site), interval_s=1)


def test_status_shows_why_sbatch_refuses_a_pool(site):
    site.configure(extra("v100", 1, "--partition=nowhere"))
    site.sbatch("--gpus-per-node=0", nodes=1)
    site.submit("--", "true")
    warnings = wait_for("a warning", lambda: site.json("status")["warnings"])
    assert "invalid partition specified: nowhere" in warnings[0]


def test_a_job_completes_across_two_allocations(site):
    site.configure(successor(site, "--nodelist=n2"))
    site.sbatch("--gpus-per-node=1", nodes=1)
    digits = Digits(site, "--gpus=1..2")
    digits.wait_to_train_on(1)
    wait_for("a successor", lambda: other_jobs(site))
    # What Slurm sends ahead of the time limit.
    site.run("scancel", "--batch", "--signal=USR1", site.allocation)
    site.wait_for_allocation_to_end()
    assert site.wait_for_nodes(1)[0]["name"] == "n2"
    assert digits.finish()["failures"] == 0
    site.ebbtide("down")
    wait_for("the queue to empty", lambda: not other_jobs(site))


@pytest.mark.full
def test_a_successor_finishes_the_job_of_a_crashed_batch_host(site):
    site.configure('[agent]\ngrace = "20s"\n' + successor(site, "--nodelist=n3"))
    site.sbatch("--gpus-per-node=1", nodes=2)
    digits = Digits(site, "--gpus=1..2", "--stop-grace=5s", "--checkpoint-interval=2s")
    digits.wait_to_train_on(2)
    wait_for("a successor", lambda: other_jobs(site))
    site.testbed("crash", "n1")
    site.wait_for_allocation_to_end()
    assert site.wait_for_nodes(1)[0]["name"] == "n3"
    digits.finish()


@pytest.mark.full
def test_a_job_completes_when_slurm_requeues_the_allocation(site):
    site.sbatch("--gpus-per-node=1", "--requeue", nodes=1)
    digits = Digits(site, "--gpus=1..2", "--checkpoint-interval=2s")
    digits.wait_to_train_on(1)
    site.run("scontrol", "requeue", site.allocation)
    site.wait_until_nothing_runs()

    def is_started_again():
        # Slurm holds a requeued job back for two minutes.
        site.run("scontrol", "update", f"job={site.allocation}", "starttime=now", check=False)
        return site.processes()

    wait_for("the allocation to start again", is_started_again, interval_s=2)
    site.wait_for_nodes(1)
    assert digits.finish()["failures"] == 0
    assert "resuming from" in site.logs(digits.id)
