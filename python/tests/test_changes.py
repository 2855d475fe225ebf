"""A loop may not change its stream or sampler, since a newcomer would not know."""

import itertools
import threading

import pytest
import torch
from feeds import (
    train,
)
from torch import nn
from torch.utils.data import (
    IterableDataset,
    WeightedRandomSampler,
)

import ebbtide.torch
from ebbtide import EbbtideError


class Lengthens(IterableDataset):
    length = 2

    def __iter__(self):
        return (torch.full((self.length,), n).sum() for n in itertools.count())


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("stream's length", lambda stream, _: setattr(stream, "length", 3)),
        ("sampler's weights", lambda _, sampler: sampler.weights.mul_(2)),
        ("sampler's weights", lambda _, sampler: setattr(sampler, "weights", torch.ones(9))),
    ],
)
def test_a_loop_that_changes_its_stream_or_sampler_is_refused(name, change):
    stream, sampler = Lengthens(), WeightedRandomSampler([1] * 9, 99)
    options = {"data": stream} if "stream" in name else {"data": range(9), "sampler": sampler}
    steps = train(ebbtide.torch.init(), list, global_batch=4, steps=9, **options)
    next(steps)
    change(stream, sampler)
    with pytest.raises(EbbtideError, match=f"has changed the {name}.*set_epoch"):
        next(steps)


class ByEpoch:
    def set_epoch(self, epoch):
        self.first = 4 * epoch

    def __iter__(self):
        return iter(range(self.first, self.first + 4))


def announce(sampler, job):
    sampler.set_epoch(job.epoch + job.ends_epoch)


def test_a_loop_may_keep_its_call_of_set_epoch():
    job, sampler, samples = ebbtide.torch.init(), ByEpoch(), []
    job.ddp(nn.Linear(1, 1))
    for batch in job.batches(range(8), global_batch=2, sampler=sampler, epochs=2):
        samples += batch.tolist()
        announce(sampler, job)
    assert samples == list(range(8))


class Prefetches(IterableDataset):
    def __init__(self, early):
        self.fetched, self.asked, self.done = 0, threading.Event(), threading.Event()
        self.early, self.closed = early, threading.Event()
        if early:
            threading.Thread(target=self.fetch, daemon=True).start()

    def __iter__(self):
        if not self.early:
            threading.Thread(target=self.fetch, daemon=True).start()
        return itertools.count()

    def fetch(self):
        self.asked.wait()
        self.fetched += 1
        self.done.set()
        if self.early:
            self.closed.wait()


@pytest.mark.parametrize("early", [False, True])
def test_a_streams_own_thread_may_change_it(early):
    stream = Prefetches(early)

    def let_it_fetch():
        stream.asked.set()
        stream.done.wait()

    steps = list(train(ebbtide.torch.init(), let_it_fetch, stream, global_batch=4, steps=3))
    stream.closed.set()
    assert len(steps) == 3
