"""Researchers' everyday habits under a real manager. python/tests has their finer points."""

import sys

import pytest
import torch

import ebbtide.torch
import habits
from harness.steered import Steered
from harness.waiting import wait_for


class Run(Steered):
    script = f"{sys.executable} {habits.__file__}"

    def assert_undisturbed(self, habit, seed=0):
        result = torch.load(self.home / f"{habit.__name__}-{seed}.pt")
        torch.testing.assert_close(result, habit(ebbtide.torch.init(), seed), rtol=0, atol=1e-10)


@pytest.fixture
def run(local, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("undisturbed"))
    habits.note("hurry")
    return Run(local)


def test_a_step_that_loses_rank_0_between_two_optimizers_is_taken_once_and_whole(run):
    run.submit(f"{run.script} two_optimizers", 3)
    run.await_size(3)
    (run.home / "kill-0-between").touch()
    run.await_size(2, steps=1)
    run.finish()
    run.assert_undisturbed(habits.two_optimizers)
    assert "resuming" not in run.cluster.logs(run.id)
    first, second = map(int, run.lines("mains"))
    assert first == 0 < second


def test_an_unseeded_script_keeps_its_split_and_its_length_and_a_shell_waits_for_its_end(run):
    run.submit(f"OWN_FOLDER=own {run.script} unseeded; echo $? >> after", 1)
    run.await_size(1, steps=6)
    run.resize(2)
    run.await_size(2)
    run.pause()
    assert not run.lines("after")
    assert list(run.home.glob("own/*.pt"))
    assert run.finish()["failures"] == 0
    assert run.lines("after") == ["0", "0"]
    trained = [int(index) for line in run.lines("trained") for index in line.split()]
    assert len(trained) == habits.STEPS * 40
    assert set(trained).isdisjoint(torch.load(run.home / "unseeded-0.pt"))
    assert len(set(run.lines("drawn"))) == len(run.lines("drawn"))


def test_each_training_of_a_loop_over_seeds_is_its_own_through_a_pause(run):
    run.submit(f"{run.script} plain 0 && {run.script} plain 1 2", 2)
    run.await_size(2)
    run.pause()
    assert run.finish()["failures"] == 0
    for seed in range(3):
        run.assert_undisturbed(habits.plain, seed)
    assert len(run.lines("steps")) == habits.STEPS - 99
    assert run.cluster.logs(run.id).count("where this training had finished") == 2


@pytest.mark.full
def test_a_job_does_not_resume_a_paused_twin_that_shares_its_folder(run):
    line = f"{run.script} plain 2"
    run.submit(line, 1, "--checkpoint-dir=shared", "--checkpoint-interval=1s")
    first = run.id
    wait_for("a checkpoint", lambda: list(run.home.glob("shared/*.pt")))
    run.submit(line, 1, "--checkpoint-dir=shared")
    wait_for("a second step 0", lambda: run.lines("steps").count("0 1") == 2)
    run.pause()
    run.finish()
    run.cluster.wait_for_success(first)
    assert len(run.lines("steps")) == 2 * (habits.STEPS - 99)


@pytest.mark.full
def test_drift_fails_the_job_whatever_its_retries(run):
    run.submit(f"{run.script} counting", 1, "--retries=1")
    run.await_size(1)
    run.resize(2)
    run.cluster.wait_for_job(run.id, "it failed", lambda job: job["state"] == "failed")
    assert "the workers' weights differ" in run.cluster.logs(run.id)
