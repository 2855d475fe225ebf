"""`break` finishes a training, and an error does not."""

import sys
from contextlib import suppress

import pytest
import torch
from torch import nn
from tqdm import tqdm

import ebbtide.torch
from ebbtide import EbbtideError


def directly(job, batches, leave):
    for _ in batches():
        if leave():
            break


def by_return(job, batches, leave):
    for _, _ in enumerate(batches()):
        if leave():
            return


def from_a_variable(job, batches, leave):
    job.kept = loader = batches()
    for _ in loader:
        if leave():
            break


def through_a_progress_bar(job, batches, leave):
    job.kept = bar = tqdm(batches(), file=sys.stdout)
    for _ in bar:
        if leave():
            break


def through_a_generator(job, batches, leave):
    def wrapped():
        for batch in batches():
            yield batch.float()

    for _ in wrapped():
        if leave():
            break


def in_a_loop_over_seeds(job, batches, leave):
    for _ in range(1):
        job.kept = loader = batches()
        for _ in loader:
            if leave():
                break


WAYS = [
    directly,
    by_return,
    from_a_variable,
    through_a_progress_bar,
    through_a_generator,
    in_a_loop_over_seeds,
]


def set_up(folder):
    job = ebbtide.torch.init(checkpoint_dir=folder)
    job.ddp(nn.Linear(1, 1))
    return job, lambda: job.batches(range(4), global_batch=2, epochs=5)


def finished_at(folder):
    states = [torch.load(path)["ebbtide"] for path in folder.glob("*.pt")]
    return [state["step"] for state in states if state["finished"]]


@pytest.mark.parametrize("loop", WAYS)
def test_a_break_finishes_the_training(loop, tmp_path, monkeypatch):
    job, batches = set_up(tmp_path)
    loop(job, batches, lambda: job.step == 3)
    assert finished_at(tmp_path) == [3]

    monkeypatch.setattr("ebbtide.torch._owner._PROCESS", "the next start")
    monkeypatch.setattr("ebbtide.torch._owner.Owner._is_ours", lambda *_: True)
    job, batches = set_up(tmp_path)
    assert (list(batches()), job.step) == ([], 3)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("loop", WAYS)
def test_an_error_does_not(loop, error, tmp_path):
    job, batches = set_up(tmp_path)

    def fail():
        if job.step == 3:
            raise error

    with suppress(error):
        loop(job, batches, fail)
    vars(job).pop("kept", None)
    assert finished_at(tmp_path) == []


def test_an_outer_loop_may_leave_at_the_end_of_each_epoch(tmp_path):
    job, batches = set_up(tmp_path)
    loader, taken = batches(), []

    def one_epoch():
        for _ in loader:
            taken.append(job.step)
            if job.ends_epoch:
                break

    for _ in range(6):
        one_epoch()
    assert taken == list(range(10))


def test_a_second_loop_after_a_break_is_refused(tmp_path):
    _, batches = set_up(tmp_path)
    loader = batches()
    for _ in loader:
        break
    with pytest.raises(EbbtideError, match="`break` has finished this training"):
        next(loader)
