"""Leases in a queue that they share with others."""

from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest

from harness.leases import (
    keep_queue_busy,
    occupy,
    pool,
    slurm_jobs,
    start_manager,
    successor,
    wait_for_lease,
    wait_for_reason,
    wait_for_states,
    wait_for_warning,
)
from harness.waiting import wait_for

pytestmark = pytest.mark.slurm


def test_behind_a_steady_queue_a_lease_starts_no_later_than_the_same_job_submitted_after_it(centre):
    start_manager(centre, pool())
    keep_queue_busy(centre, jobs=8, seconds=15, options="-C v100")
    job = centre.submit("--gpus=2", "--", "true")
    wait_for("a lease", lambda: slurm_jobs(centre, "%A"))
    shape = "-p gpu --gres=gpu:v100:2 -t 60 --exclusive --job-name=a-plain --wrap=true"
    centre.run("sbatch", *shape.split())
    centre.wait_for_success(job)
    wait_for_states(centre, "COMPLETED", of="plain")
    wait_for_states(centre, "COMPLETED")
    [(asked, lease)], [(plain,)] = (
        slurm_jobs(centre, "%V", "%S"),
        slurm_jobs(centre, "%S", of="plain"),
    )
    print(f"asked for at {asked}; the lease started at {lease}, the plain job at {plain}")
    assert asked < lease <= plain


def test_slurms_reason_and_estimate_are_shown_and_a_promise_follows_them(centre):
    start_manager(centre, pool())
    others = occupy(centre, "n1", "n2", minutes=120)
    job = centre.submit("--gpus=2", "--duration=5m", "--deadline=1h", "--", "true")
    lease = wait_for_lease(centre, "an estimate", lambda lease: lease["expected_start"])
    wait = datetime.fromisoformat(lease["expected_start"]) - datetime.now(UTC)
    assert timedelta(minutes=110) < wait <= timedelta(minutes=121)
    assert (lease["state"], lease["reason"], lease["billed_s"]) == ("PENDING", "Resources", 0)
    centre.wait_for_job(job, "its promise broke", lambda job: job["promise"] == "broken")
    wait_for_reason(centre, job, f"Slurm job {lease['id']} (pool v100) is pending on Resources")
    for command in ("status", "nodes", "events"):
        assert "Resources" in centre.ebbtide(command).stdout
    another = centre.ebbtide("submit", "--duration=5m", "--deadline=1h", "--", "true", check=False)
    assert another.returncode == 1

    centre.testbed.shell(f"scancel {others[0]}")
    assert centre.wait_for_success(job)["promise"] == "firm"
    assert slurm_jobs(centre, "%A") == [(str(lease["id"]),)]


def test_a_lease_that_can_never_start_is_a_fault_and_the_next_pool_is_tried(make_site):
    site = make_site(SITE=1, ACCOUNTING=1)
    site.testbed.shell(
        "sacctmgr -i add qos narrow MaxTRESPerJob=gres/gpu=1\n"
        "sacctmgr -i modify user alice set qos+=narrow"
    )
    start_manager(site, pool("narrow", sbatch_args=["--qos=narrow"]) + pool())
    job = site.submit("--gpus=2", "--", "true")
    warning = wait_for_warning(site, "QOSMaxGRESPerJob")
    assert "pool narrow" in warning
    assert "ask for no more GPUs" in warning
    site.wait_for_success(job)
    assert len(slurm_jobs(site, "%A", of="narrow")) == 1


def test_a_held_successor_is_a_fault_and_nothing_is_promised_beyond_the_manager(centre):
    start_manager(centre, pool() + successor(), minutes=60)
    options = ["--resize=restart", "--duration=3h", "--deadline=20h"]
    job = centre.submit(*options, "--", "sleep", "9999")
    held = wait_for_lease(centre, "a successor", lambda lease: not lease["pool"])
    centre.run("scontrol", "hold", held["id"])
    assert "scontrol release" in wait_for_warning(centre, "JobHeldUser")
    centre.wait_for_job(job, "its promise broke", lambda job: job["promise"] == "broken")
    centre.run("scontrol", "release", held["id"])
    centre.wait_for_job(job, "it was promised again", lambda job: job["promise"] != "broken")


def announce_maintenance(centre):
    centre.testbed.shell(
        "scontrol create reservation starttime=now+2hours duration=8:00:00 users=root "
        "flags=maint,ignore_jobs nodes=n[1-4]"
    )


@pytest.mark.parametrize("length", [["--duration=30s"], []], ids=["known", "unknown"])
def test_a_short_job_runs_before_maintenance_on_a_pool_of_long_leases(centre, length):
    announce_maintenance(centre)
    start_manager(centre, pool(time_limit="12h"))
    centre.wait_for_success(centre.submit(*length, "--", "true"))
    assert len(slurm_jobs(centre, "%A")) == 1


@pytest.mark.parametrize("most_nodes", [2, pytest.param(1, marks=pytest.mark.full)])
def test_a_short_job_passes_a_long_one_that_waits_for_maintenance(centre, most_nodes):
    announce_maintenance(centre)
    start_manager(centre, pool(time_limit="12h", most_nodes=most_nodes))
    long = centre.submit("--gpus=2", "--duration=3h", "--", "true")
    wait_for_reason(centre, long, "maintenance")
    centre.wait_for_success(centre.submit("--duration=30s", "--", "true"))


def test_no_node_idles_while_a_rigid_job_waits_for_its_other_node(centre):
    start_manager(centre, pool())
    [other] = occupy(centre, "n2")
    job = centre.submit("--gpus=4", "--duration=1m", "--", "true")
    wait_for_lease(centre, "an estimate", lambda lease: lease["expected_start"])
    assert slurm_jobs(centre, "%T", "%D") == [("PENDING", "2")]
    centre.testbed.shell(f"scancel {other}")
    centre.wait_for_success(job)
    wait_for_states(centre, "COMPLETED")


def test_with_two_jobs_allowed_a_rigid_job_spans_nodes_and_a_malleable_one_says_its_limit(
    make_site,
):
    site = make_site(SITE=1, ACCOUNTING=1)
    site.testbed.shell(
        "sacctmgr -i add qos two MaxJobsPerUser=2\n"
        "sacctmgr -i modify user alice set qos=two defaultqos=two"
    )
    start_manager(site, pool())
    site.wait_for_success(site.submit("--gpus=4", "--", "true"))
    wait_for_states(site, "COMPLETED")
    job = site.submit("--gpus=1..4", "--resize=restart", "--", "sleep", "9999")
    site.wait_for_job(job, "it ran on one node", lambda job: job["size"] == 2)
    wait_for_reason(site, job, "QOSMaxJobsPerUserLimit")
    wait_for_states(site, "COMPLETED", "RUNNING", "PENDING")


@pytest.mark.full
def test_with_200_leases_slurm_gets_one_query_in_10_s(centre):
    calls = centre.home / "calls"
    # With Slurm's estimates, the plan would see that most of them come too late to be of use.
    [other] = occupy(centre, "n2")
    start_manager(centre, pool(most_nodes=200, sbatch_args=[f"--dependency=afterany:{other}"]))
    centre.submit("--array=0-199", "--gpus=2", "--duration=20m", "--", "sleep", "9999")
    wait_for("200 leases", lambda: len(slurm_jobs(centre, "%A")) == 200, interval_s=2)
    for tool in ("squeue", "scontrol", "sinfo", "sacct", "sbatch", "scancel"):
        centre.wrap(tool, f'echo {tool} $(date +%s.%N) >>{calls}; exec $real "$@"')
    wait_for("six calls", lambda: calls.exists() and len(calls.read_text().splitlines()) >= 6)
    tools, times = zip(*map(str.split, calls.read_text().splitlines()), strict=True)
    assert set(tools) == {"squeue"}
    assert min(later - earlier for earlier, later in pairwise(map(float, times))) >= 10
    assert len(slurm_jobs(centre, "%A")) == 200
