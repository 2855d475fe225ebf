"""`ebbtide.torch` with several workers and no manager."""

import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from recipe import Remote

ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(Path(__file__).parents[1]),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def torchrun(workers, remote):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr=127.0.0.1", f"--nproc-per-node={workers}"]
    return subprocess.run(
        [*launcher, *options, *remote.command[1:]],
        env=ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=900,
    )


@pytest.mark.full
def test_a_stop_that_reaches_one_rank_and_its_loader_saves_the_work_of_all(tmp_path):
    remote = Remote(tmp_path / "script", init={"checkpoint_dir": str(tmp_path)}, num_workers=1)
    remote.order(1, "stop")
    stopped = torchrun(2, remote)
    assert f"exitcode  : {128 + signal.SIGTERM}" in stopped.stderr
    assert len(list(tmp_path.glob("*.pt"))) == 1, stopped.stderr

    remote.configure(init={"checkpoint_dir": str(tmp_path)})
    remote.hurry()
    subprocess.run(remote.command, env=ENVIRONMENT, check=True, timeout=900)
    assert remote.steps_repeated() == 0
    remote.assert_result_is_that_of_one_undisturbed_worker()


@pytest.mark.full
def test_ranks_that_disagree_on_the_data_get_an_error_and_do_not_hang(tmp_path):
    failed = torchrun(2, Remote(tmp_path / "script", on_rank={1: {"samples": 210}}))
    assert "disagree on the dataset's length: rank 0 has 211, and rank 1 has 210" in failed.stderr


@pytest.mark.full
def test_ranks_that_disagree_on_the_model_get_an_error(tmp_path):
    failed = torchrun(2, Remote(tmp_path / "script", on_rank={1: {"width": 8}}))
    assert "disagree on the model: rank 0 has 259 parameters" in failed.stderr


@pytest.mark.full
def test_a_batch_set_on_one_rank_only_gets_an_error(tmp_path):
    remote = Remote(tmp_path / "script")
    remote.order(0, "set_batch 50")
    assert "disagree on the global batch: 35 and 50" in torchrun(2, remote).stderr


@pytest.mark.full
def test_ranks_agree_on_where_the_parts_of_a_stream_end(tmp_path):
    (script := tmp_path / "script.py").write_text(f"""
import sys, torch, ebbtide.torch
sys.path.insert(0, {str(Path(__file__).parent)!r})
from feeds import Files
job = ebbtide.torch.init()
job.ddp(torch.nn.Linear(1, 1))
for batch in job.batches(Files(), global_batch=20, epochs=2):
    with open({str(tmp_path / "samples")!r}, "a") as file:
        print(*batch.tolist(), file=file)
""")
    torchrun(2, SimpleNamespace(command=[sys.executable, script])).check_returncode()
    # The last step has one sample, so a rank repeats one with no weight.
    counts = Counter(map(int, (tmp_path / "samples").read_text().split()))
    assert sorted(counts) == list(range(101))
    assert (min(counts.values()), counts.total()) == (2, 2 * 102)


def test_replicas_that_drift_apart_stop_the_job(tmp_path):
    remote = Remote(tmp_path / "script", epochs=1)
    remote.order(1, "drift")
    failed = torchrun(2, remote)
    assert "MismatchError: the workers' weights differ at step 1" in failed.stderr
    assert failed.returncode
