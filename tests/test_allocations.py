"""Ebbtide offers what Slurm granted, however the allocation was asked for."""

import signal
from datetime import UTC, datetime, timedelta

import pytest

from harness.waiting import wait_for

pytestmark = pytest.mark.slurm


def start(site, *options, nodes):
    site.allocation = site.run("sbatch", "--parsable", *options, "--wrap=exec ebbtide up").stdout
    return sorted(site.wait_for_nodes(nodes), key=lambda node: node["name"])


@pytest.mark.parametrize(
    ("options", "cpus", "devices"),
    [
        ("--gpus=3 --cpus-per-task=2 --mem-per-cpu=500", 2, ["v100 v100", "v100"]),
        ("--ntasks-per-node=3", 3, ["cpu cpu cpu"] * 2),
        pytest.param("--ntasks=4 --gpus-per-task=1", 2, ["v100 v100"] * 2, marks=pytest.mark.full),
        pytest.param("--exclusive", 4, ["v100 v100"] * 2, marks=pytest.mark.full),
    ],
)
def test_each_agent_offers_what_was_granted_on_its_node(site, options, cpus, devices):
    nodes = start(site, "--nodes=2", "--nodelist=n[1-2]", "--time=90", *options.split(), nodes=2)
    assert [node["cpus"] for node in nodes] == [cpus, cpus]
    assert [" ".join(gpu["gpu_type"] for gpu in node["devices"]) for node in nodes] == devices
    left = datetime.fromisoformat(nodes[0]["ends_at"]) - datetime.now(UTC)
    assert timedelta(minutes=80) < left <= timedelta(minutes=90)


def test_a_worker_sees_its_own_gpu_and_nothing_of_slurm(site):
    site.configure('[slurm]\nsrun_args = ["--job-name=renamed"]\n')
    site.environment["SLINGSHOT_VNIS"] = "5"
    site.sbatch(nodes=1)
    assert "renamed" in site.run("squeue", "--steps", "--format=%j").stdout
    site.environment |= {"CUDA_VISIBLE_DEVICES": "7", "SLURM_NTASKS": "64", "SLINGSHOT_VNIS": "9"}
    script = 'echo "rank $RANK of $WORLD_SIZE on $CUDA_VISIBLE_DEVICES in $PWD ${SLURM_NTASKS-}."'
    job = site.submit("--gpus=2", "--", "sh", "-c", f"{script}; echo vni $SLINGSHOT_VNIS")
    site.wait_for_success(job)
    assert "vni 5" in site.logs(job)
    for rank in (0, 1):
        assert f"rank {rank} of 2 on 0,1 in {site.home} ." in site.logs(job)


@pytest.mark.full
def test_a_killed_srun_costs_no_node_and_leaves_nothing_behind(site):
    site.sbatch(nodes=2)
    for process in site.processes():
        if process.argv[0] == "srun" and "--nodelist=n2" in process.argv:
            process.signal(signal.SIGKILL)
    wait_for("a new srun", lambda: "starting it again" in site.output())
    site.wait_for_success(site.submit("--gpus=4", "--", "true"))
    site.ebbtide("down")
    site.wait_until_nothing_runs()
