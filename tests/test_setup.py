"""What an admin does first."""


def test_init_writes_a_script_that_runs_and_doctor_reaches_each_of_its_nodes(site):
    assert site.ebbtide("init", "--nodes", 3).stderr == ""
    site.allocation = site.run("sbatch", "--parsable", "ebbtide.sbatch").stdout.strip()
    assert [len(node["devices"]) for node in site.wait_for_nodes(3)] == [2, 2, 2]

    findings = {finding["check"]: finding for finding in site.json("doctor")}
    assert findings["Network"]["found"] == "the manager answers on 3 nodes"
    assert findings["Clocks"]["verdict"] == "ok"
    assert "NVML" in findings["GPUs"]["found"]

    site.ebbtide("down")
    assert site.wait_for_allocation_to_end() == "COMPLETED"
