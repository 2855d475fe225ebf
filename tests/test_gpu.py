"""The agent's NVML and the examples, on the machine's first GPU."""

import re
import sys
import time
from statistics import mean

import pytest

from harness import gpu
from harness.training import Digits, Example
from harness.waiting import wait_for

pytestmark = pytest.mark.skipif(not gpu.WANTED, reason="needs a GPU, and EBBTIDE_TEST_GPU=1")


@pytest.fixture
def cluster(local):
    wait_for("an idle GPU", lambda: int(gpu.nvidia_smi("memory.used")[0]) < 100)
    local.configure("[agent]\nreport_interval = '1s'\n")
    local.start("up", visible_gpus=gpu.nvidia_smi("uuid")[0])
    local.wait_for_nodes(1)
    return local


def device(cluster):
    return cluster.json("nodes")[0]["devices"][0]


def submit_load(cluster, *options, gib, capped=False):
    command = [sys.executable, cluster.programs / "tests/scripts/gpu_load.py", gib]
    return cluster.submit("--retries=0", *options, "--", *command, *["--capped"] * capped)


def await_work(cluster, job_id):
    cluster.wait_for_job(job_id, "it worked", lambda _: "working" in cluster.logs(job_id))


def test_the_readings_agree_with_nvidia_smi(cluster):
    job_id = submit_load(cluster, gib=4)
    await_work(cluster, job_id)
    wait_for("a busy GPU", lambda: device(cluster)["utilization_percent"] > 90)
    began, first, samples = time.monotonic(), device(cluster), []
    while time.monotonic() < began + 20:
        samples.append((device(cluster), gpu.nvidia_smi("power.draw", "utilization.gpu")))
    last, seconds = device(cluster), time.monotonic() - began
    uuid, model, total, used = gpu.nvidia_smi("uuid", "name", "memory.total", "memory.used")
    ours = {
        "watts": mean(ours["watts"] for ours, _ in samples),
        "watts by the counter": (last["energy_joules"] - first["energy_joules"]) / seconds,
        "utilization": mean(ours["utilization_percent"] for ours, _ in samples),
    }
    watts, utilization = (mean(float(theirs[i]) for _, theirs in samples) for i in (0, 1))
    print(f"{last}\n{ours}\nnvidia-smi: {watts:.1f} W, {utilization:.1f}%, {used} of {total} MiB")

    assert (last["id"], last["model"], last["absent"]) == (uuid, model, {})
    assert last["memory_total_mib"] == pytest.approx(int(total), abs=1)
    assert last["memory_used_mib"] == pytest.approx(int(used), abs=1)
    assert ours["utilization"] == pytest.approx(utilization, abs=5)
    assert ours["watts"] == pytest.approx(watts, rel=0.05)
    # The counter is seen once a second, so the 20 s are known to a twentieth.
    assert ours["watts by the counter"] == pytest.approx(watts, rel=0.1)

    (cluster.home / "done").touch()
    cluster.wait_for_success(job_id)
    report = cluster.json("report")
    (job,) = report["jobs"]
    print(job, report["idle"])
    assert job["estimated_kwh"] == 0
    assert watts * seconds * 0.9 < job["measured_kwh"] * 3.6e6 < device(cluster)["energy_joules"]


def test_a_job_that_overruns_its_memory_fails_and_its_neighbour_does_not(cluster):
    neighbour = submit_load(cluster, "--gpu-memory=4GiB", gib=2, capped=True)
    await_work(cluster, neighbour)
    capped = submit_load(cluster, "--gpu-memory=3GiB", gib=4, capped=True)
    greedy = submit_load(cluster, "--gpu-memory=3GiB", gib=4)
    for job_id in (capped, greedy):
        cluster.wait_for_job(job_id, "it failed", lambda job: job["state"] == "failed")
    assert "CUDA out of memory" in cluster.logs(capped)
    assert re.search(r"held 4\d{3} MiB .* booked 3\d{3} MiB", cluster.job(greedy)["reason"])
    (cluster.home / "done").touch()
    assert cluster.wait_for_success(neighbour)["failures"] == 0


@pytest.mark.parametrize("resize", ["restart", "in-place"])
def test_a_job_that_fills_its_cap_stays_within_its_booking(cluster, resize):
    job_id = cluster.submit(
        *("--retries=0", "--gpu-memory=4GiB", f"--resize={resize}", "--"),
        *(sys.executable, cluster.programs / "tests/scripts/gpu_fill.py"),
    )
    await_work(cluster, job_id)
    joules = device(cluster)["energy_joules"]
    used = wait_for("a report", lambda: (d := device(cluster))["energy_joules"] > joules and d)
    print(f"{used['memory_used_mib']} MiB in use")
    assert 2048 < used["memory_used_mib"] <= 4096
    (cluster.home / "done").touch()
    cluster.wait_for_success(job_id)


def test_a_pause_frees_the_gpu_and_leaves_the_result_that_a_cpu_gives(cluster):
    unused = device(cluster)["memory_used_mib"]
    digits = Digits(cluster, "--gpus=1..2", step_s=0.1)
    digits.wait_to_train_on(1)
    assert device(cluster)["memory_used_mib"] > unused + 100
    restriction = cluster.json("restrict", "--gpus=0", "--for=1h")["id"]
    wait_for("free memory", lambda: device(cluster)["memory_used_mib"] <= unused + 10)
    cluster.ebbtide("restrict", "lift", restriction)
    assert digits.finish()["failures"] == 0
    assert "resuming from" in cluster.logs(digits.id)


def test_the_sharded_gpt_on_its_stream_resumes_after_a_pause(cluster):
    script = ["examples/gpt/train_fsdp.py", "--float64"]
    gpt = Example(cluster, script, "--gpus=1..1", "--resize=in-place", name="gpt", step_s=0.2)
    gpt.wait_to_train_on(1)
    gpt.pause()
    assert gpt.finish(1e-8)["failures"] == 0
    assert "resuming from" in cluster.logs(gpt.id)


def test_the_lightning_example_resumes_after_a_pause(cluster):
    example = [cluster.programs / "examples/digits_lightning.py", "--step-delay=0.03"]
    job_id = cluster.submit("--resize=restart", "--", sys.executable, *example, "--steps=400")
    cluster.wait_for_job(job_id, "it trained", lambda job: job["step"])
    restriction = cluster.json("restrict", "--gpus=0", "--for=1h")["id"]
    wait_for("its worker to leave", lambda: not cluster.workers())
    cluster.ebbtide("restrict", "lift", restriction)
    assert cluster.wait_for_success(job_id)["failures"] == 0
    logs = cluster.logs(job_id)
    assert "(cuda), used: True" in logs
    assert f"from step {re.search(r'saved step ([0-9]+)', logs)[1]}" in logs
    assert "finished 400 steps" in logs
