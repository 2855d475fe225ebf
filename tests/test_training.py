"""`ebbtide.torch` under a real manager and agent, on CPU slots.

With EBBTIDE_TEST_GPU=1 the workers train on the GPU instead, and communicate through NCCL.
"""

import shutil
import signal
import sys

import pytest

from harness import gpu
from harness.waiting import wait_for
from recipe import Remote


def start(local, slots):
    local.configure(f"[agent]\ncpu_slots = {slots}\n")
    local.start("up")
    local.wait_for_nodes(1)
    return local


@pytest.fixture
def cluster(local):
    return start(local, slots=4)


class Training:
    """A job that runs tests/scripts/recipe.py."""

    def __init__(self, cluster, *options, name="script", **settings):
        self.cluster = cluster
        self.remote = Remote(cluster.home / name, **settings)
        mode = [] if "--resize=restart" in options else ["--resize=in-place"]
        self.id = cluster.submit(*mode, *options, "--", *gpu.BORROW, *self.remote.command)

    def await_size(self, size):
        """Returns once it has taken a few more steps, all at that size."""
        before = len(self.remote.steps())

        def holds(_):
            return [size for _, size in self.remote.steps()[before:]][-3:] == [size] * 3

        self.cluster.wait_for_job(self.id, f"it trained at size {size}", holds)

    def resize(self, size):
        self.cluster.ebbtide("resize", self.id, f"--gpus={size}..{size}")
        self.await_size(size)

    def disturb(self, rank, order, *, size_after):
        self.await_size_after(lambda: self.remote.order(rank, order), size_after)

    def await_size_after(self, act, size):
        """For a size that lasts only until a newcomer has joined."""
        before = len(self.remote.steps())
        act()

        def holds(_):
            return size in [each for _, each in self.remote.steps()[before:]]

        self.cluster.wait_for_job(self.id, f"it went on at size {size}", holds)

    def finish(self):
        self.remote.hurry()
        job = self.cluster.wait_for_success(self.id)
        self.remote.assert_result_is_that_of_one_undisturbed_worker()
        return job


def test_the_result_is_the_same_through_2_3_0_3_2_and_1_workers_and_a_killed_one(cluster):
    training = Training(cluster, "--gpus=2..2", "--stop-grace=5m")
    training.await_size(2)
    training.resize(3)

    restriction = cluster.json("restrict", "--gpus=0", "--for=1h")["id"]
    wait_for("its workers to leave", lambda: not cluster.workers())
    assert cluster.job(training.id)["failures"] == 0
    cluster.ebbtide("restrict", "lift", restriction)
    training.await_size(3)
    assert training.remote.steps_repeated() == 0

    training.disturb(0, "die", size_after=2)
    training.resize(2)
    training.remote.order(1, "request 1 1")
    training.await_size(1)
    job = training.finish()
    assert training.remote.steps_repeated() == 1
    assert training.remote.ranks_after_the_loop() == [0]
    assert job["step"] == job["total_steps"] == training.remote.steps()[-1][0] + 1


def test_training_outlasts_a_frozen_worker_and_an_absent_manager(cluster):
    training = Training(cluster, "--gpus=2..2", init={"frozen_after": 10}, num_workers=1)
    training.await_size(2)

    manager = cluster.find("manager")
    manager.signal(signal.SIGSTOP)
    before = len(training.remote.steps())
    wait_for("steps without a manager", lambda: len(training.remote.steps()) > before + 8)
    manager.signal(signal.SIGKILL)
    cluster.wait_for_nodes(1)

    training.disturb(1, "freeze", size_after=1)
    training.resize(1)
    training.finish()
    assert training.remote.steps_repeated() == 1


def test_an_exception_fails_the_job_with_its_traceback_and_a_new_job_resumes(cluster):
    folder = f"--checkpoint-dir={cluster.home / 'checkpoints'}"
    often = ["--checkpoint-interval=1s", "--checkpoints-kept=2"]
    first = Training(cluster, "--gpus=1..1", "--retries=0", folder, *often, name="first")
    wait_for("a few checkpoints", lambda: len(first.remote.steps()) > 16)
    first.remote.order(0, "fail")
    cluster.wait_for_job(first.id, "it failed", lambda job: job["state"] == "failed")
    assert 'raise ZeroDivisionError("as ordered")' in cluster.logs(first.id)
    older, newer = sorted(cluster.home.glob("checkpoints/*.pt"), key=lambda p: p.stat().st_mtime)
    newer.write_bytes(newer.read_bytes()[:-9])

    shutil.rmtree(first.remote.folder)
    second = Training(cluster, "--gpus=1..1", folder, name="first")
    second.finish()
    assert older.stem.endswith(f"-step{second.remote.steps()[0][0]}")


def test_a_job_gets_no_more_workers_than_its_batch_has_samples(cluster):
    training = Training(cluster, "--gpus=1..3", samples=2, epochs=10_000)
    training.await_size(2)
    wait_for("the third worker to leave", lambda: len(cluster.workers()) == 2)
    assert max(size for _, size in training.remote.steps()) == 2


@pytest.mark.full
def test_the_same_script_resizes_by_restarting_and_loses_no_step(cluster):
    training = Training(cluster, "--gpus=2..2", "--resize=restart", "--stop-grace=5m")
    training.await_size(2)
    training.resize(3)
    training.resize(1)
    assert training.finish()["failures"] == 0
    assert training.remote.steps_repeated() == 0


def test_rank_0_hands_over_when_its_node_is_drained(local):
    cluster = start(local, slots=1)
    training = Training(cluster, "--gpus=1..1")
    training.await_size(1)
    cluster.start("agent", "--node=second", "--host=127.0.0.1", "--cpu-slots=2")
    (first,) = (node["name"] for node in cluster.wait_for_nodes(2) if node["name"] != "second")
    training.resize(2)
    training.await_size_after(lambda: cluster.ebbtide("nodes", "drain", first), 1)
    job = training.finish()
    assert "resuming" not in cluster.logs(training.id)
    assert (job["failures"], training.remote.steps_repeated()) == (0, 0)


@pytest.mark.full
def test_workers_killed_at_any_moment_of_a_step_cost_one_step_each(cluster):
    training = Training(cluster, "--gpus=4..4", "--retries=10")
    training.await_size(4)
    victims = cluster.workers()[1:]
    training.remote.hurry()
    for victim in victims:
        soon = len(training.remote.steps()) + 20
        wait_for("more steps", lambda s=soon: len(training.remote.steps()) > s, interval_s=0.01)
        victim.signal(signal.SIGKILL)
    training.finish()
    assert "resuming" not in cluster.logs(training.id)
    assert training.remote.steps_repeated() <= len(victims)


@pytest.mark.full
def test_a_worker_that_hangs_in_its_step_is_dropped_after_the_timeout(cluster):
    training = Training(cluster, "--gpus=3..3", init={"frozen_after": 15, "timeout": 15})
    training.await_size(3)
    training.disturb(1, "hang", size_after=2)
    training.await_size(3)
    training.finish()
    assert training.remote.ranks_after_the_loop() == [0, 1, 2]


@pytest.mark.full
def test_a_stop_that_reaches_one_worker_does_not_end_the_job(cluster):
    training = Training(cluster, "--gpus=2..2", num_workers=1)
    training.await_size(2)
    training.disturb(0, "stop", size_after=1)
    training.resize(1)
    training.finish()
    assert training.remote.steps_repeated() == 0


@pytest.mark.full
def test_a_newcomer_that_runs_an_edited_script_fails_alone(cluster):
    training = Training(cluster, "--gpus=1..1", "--retries=100")
    training.await_size(1)
    training.remote.configure(width=8)
    cluster.ebbtide("resize", training.id, "--gpus=2..2")
    wait_for("the error", lambda: "disagree on the model" in cluster.logs(training.id))
    training.resize(1)
    training.finish()
    assert training.remote.steps_repeated() == 0


@pytest.mark.full
def test_survivors_whose_backward_pass_raises_save_their_work_before_they_exit(cluster):
    # DDP waits for the collective that this option adds, beyond the reach of any hook.
    training = Training(cluster, "--gpus=2..2", ddp={"find_unused_parameters": True})
    training.await_size(2)
    training.remote.order(1, "die")
    wait_for("a restart", lambda: "resuming from" in cluster.logs(training.id))
    training.resize(1)
    training.finish()
    assert training.remote.steps_repeated() == 1


@pytest.mark.full
def test_a_break_ends_the_job_only_if_all_workers_agree_on_it(cluster):
    agreed = Training(cluster, "--gpus=2..2", name="agreed", break_at=3)
    cluster.wait_for_success(agreed.id)
    assert agreed.remote.ranks_after_the_loop() == [0, 1]

    settings = {"on_rank": {0: {"break_at": 3}}, "init": {"frozen_after": 5}}
    lone = Training(cluster, "--gpus=2..2", "--retries=0", name="lone", **settings)
    cluster.wait_for_job(lone.id, "it failed", lambda job: job["state"] == "failed")
    assert "All must `break` in the same step" in cluster.logs(lone.id)


@pytest.mark.full
def test_the_example_ends_with_the_weights_that_plain_python_gives(cluster):
    import torch

    example = [sys.executable, cluster.programs / "examples/digits.py"]
    cluster.run(*example, "--output=plain.pt")
    cluster.wait_for_success(cluster.submit("--gpus=3", "--", *example, "--output=three.pt"))
    plain, three = (torch.load(cluster.home / name) for name in ("plain.pt", "three.pt"))
    torch.testing.assert_close(three, plain, rtol=0, atol=1e-5)
