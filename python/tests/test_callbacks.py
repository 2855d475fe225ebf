"""The callbacks without a manager. tests/test_frameworks.py runs them on Slurm."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import frameworks
from ebbtide import EbbtideError, MismatchError
from ebbtide.torch import _owner

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore")]

LIGHTNING, TRAINER = frameworks.lightning, frameworks.trainer


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Trains as a process of its own would, in the named folder. None if it was stopped."""
    handler = signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def start(train, folder="run", **options):
        (tmp_path / folder).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / folder)
        monkeypatch.setattr(_owner, "_PROCESS", os.urandom(8).hex())
        try:
            return train(**options)
        except SystemExit:
            return None
        finally:
            signal.signal(signal.SIGTERM, handler)

    return start


def trained():
    steps = {}
    for step, samples in map(json.loads, Path("trained").read_text().splitlines()):
        steps[step] = sorted(steps.get(step, []) + samples)
    return steps


@pytest.mark.parametrize(
    ("train", "options"),
    [
        (LIGHTNING, {}),
        (LIGHTNING, {"accumulate_grad_batches": 3, "val_check_interval": 6}),
        (LIGHTNING, {"data": "stream", "batch": 10}),
        (LIGHTNING, {"data": "weighted", "batch": 10, "max_epochs": -1, "max_steps": 12}),
        (TRAINER, {"batch": 10}),
        (TRAINER, {"gradient_accumulation_steps": 3, "max_steps": 10}),
        (TRAINER, {"data": "stream", "batch": 10, "max_steps": 12}),
    ],
)
def test_a_training_that_is_stopped_at_every_step_ends_as_one_that_is_not(
    train, options, start, monkeypatch
):
    expected, steps = start(train, "whole", **options), trained()
    stops = 0
    while (result := start(train, stop_at=range(99), **options)) is None:
        stops += 1
    assert stops == len(steps) - 1
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    # A job that is paused after the training runs it once more.
    monkeypatch.setattr(_owner.Owner, "_is_ours", lambda *_: True)
    torch.testing.assert_close(start(train, **options), expected, rtol=0, atol=0)
    assert trained() == steps


@pytest.mark.parametrize("train", [LIGHTNING, TRAINER])
def test_each_training_has_its_own_checkpoints(train, start):
    start(train, stop_at=[5], batch=12)
    with pytest.raises(MismatchError, match=r"rate was 0\.1, not 0\.2"):
        start(train, rate=0.2, batch=12)
    start(train, batch=12)
    start(train, rate=0.2, batch=12)
    assert sum(map(len, trained().values())) == 2 * 3 * frameworks.SAMPLES


def rates():
    return list(map(float, Path("rates").read_text().split()))


@pytest.mark.parametrize("is_finished", [False, True])
@pytest.mark.parametrize(("train", "options"), [(LIGHTNING, {"cosine": True}), (TRAINER, {})])
def test_a_training_that_carries_on_from_another_follows_its_own_rate_and_schedule(
    train, options, is_finished, start
):
    longer = {"rate": 0.2, "max_steps": 20, **options}
    start(train, "whole", **longer)
    expected = rates()
    start(train, "first", max_steps=8, stop_at=[] if is_finished else [4], **options)
    done = len(rates())
    folder = next(Path.cwd().rglob("training.json")).parent
    # The Trainer's own part of a checkpoint names it too.
    os.environ["EBBTIDE_RESUME_FROM"] = str(next(folder.glob("*/checkpoint-8"), folder))
    start(train, "later", stop_at=[10], **longer)
    start(train, "later", **longer)
    assert rates() == pytest.approx(expected[done:])


def test_a_new_rate_keeps_what_a_plateau_has_cut(start):
    start(LIGHTNING, "whole", rate=0.2, max_epochs=5)
    expected = rates()
    start(LIGHTNING, "first")
    done = len(rates())
    os.environ["EBBTIDE_RESUME_FROM"] = str(Path("checkpoints").resolve())
    start(LIGHTNING, "later", rate=0.2, max_epochs=5)
    assert rates() == pytest.approx(expected[done:])
    assert rates()[0] < 0.2


@pytest.mark.parametrize("train", [LIGHTNING, TRAINER])
def test_other_data_after_a_stop_are_refused(train, start, monkeypatch):
    start(train, stop_at=[2])
    monkeypatch.setattr(frameworks, "X", frameworks.X.flip(0))
    with pytest.raises(MismatchError, match="made with other data"):
        start(train)


def test_several_loaders_are_refused(start):
    with pytest.raises(EbbtideError, match="combine them in one dataset"):
        start(LIGHTNING, data="several")


def test_the_trainer_passes_over_a_damaged_checkpoint_and_keeps_the_scripts_own(start, monkeypatch):
    monkeypatch.setenv("EBBTIDE_CHECKPOINTS_KEPT", "2")
    options = {"save_strategy": "steps", "save_steps": 2, "max_steps": 8}
    expected = start(TRAINER, "whole", **options)
    for step in (0, 2, 4):
        start(TRAINER, stop_at=[step], **options)
    next(Path("checkpoints").glob("_ebbtide/*step5.dir/*/optimizer.pt")).write_bytes(b"")
    torch.testing.assert_close(start(TRAINER, **options), expected, rtol=0, atol=0)
    assert [len(samples) for samples in trained().values()] == [4, 4, 4, 8, 8, 4, 4, 4]
    assert sorted(path.name[-1] for path in Path("checkpoints").glob("checkpoint-*")) == [*"2468"]
    assert len(list(Path("checkpoints").glob("_ebbtide/*.dir"))) == 2


def launch(name, size, **options):
    """As the manager does it: torchrun would end all workers once one has exited."""
    Path("options").write_text(json.dumps(options))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "GROUP_RANK": 0, "OMP_NUM_THREADS": 1}
    shared |= {"TORCHELASTIC_RUN_ID": "test", "PYTHONPATH": Path(__file__).parents[1]}
    workers = [
        subprocess.Popen(
            [sys.executable, frameworks.__file__, name],
            env={k: str(v) for k, v in {**shared, "RANK": rank, "LOCAL_RANK": rank}.items()},
        )
        for rank in range(size)
    ]
    try:
        return {worker.wait(900) for worker in workers}
    finally:
        for worker in workers:
            worker.kill()


@pytest.mark.parametrize(
    ("train", "options", "accumulation"),
    [
        (LIGHTNING, {}, "accumulate_grad_batches"),
        (TRAINER, {}, "gradient_accumulation_steps"),
        (TRAINER, {"data": "tokens"}, "gradient_accumulation_steps"),
    ],
)
def test_the_global_batch_and_the_result_stay_through_2_and_3_workers(
    train, options, accumulation, start, tmp_path
):
    # 46 = 2 * 22 + 2, so an epoch's last step leaves a worker without a sample.
    expected = start(train, "whole", batch=22, **options)
    (tmp_path / "resized").mkdir()
    os.chdir(tmp_path / "resized")
    assert launch(train.__name__, 2, stop_at=[3], batch=11, **options) == {128 + signal.SIGTERM}
    assert launch(train.__name__, 3, batch=11, **options, **{accumulation: 2}) == {0}
    torch.testing.assert_close(torch.load("result.pt"), expected, rtol=0, atol=1e-9)
