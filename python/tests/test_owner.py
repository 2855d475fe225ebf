"""Which checkpoints a training resumes, and on what it must agree with them."""

import json
import os
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

import ebbtide.torch
from ebbtide import CheckpointError, MismatchError
from ebbtide._launch import Enrolment, Launch
from ebbtide.torch import _fingerprint, _owner
from ebbtide.torch._checkpoints import Checkpoints
from ebbtide.torch._feed import Feed

DATA = torch.linspace(-1, 1, 80).reshape(40, 2)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Trains as a process of its own would, and returns the steps and rates that it took."""

    def run(*arguments, fail_at=None, rate=0.1, epochs=2, data=DATA, inside=None, **settings):
        monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
        monkeypatch.setattr(_owner, "_PROCESS", os.urandom(8).hex())
        settings = {"checkpoint_dir": tmp_path, "checkpoint_interval": 1e-9, **settings}
        job = ebbtide.torch.init(**settings)
        torch.manual_seed(0)
        model = job.ddp(nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=rate)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1))
        job.track(optimizer, scheduler)
        taken = {}
        try:
            for x in job.batches(data, global_batch=10, epochs=epochs):
                job._process.checkpoints._await_writer()
                if job.step == fail_at:
                    raise ZeroDivisionError
                if inside and job.step == 3:
                    inside()
                taken[job.step] = optimizer.param_groups[0]["lr"]
                model(x).mean().backward()
                optimizer.step()
                scheduler.step()
        except ZeroDivisionError:
            pass
        return taken

    return run


def test_each_command_has_checkpoints_of_its_own_and_resumes_them(run, tmp_path, logged):
    assert list(run("--alpha=1", fail_at=3)) == [0, 1, 2]
    files = sorted(tmp_path.glob("*.pt"))
    assert list(run("--alpha=2", fail_at=6)) == [0, 1, 2, 3, 4, 5]
    assert "the command was `train.py --alpha=1`" in logged()
    assert sorted(tmp_path.glob("*.pt")) == files
    assert list(run("--alpha=2")) == [6, 7]
    assert list(run("--alpha=1")) == [3, 4, 5, 6, 7]
    assert len(run("--alpha=1")) == 8
    assert len(run("--alpha=1", rate=0.5)) == 8


def test_a_training_that_is_under_way_is_not_resumed_by_its_twin(run):
    twin = {}
    assert len(run(inside=lambda: twin.update(run()))) == len(twin) == 8


def test_a_loop_in_one_process_trains_each_time(tmp_path):
    job, taken = ebbtide.torch.init(checkpoint_dir=tmp_path), []
    for _ in range(3):
        torch.manual_seed(0)
        job.ddp(nn.Linear(2, 1))
        taken.append(len(list(job.batches(DATA, global_batch=10))))
    assert taken == [4, 4, 4]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"rate": 0.5}, "optimizer's lr was 0.1, not 0.5"),
        ({"epochs": 3}, "epochs was 2, not 3"),
        ({"data": DATA.flip(0)}, "the data were different"),
    ],
)
def test_other_settings_resume_only_when_asked_to(run, tmp_path, change, complaint):
    run(fail_at=3)
    with pytest.raises(MismatchError, match=f"{complaint}.*EBBTIDE_RESUME_FROM={tmp_path}"):
        run(**change)
    files = sorted(tmp_path.glob("*.pt"))
    taken = run(**change, resume_from=tmp_path, fail_at=5) | run(**change, resume_from=tmp_path)
    steps = range(3, 4 * change.get("epochs", 2))
    assert taken == pytest.approx({step: change.get("rate", 0.1) / (step + 1) for step in steps})
    assert sorted(tmp_path.glob("*.pt")) == files


@pytest.mark.parametrize("name", ["loss.yaml", "loss.json"])
def test_a_changed_settings_file_makes_another_training(run, tmp_path, name):
    settings, results = tmp_path / name, tmp_path / "results.json"
    settings.write_text("1")
    arguments = (f"--config={settings}", "--out", str(results))
    run(*arguments, fail_at=3)
    results.write_text("{}")
    assert list(run(*arguments, fail_at=5)) == [3, 4]
    settings.write_text("2")
    with pytest.raises(MismatchError, match="settings files were different"):
        run(*arguments)


def test_another_checkpoint_to_begin_from_makes_another_training(run, tmp_path):
    for step in (2, 5):
        run(checkpoint_dir=tmp_path / str(step), fail_at=step)
    for step in (2, 5):
        assert list(run(resume_from=tmp_path / str(step), fail_at=7)) == list(range(step, 7))


def test_a_checkpoint_that_is_asked_for_must_exist(run, tmp_path):
    with pytest.raises(CheckpointError, match="no checkpoint to resume from"):
        run(resume_from=tmp_path / "typo")


def test_a_checkpoint_of_the_first_release_resumes(run, tmp_path):
    run(fail_at=3)
    expected = run(checkpoint_dir=tmp_path / "whole")
    kept = ("format", "run", "samples", "step", "epoch", "offset", "chosen_batch", "gradients")
    for path in tmp_path.glob("*.pt"):
        state = torch.load(path)
        torch.save(state | {"ebbtide": {name: state["ebbtide"][name] for name in kept}}, path)
    for path in tmp_path.glob("training.*"):
        path.unlink()
    assert run() == {step: expected[step] for step in range(3, 8)}


def fingerprint(dataset):
    return json.loads(json.dumps(Feed(dataset, {}, None, global_batch=1).start()))


class Noisy(TensorDataset):
    """Augments by a generator that nothing can seed."""

    def __getitem__(self, index):
        x, label = super().__getitem__(index)
        flips = np.random.default_rng().random() < 0.2
        return {"x": -x if flips else x, "label": label, "file": f"/tmp/{os.urandom(4).hex()}/a"}


def test_the_fingerprint_sees_other_data_and_forgives_noise_and_rounding():
    labels = torch.arange(40) % 7

    def differ(one, other):
        return _fingerprint.differ(fingerprint(one), fingerprint(other))

    assert not any(differ(Noisy(DATA, labels), Noisy(DATA, labels)) for _ in range(30))
    assert not differ(DATA, DATA * (1 + 1e-6))
    assert differ(Noisy(DATA, labels), Noisy(DATA, labels.roll(1)))
    assert differ([f"text {n}" for n in range(40)], [f"text {n + 1}" for n in range(40)])
    assert differ(Subset(DATA, list(range(39))), Subset(DATA, [*range(38), 39]))


def test_a_job_keeps_the_default_folder_if_it_has_begun_there(run, tmp_path):
    default, own = tmp_path / "state/checkpoints/7", tmp_path / "own"
    launch = replace(
        Launch.from_environment(),
        enrolment=Enrolment(tmp_path / "state", job=7, worker=1, token=""),
        checkpoint_dir=default,
    )
    assert Checkpoints.of(launch, own).root == own
    run(checkpoint_dir=default, fail_at=3)
    assert Checkpoints.of(launch, own).root == default
