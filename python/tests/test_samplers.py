"""A script's own sampler gives the order of all workers' samples."""

from collections import Counter

import numpy as np
import pytest
import torch
from feeds import ByTokens, CountsItsEpochs, Ranks, assert_alike_at_any_size
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    WeightedRandomSampler,
)


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"sampler": RandomSampler(range(101), generator=torch.Generator().manual_seed(5))},
        lambda: {"sampler": DistributedSampler(range(101), num_replicas=3, rank=1)},
        lambda: {"sampler": CountsItsEpochs()},
        lambda: {"batch_sampler": BatchSampler(DistributedSampler(range(101), 2, 0), 9, False)},
        lambda: {"batch_sampler": ByTokens()},
    ],
)
def test_a_sampler_gives_the_order_of_all_workers(options):
    batch = None if "batch_sampler" in options() else 9
    order = {"global_batch": batch, "epochs": 3, "each_epoch": range(101)}
    steps = assert_alike_at_any_size(lambda: range(101), options, **order)
    first, second = ([batch for epoch, batch in steps if epoch == number] for number in (0, 1))
    assert first != second


def test_a_weighted_sampler_keeps_its_weights():
    def options():
        return {"sampler": WeightedRandomSampler([0, 1, 9], 500)}

    steps = assert_alike_at_any_size(lambda: "abc", options, global_batch=50)
    counts = Counter(sample for _, batch in steps for sample in batch)
    assert counts["a"] == 0 < 25 < counts["b"] < 75


class ShufflesItsBuckets:
    """The last one's turn comes after the batches that are read as a check."""

    def __init__(self, kind):
        self.buckets = {n: kind(range(n, n + 40)) for n in range(0, 120, 40)}

    def __iter__(self):
        for bucket in self.buckets.values():
            np.random.shuffle(bucket)
            yield from (bucket[n : n + 2] for n in range(0, 40, 2))


@pytest.mark.parametrize("kind", [pytest.param(list, marks=pytest.mark.full), np.array])
def test_a_batch_sampler_may_shuffle_its_buckets_in_place(kind):
    def options():
        return {"batch_sampler": ShufflesItsBuckets(kind)}

    order = {"global_batch": None, "epochs": 2, "each_epoch": range(120)}
    assert_alike_at_any_size(lambda: range(120), options, **order)


def test_a_batch_sampler_may_give_tensors():
    options = {"batch_sampler": torch.arange(4).split(2)}
    steps = Ranks(lambda: dict(enumerate("abcd")), options.copy, global_batch=None).run()
    assert steps == [(0, ["a", "b"]), (0, ["c", "d"])]


class ReusesItsList:
    def __iter__(self):
        batch = []
        for start in range(0, 22, 2):
            batch[:] = start, start + 1
            yield batch


def test_a_batch_sampler_may_reuse_its_list():
    options = {"batch_sampler": ReusesItsList()}
    steps = Ranks(lambda: range(22), options.copy, global_batch=None).run()
    assert [batch for _, batch in steps] == [[n, n + 1] for n in range(0, 22, 2)]
