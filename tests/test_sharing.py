"""Small jobs on one simulated GPU, while nodes come and go."""

from harness.waiting import wait_for

# Each start is noted, and the job ends when the test says so.
SMALL_JOB = "echo >> starts-$0; until [ -e done ]; do sleep 0.2; done"


def jobs_by_device(local):
    nodes = local.json("nodes")
    devices = [(node["name"], device) for node in nodes for device in node["devices"]]
    assert all(device["booked"] <= 1 for _, device in devices)
    return {name: sorted(device["jobs"]) for name, device in devices if device["jobs"]}


def test_ten_small_jobs_share_one_device_while_a_node_joins_and_another_is_drained(local):
    def start_node(name):
        return local.start("agent", f"--node={name}", "--host=localhost", "--simulate=v100:1")

    def starts():
        return [len(path.read_text()) for path in local.home.glob("starts-*")]

    local.start("manager")
    first = start_node("first")
    local.wait_for_nodes(1)
    small = ["--gpu-memory=3GiB", "--resize=restart", "--", "sh", "-c", SMALL_JOB]
    jobs = [local.submit(*small, number) for number in range(10)]
    wait_for("all ten to run", lambda: starts() == [1] * 10)
    assert jobs_by_device(local) == {"first": jobs}

    start_node("second")
    local.wait_for_nodes(2)
    assert jobs_by_device(local) == {"first": jobs}

    local.ebbtide("nodes", "drain", "first")
    wait_for("all ten to move", lambda: jobs_by_device(local) == {"second": jobs})
    wait_for("all ten to run again", lambda: starts() == [2] * 10)
    first.terminate()
    (local.home / "done").touch()
    assert [local.wait_for_success(job)["failures"] for job in jobs] == [0] * 10
    assert starts() == [2] * 10
