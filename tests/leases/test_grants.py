"""What leases ask for, and what becomes of them at sites that differ."""

import shutil

import pytest

from harness.leases import (
    pool,
    slurm_jobs,
    start_manager,
    wait_for_reason,
    wait_for_states,
    wait_for_warning,
)
from harness.waiting import wait_for

pytestmark = pytest.mark.slurm

COUNT_CPUS = ["sh", "-c", "echo cpus $(env -u OMP_NUM_THREADS nproc) gpus $CUDA_VISIBLE_DEVICES."]


def cpus_of_a_node(site):
    return int(site.run("/usr/bin/sinfo", "--noheader", "--nodes=n1", "-pgpu", "-o%c").stdout)


def test_a_lease_has_its_gpus_share_of_the_node_or_more_if_the_work_needs_it(centre):
    start_manager(centre, pool(gpus=1))
    centre.wait_for_success(centre.submit("--", "true"))
    centre.wait_for_success(centre.submit("--memory=3GiB", "--", "true"))
    half = str(max(cpus_of_a_node(centre) // 2, 1))
    assert slurm_jobs(centre, "%c", "%m") == [(half, "2000M"), (half, "3G")]
    assert "RAM" in centre.ebbtide("submit", "--memory=5GiB", "--", "true", check=False).stderr
    refused = centre.ebbtide("submit", "--duration=3h", "--", "true", check=False)
    assert refused.returncode == 1
    assert "time limit of 1h" in refused.stderr


def test_less_memory_than_was_asked_for_is_learned_from_one_lease(centre):
    centre.wrap("sbatch", 'exec $real "$@" --mem=500')
    start_manager(centre, pool())
    job = centre.submit("--memory=2GiB", "--", "true")
    wait_for_warning(centre, "Slurm grants 500 of the 4000 MiB")
    wait_for_reason(centre, job, "can never run")
    wait_for_states(centre, "COMPLETED")
    centre.wait_for_success(centre.submit("--", "true"))
    assert len(slurm_jobs(centre, "%A")) == 2


def test_a_shorter_time_limit_than_was_asked_for_is_learned_from_one_lease(centre):
    start_manager(centre, pool(time_limit="4h"))
    centre.wrap("sbatch", 'exec $real "$@" --time=20')
    job = centre.submit("--duration=40m", "--", "true")
    wait_for_warning(centre, "Slurm grants a time limit of 20m")
    wait_for_reason(centre, job, "time limit of 20m")
    wait_for_states(centre, "COMPLETED")
    centre.wait_for_success(centre.submit("--duration=5m", "--", "true"))
    assert (len(slurm_jobs(centre, "%A")), centre.job(job)["started_at"]) == (2, None)


@pytest.mark.parametrize("gres", ["untyped", "none"])
def test_a_pool_gets_its_type_of_node_where_slurm_has_no_types_or_no_gres(make_site, gres):
    site = make_site(SITE=1, GRES=gres)
    start_manager(site, pool(gpu_type="a100"))
    job = site.submit("--gpus=2", "--gpu-type=a100", "--", *COUNT_CPUS)
    site.wait_for_success(job)
    assert "gpus 0,1." in site.logs(job)
    assert slurm_jobs(site, "%N") in ([("n3",)], [("n4",)])


def test_inherited_variables_banners_failed_calls_and_a_new_binary_change_nothing(centre):
    own = centre.home / "bin"
    own.mkdir()
    shutil.copy(centre.programs / "bin/ebbtide", own)
    # The testbed's Slurm takes no such token.
    note_token = "echo $SLURM_JWT >>~/tokens; unset SLURM_JWT\n"
    with_banners = 'echo "Welcome | 2026"; $real "$@"; code=$?; echo Goodbye; exit $code'
    first_call_fails = "mkdir ~/failed-$(hostname) 2>/dev/null && exit 1\n"
    centre.configure(pool())
    for tool in ("sbatch", "squeue", "scancel", "srun"):
        centre.wrap(tool, note_token + with_banners)
    centre.wrap("scontrol", note_token + first_call_fails + with_banners)
    inherited = (
        "SBATCH_GPUS=1 SBATCH_WAIT=1 SBATCH_CLUSTERS=far SLURM_CLUSTERS=far SLURM_EXACT=1 "
        "SLURM_CPU_BIND=map_cpu:0 SQUEUE_STATES=CD SBATCH_EXPORT=NONE SLURM_JWT=secret"
    )
    centre.run("/usr/bin/sbatch", f"--wrap=exec env {inherited} {own}/ebbtide up")
    centre.wait_for_nodes(1)
    shutil.copy(centre.programs / "bin/ebbtide", own / "new")
    (own / "new").replace(own / "ebbtide")

    job = centre.submit("--gpus=2", "--", *COUNT_CPUS)
    centre.wait_for_success(job)
    assert f"cpus {cpus_of_a_node(centre)} gpus 0,1." in centre.logs(job)
    wait_for_states(centre, "COMPLETED")
    assert len(list(centre.home.glob("failed-*"))) == 2
    assert (centre.home / "tokens").read_text().count("secret") >= 5


def test_a_job_that_goes_to_another_cluster_is_refused_and_no_local_job_is_cancelled(centre):
    start_manager(centre, pool())
    mine = centre.run("sbatch", "--parsable", "-Ja-mine", "--wrap=sleep 9999").stdout.strip()
    centre.wrap("sbatch", f"echo '{mine};far'")
    centre.wrap("scancel", 'echo "$@" >>~/cancelled')
    centre.submit("--", "true")
    assert "Remove --clusters" in wait_for_warning(centre, "the cluster far")
    assert (centre.home / "cancelled").read_text().startswith("--clusters=far --name=ebbtide-")


def test_a_job_of_another_name_is_never_cancelled_whatever_its_id(centre):
    start_manager(centre, pool())
    mine = centre.run("sbatch", "--parsable", "-Ja-mine", "--wrap=sleep 9999").stdout.strip()
    # The answer that another cluster might give, after which no listing sets it right.
    centre.wrap("sbatch", f"touch ~/submitted; echo {mine}")
    centre.wrap("squeue", '[ ! -e ~/submitted ] && exec $real "$@"')
    centre.wrap("scancel", '$real "$@"; echo "$@" >~/cancelled')
    job = centre.submit("--", "true")
    wait_for("the id to be taken", lambda: centre.json("status")["leases"])
    centre.ebbtide("cancel", job)
    cancelled = centre.home / "cancelled"
    wait_for("scancel", lambda: cancelled.exists() and mine in cancelled.read_text().split())
    assert slurm_jobs(centre, "%T", of="mine") == [("RUNNING",)]


def test_leases_work_where_slurm_keeps_its_nodes_private(centre):
    with (centre.testbed.folder / "slurm.conf").open("a") as conf:
        conf.write("PrivateData=nodes,partitions\n")
    centre.testbed.shell("scontrol reconfigure")
    wait_for("privacy", lambda: centre.run("scontrol", "show", "node", check=False).returncode)
    start_manager(centre, pool())
    centre.wait_for_success(centre.submit("--gpus=2", "--memory=1GiB", "--", "true"))
    assert centre.json("status")["warnings"] == []


def test_a_held_allocation_has_its_gpus_on_both_sockets(make_site):
    site = make_site(SOCKETS=2)
    site.run("sbatch", "--gres=gpu:2", "--cpus-per-task=1", "--wrap=exec ebbtide up")
    [node] = site.wait_for_nodes(1)
    assert [device["fault"] for device in node["devices"]] == [None, None]
    job = site.submit("--gpus=2", "--", *COUNT_CPUS)
    site.wait_for_success(job)
    assert "gpus 0,1." in site.logs(job)


def test_a_gpu_that_the_agents_step_does_not_get_is_shown_as_missing(make_site):
    site = make_site(SOCKETS=2)
    site.configure('[slurm]\nsrun_args = ["--overlap"]\n')
    site.run("sbatch", "--gres=gpu:2", "--cpus-per-task=1", "--wrap=exec ebbtide up")
    [node] = site.wait_for_nodes(1)
    assert [bool(device["fault"]) for device in node["devices"]] == [False, True]


def test_a_held_allocation_with_one_thread_a_core_has_all_its_cpus(centre):
    options = ["-pgpu", "--gres=gpu:2", "--cpus-per-task=2", "--threads-per-core=1"]
    centre.run("sbatch", *options, "--wrap=exec ebbtide up")
    centre.wait_for_nodes(1)
    job = centre.submit("--", *COUNT_CPUS)
    centre.wait_for_success(job)
    assert "cpus 2 " in centre.logs(job)


def test_at_a_gpu_site_a_manager_without_pools_runs_no_gpu_job_on_its_cpus(centre):
    start_manager(centre, "")
    assert "no pool" in centre.ebbtide("submit", "--gpus=1", "--", "true", check=False).stderr
    centre.wait_for_success(centre.submit("--gpu-type=cpu", "--", "true"))
    assert centre.json("status")["gpus"] == centre.json("report")["total"]["gpu_hours"] == 0


def test_no_promise_rests_on_a_pool_that_slurm_keeps_refusing(centre):
    centre.wrap("sbatch", 'case "$*" in *gres*) [ -e ~/mended ] || exit 1; esac; exec $real "$@"')
    # Slurm spells the type in small letters.
    start_manager(centre, pool(gpu_type="V100"))
    job = centre.submit("--duration=5m", "--deadline=3h", "--", "true")
    wait_for("a broken promise", lambda: centre.json("explain", job)["promise"] == "broken")
    late = centre.ebbtide("submit", "--duration=5m", "--deadline=3h", "--", "true", check=False)
    assert late.returncode == 1
    (centre.home / "mended").touch()
    centre.wait_for_success(job)
