"""Leases and managers that end, whether or not Ebbtide wants them to."""

import subprocess

import pytest

from harness import prices
from harness.leases import (
    Saver,
    assert_gpu_hours_agree_with_sacct,
    occupy,
    pool,
    slurm_jobs,
    start_manager,
    successor,
    wait_for_lease,
    wait_for_states,
    wait_for_warning,
)
from harness.waiting import wait_for

pytestmark = pytest.mark.slurm

# So long that a test would time out if anything waited for it.
LONG_GRACE = '[agent]\ngrace = "1h"\n'
SHORT_GRACE = '[agent]\ngrace = "3s"\nreport_interval = "1s"\n'
UNTIL_TOLD = [
    "sh",
    "-c",
    "[ $RANK = 0 ] && echo run >>runs; until [ -e finish ]; do sleep 0.2; done",
]


def test_a_node_without_a_route_back_is_given_up_shown_avoided_and_counted(make_site):
    site = make_site(SITE=1, ACCOUNTING=1)
    start_manager(site, pool())
    site.testbed("cut", "n1", "c1")
    [other] = occupy(site, "n2")
    job = site.submit("--", "true")
    assert "[network]" in wait_for_warning(site, "gave up on n1: it cannot reach the manager at c1")
    wait_for("a second lease", lambda: len(slurm_jobs(site, "%A")) == 2)
    site.testbed.shell(f"scancel {other}")
    site.wait_for_success(job)
    wait_for_states(site, "FAILED", "COMPLETED")
    assert slurm_jobs(site, "%N") == [("n1",), ("n2",)]
    assert site.json("status")["warnings"] == []
    assert_gpu_hours_agree_with_sacct(site)


def test_a_manager_on_a_login_node_runs_jobs_on_leases_alone(centre):
    centre.configure(pool())
    variables = [f"{name}={value}" for name, value in centre.environment.items()]
    with (centre.home / "up.out").open("w") as log:
        line = centre.command_line(["env", *variables, "ebbtide", "up"])
        up = subprocess.Popen(line, stdout=log, stderr=log)
    wait_for("the manager", lambda: centre.ebbtide("status", check=False).returncode == 0)
    job = centre.submit("--gpus=1", "--", "sh", "-c", "echo on $(hostname).")
    centre.wait_for_success(job)
    assert "on n1." in centre.logs(job)
    assert all("+" in node["name"] for node in centre.json("nodes"))
    centre.ebbtide("down")
    assert up.wait() == 0
    wait_for_states(centre, "COMPLETED")


def test_a_preempted_job_saves_in_the_grace_and_goes_on_elsewhere_at_once(centre):
    start_manager(centre, LONG_GRACE + pool(partition="scavenge"))
    saver = Saver(centre)
    saver.wait_until("started", 1)
    [(node,)] = slurm_jobs(centre, "%N")
    centre.testbed.shell(f"sbatch -p urgent -w {node} --gres=gpu:2 --wrap 'sleep 999'", "bob")
    saver.wait_until("started", 2)
    assert (saver.count("saved"), centre.job(saver.id)["failures"]) == (1, 0)
    assert "was preempted or cancelled" in centre.ebbtide("events").stdout


def test_scancel_of_a_lease_or_of_the_manager_lets_jobs_save_and_ends_the_leases(centre):
    start_manager(centre, LONG_GRACE + pool())
    saver = Saver(centre)
    saver.wait_until("started", 1)
    centre.run("scancel", slurm_jobs(centre, "%A")[0][0])
    saver.wait_until("started", 2)
    assert saver.count("saved") == 1

    centre.run("scancel", centre.allocation)
    wait_for_states(centre, "CANCELLED", "COMPLETED")
    assert saver.count("saved") == 2
    assert "released by the manager" in max(centre.state_dir.glob("leases/*")).read_text()


def test_a_manager_that_is_cancelled_with_its_successor_ends_its_leases(centre):
    start_manager(centre, LONG_GRACE + pool() + successor())
    saver = Saver(centre)
    saver.wait_until("started", 1)
    next_one = wait_for_lease(centre, "a successor", lambda lease: not lease["pool"])["id"]
    centre.run("scancel", next_one)
    centre.run("scancel", centre.allocation)
    wait_for_states(centre, "COMPLETED")
    assert saver.count("saved") == 1


def test_scancel_of_a_held_allocation_lets_jobs_save(site):
    site.sbatch(nodes=1)
    saver = Saver(site)
    saver.wait_until("started", 1)
    site.run("scancel", site.allocation)
    site.wait_until_nothing_runs()
    assert saver.count("saved") == 1


def test_a_rigid_job_and_a_place_in_the_queue_outlast_a_long_handover(centre):
    # The handover lasts twice as long, and a slow successor still comes up in time.
    start_manager(centre, SHORT_GRACE.replace("3s", "10s") + pool() + successor())
    [other] = occupy(centre, "n2")
    first = centre.submit("--gpus=2", "--duration=20m", "--", *UNTIL_TOLD)
    second = centre.submit("--gpus=2", "--duration=20m", "--", *UNTIL_TOLD)
    wait_for_states(centre, "RUNNING", "PENDING")
    wait_for("the first job", (centre.home / "runs").exists)
    next_one = wait_for_lease(centre, "a successor", lambda lease: not lease["pool"])["id"]
    centre.run("scontrol", "update", f"job={next_one}", "starttime=now+20")

    centre.run("scancel", "--batch", "--signal=USR1", centre.allocation)
    assert centre.wait_for_allocation_to_end() in ("COMPLETING", "COMPLETED")
    centre.wait_for_nodes(2)
    centre.testbed.shell(f"scancel {other}")
    wait_for_states(centre, "RUNNING", "RUNNING")
    (centre.home / "finish").touch()
    for job in (first, second):
        centre.wait_for_success(job)
    assert (centre.home / "runs").read_text().split() == ["run", "run"]


def test_down_during_a_handover_lets_jobs_save_and_leaves_nothing_in_the_queue(centre):
    start_manager(centre, LONG_GRACE + pool() + successor())
    saver = Saver(centre)
    saver.wait_until("started", 1)
    next_one = wait_for_lease(centre, "a successor", lambda lease: not lease["pool"])["id"]
    centre.run("scontrol", "update", f"job={next_one}", "starttime=now+1hour")
    centre.run("scancel", centre.allocation)
    centre.wait_for_allocation_to_end()

    assert centre.json("down") == {"unfinished": 1}
    assert saver.count("saved") == 1
    assert centre.run("squeue", "--me", "--noheader").stdout == ""


def test_a_job_that_ends_between_two_managers_is_not_run_again(centre):
    start_manager(centre, pool() + successor())
    job = centre.submit("--", *UNTIL_TOLD)
    wait_for("the job", (centre.home / "runs").exists)
    next_one = wait_for_lease(centre, "a successor", lambda lease: not lease["pool"])["id"]
    centre.run("scontrol", "update", f"job={next_one}", "starttime=now+1hour")
    centre.run("scancel", centre.allocation)
    centre.wait_for_allocation_to_end()
    (centre.home / "finish").touch()
    wait_for("the worker to end", lambda: not centre.workers())
    centre.run("scancel", slurm_jobs(centre, "%A")[0][0])
    wait_for_states(centre, "CANCELLED")

    centre.run("scontrol", "update", f"job={next_one}", "starttime=now")
    centre.wait_for_nodes(1)
    centre.wait_for_success(job)
    assert (centre.home / "runs").read_text().split() == ["run"]


@pytest.mark.full
def test_a_successor_takes_over_ahead_of_the_time_limit_even_from_an_idle_manager(centre):
    start_manager(centre, pool() + successor(), minutes=4)
    assert centre.wait_for_allocation_to_end() in ("COMPLETING", "COMPLETED")
    [node] = centre.wait_for_nodes(1)
    assert slurm_jobs(centre, "%A", "%T", of="+next") == [(node["allocation"], "RUNNING")]


def test_half_of_four_leased_gpus_is_two_and_one_node_goes_back(centre):
    rules = '[budget]\nplanned = false\nsteps = [{ above = 150, gpus = "50%" }]\n'
    prices.drop(centre, prices.flat(20))
    start_manager(centre, f'[signals]\nfolder = "signals"\n{rules}{pool()}')
    job = centre.submit("--gpus=1..4", "--resize=restart", "--duration=9h", "--", "sleep", "9999")
    centre.wait_for_job(job, "it ran on 4", lambda job: job["size"] == 4)
    assert centre.json("status")["gpus"] == 4
    prices.drop(centre, prices.flat(400))
    centre.wait_for_job(job, "it ran on 2", lambda job: job["size"] == 2)
    states = [("COMPLETED",), ("RUNNING",)]
    wait_for("a node to go back", lambda: sorted(slurm_jobs(centre, "%T")) == states)
    wait_for("two GPUs", lambda: centre.json("status")["gpus"] == 2)
    assert centre.json("status")["budget_gpus"] == 2


def test_leases_avoid_a_drained_host_until_it_is_undrained(centre):
    start_manager(centre, pool())
    Saver(centre, "--gpus=1").wait_until("started", 1)

    def hosts():
        return [host for host, state in slurm_jobs(centre, "%N", "%T") if state == "RUNNING"]

    [first] = hosts()
    [node] = [it["name"] for it in centre.json("nodes") if it["name"].startswith(f"{first}+")]
    centre.ebbtide("nodes", "drain", node)
    wait_for("another host", lambda: hosts() not in ([], [first]), interval_s=1)
    assert first in wait_for_warning(centre, "undrain")
    assert slurm_jobs(centre, "%x")[-1] == (first,)
    centre.ebbtide("nodes", "undrain", node)
    assert "undrain" not in str(centre.json("status")["warnings"])
