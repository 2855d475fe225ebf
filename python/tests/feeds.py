"""Sources of samples, and several workers' feeds over them."""

import itertools
import json
import random
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.data import (
    IterableDataset,
)

from ebbtide.torch._feed import Feed
from ebbtide.torch._loader import Aim
from ebbtide.torch._order import Position

READ = Counter()


class Plain(IterableDataset):
    def __init__(self, length=101):
        self.length = length

    def __iter__(self):
        return iter(range(self.length))


class Saving(IterableDataset):
    """It stays at its end, and its state holds a tensor."""

    def __init__(self, length=10**9):
        self.length, self.at = length, 0

    def __iter__(self):
        while self.at < self.length:
            self.at += 1
            READ[self.at] += 1
            yield self.at - 1

    def state_dict(self):
        return {"at": torch.tensor(self.at)}

    def load_state_dict(self, state):
        self.at = int(state["at"])


class CountsItsEpochs(Plain):
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        yield from random.Random(self.epoch).sample(range(101), 101)
        self.epoch += 1


class Files(IterableDataset):
    def __init__(self, files=((0, 40), (40, 43), (43, 43), (43, 90), (90, 101))):
        self.files, self.num_shards = files, len(files)

    def shard(self, num_shards, index):
        return Files(self.files[index::num_shards])

    def __iter__(self):
        for sample in itertools.chain(*itertools.starmap(range, self.files)):
            READ[sample] += 1
            yield sample


class ByTokens:
    """A batch sampler whose epochs differ in their number of batches."""

    def __iter__(self):
        keys = torch.randperm(101).tolist()
        while keys:
            count = random.randint(1, 12)
            yield keys[:count]
            keys = keys[count:]


class Ranks:
    """Several workers' feeds in one process. Each keeps its own copy of the data."""

    def __init__(self, make, options=dict, **order):
        self._make, self._options, self._order = make, options, order
        self.feeds, self.at, self.order = [], Position(), None

    def resize(self, size, *, keep):
        bookmarks = {}
        marks = json.loads(json.dumps([list(feed.bookmarks.items()) for feed in self.feeds]))
        for feed in self.feeds:
            feed.pool_bookmarks(lambda _: marks)
            bookmarks = feed.bookmarks
        kept = min(keep, size, len(self.feeds))
        self.close(len(self.feeds) - kept)
        while len(self.feeds) < size:
            torch.manual_seed(0)
            feed = Feed(self._make(), {"collate_fn": list, **self._options()}, None, **self._order)
            feed.start()
            feed.bookmarks, self.order = dict(bookmarks), self.order or feed.order
            self.feeds.append(feed)

    def load(self):
        """A rank that finds a lane's end tells the others, who would be waiting for that."""
        while True:
            aims = [Aim(self.order, self.at, r, len(self.feeds)) for r in range(len(self.feeds))]
            steps = [
                f.load(aim, lambda ends: [ends]) for f, aim in zip(self.feeds, aims, strict=True)
            ]
            if all(step.at == steps[0].at for step in steps):
                self.at = steps[0].at
                break
            known = zip(*(self.order.lengths(step.at) for step in steps), strict=True)
            self.at = Position(**vars(self.at) | {"lengths": tuple(map(min, known))})
        samples = [sample for step in steps if step.shard.weight for sample in step.batch]
        for batch, shard, _ in steps:
            assert len(batch) == shard.stop - shard.start
            assert shard.weight in (0, pytest.approx(len(batch) / len(samples)))
        return sorted(samples)

    def run(self, rng=None):
        steps = []
        self.resize(1, keep=0)
        while not self.order.is_done(self.at):
            if rng and rng.random() < 0.3:
                self.resize(rng.randint(1, 7), keep=rng.randint(0, 3))
            if rng and rng.random() < 0.2:
                self.load()
            steps.append((self.at.epoch, self.load()))
            self.at = self.order.after(self.at)
        self.close(len(self.feeds))
        return steps

    def close(self, count):
        for _ in range(count):
            self.feeds.pop(0).close()


def assert_alike_at_any_size(make, options=dict, *, each_epoch=None, seeds=3, **order):
    alone = Ranks(make, options, **order).run()
    for seed in range(seeds):
        assert Ranks(make, options, **order).run(random.Random(seed)) == alone
    for _, steps in itertools.groupby(alone, lambda step: step[0]) if each_epoch else ():
        assert sorted(sample for _, batch in steps for sample in batch) == list(each_epoch)
    return alone


def train(job, pause, data, **options):
    job.ddp(nn.Linear(1, 1))
    for batch in job.batches(data, **options):
        pause()
        yield job.step, job.ends_epoch, job.global_batch, batch.tolist()
