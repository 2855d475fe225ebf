"""What an admin does first."""

import json

import pytest

pytestmark = pytest.mark.slurm


def verdicts(findings, *checks):
    return [finding["verdict"] for finding in findings if finding["check"] in checks]


def test_init_writes_a_script_that_runs_and_doctor_reaches_each_of_its_nodes(site):
    assert site.ebbtide("init", "--nodes", 3).stderr == ""
    site.allocation = site.run("sbatch", "--parsable", "ebbtide.sbatch").stdout.strip()
    assert [len(node["devices"]) for node in site.wait_for_nodes(3)] == [2, 2, 2]

    findings = {finding["check"]: finding for finding in site.json("doctor")}
    assert findings["Network"]["found"] == "the manager answers on 3 nodes"
    assert findings["Clocks"]["verdict"] == "ok"
    assert "NVML" in findings["GPUs"]["found"]

    site.ebbtide("down")
    assert site.wait_for_allocation_to_end(lasting=("RUNNING", "COMPLETING")) == "COMPLETED"


def test_init_leases_from_the_ordinary_partition_and_doctor_finds_the_route_back(centre):
    assert centre.ebbtide("init").stderr == ""
    centre.run("sbatch", "ebbtide.sbatch")
    [manager] = centre.wait_for_nodes(1)
    assert manager["name"].startswith("c")

    job = centre.submit("--gpus=2", "--gpu-type=a100", "--", "sleep", "600")
    centre.wait_for_job(job, "it runs", lambda job: job["state"] == "running")
    assert centre.run("squeue", "-h", "--states=RUNNING", "-pgpu", "-o%D").stdout == "1\n"

    # One pool is reached through its lease, and the other through a job of doctor's.
    findings = centre.json("doctor")
    routes = [finding["found"] for finding in findings if finding["check"] == "Route"]
    assert routes == ["a100: the manager answers on 1 node", "v100: the manager answers on n1"]
    assert verdicts(findings, "Successor", "Pool") == ["ok"] * 3


def test_doctor_beside_a_manager_on_a_login_node_asks_for_no_agent_and_leaves_no_job(centre):
    centre.ebbtide("init")
    centre.run("sbatch", "-pgpu", "-wn[3-4]", "--gres=gpu:2", "--wrap=sleep 600")
    beside = "ebbtide up 2>up.out & until ebbtide status; do sleep 0.1; done >&2; "
    doctor = centre.run("sh", "-c", beside + "ebbtide doctor --json --wait=5s")
    findings = json.loads(doctor.stdout)
    assert verdicts(findings, "Agents", "GPUs") == []
    assert verdicts(findings, "Route") == ["warning", "ok"]
    assert centre.run("squeue", "-h", "--states=PENDING").stdout == ""


@pytest.mark.full
def test_init_keeps_to_a_qos_and_doctor_finds_a_lease_that_would_wait_for_ever(make_site):
    site = make_site(SITE=1, ACCOUNTING=1)
    limits = ["MaxWall=2:00:00", "MaxTRESPerUser=gres/gpu=2"]
    site.testbed("login", "sacctmgr", "-i", "modify", "qos", "normal", "set", *limits)
    site.ebbtide("init")
    config = (site.home / "ebbtide.toml").read_text()
    assert config.count('time_limit = "2h"\nmost_nodes = 1\n') == 2
    assert verdicts(site.json("doctor"), "Route") == ["ok", "ok"]

    site.configure(config.replace('"2h"', '"3h"'))
    doctor = site.ebbtide("doctor", "--json", check=False)
    assert verdicts(json.loads(doctor.stdout), "Pool") == ["fault", "fault"]
    assert "MaxWall=02:00:00 of QOS normal" in doctor.stdout
