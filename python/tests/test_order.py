import random
from dataclasses import replace

import pytest
from torch.utils.data import DistributedSampler

from ebbtide.torch._feed import Feed
from ebbtide.torch._loader import Aim
from ebbtide.torch._order import ENDLESS, Order, Position


def positions(order):
    at = Position()
    while not order.is_done(at):
        yield at
        at = order.after(at)


def random_order(rng):
    samples = rng.randint(1, 60)
    schedule = {epoch: rng.randint(1, samples) for epoch in [0, *rng.sample(range(1, 6), 2)]}
    return Order(samples, schedule, rng.randint(0, 5), seed=7, drop_last=rng.random() < 0.3)


def by_steps(order, rng):
    return replace(order, epochs=rng.choice([order.epochs, ENDLESS]), steps=rng.randint(0, 40))


@pytest.mark.parametrize("seed", range(40))
def test_any_number_of_workers_trains_on_the_same_samples_with_the_same_weight(seed):
    rng = random.Random(seed)
    order = random_order(rng)
    seen = {epoch: [] for epoch in range(order.epochs)}
    for at in positions(order):
        whole = order.indices(order.shard(at, 0, 1))
        size = rng.randint(2, 9)
        shards = [order.shard(at, rank, size) for rank in range(size)]
        assert all(order.indices(shard) for shard in shards)
        counted = [shard for shard in shards if shard.weight]
        assert [index for shard in counted for index in order.indices(shard)] == whole
        for shard in counted:
            assert shard.weight / len(order.indices(shard)) == pytest.approx(1 / len(whole))
        seen[at.epoch] += whole
    for epoch, indices in seen.items():
        dropped = order.samples % order.batch(Position(epoch=epoch)) if order.drop_last else 0
        assert len(indices) == len(set(indices)) == order.samples - dropped


@pytest.mark.parametrize("seed", range(40))
def test_the_outlook_foretells_the_steps_and_the_changes_of_batch(seed):
    rng = random.Random(seed)
    order = by_steps(random_order(rng), rng) if seed % 2 else random_order(rng)
    batches = [order.batch(at) for at in positions(order)]
    for at in positions(order):
        later = range(at.step + 1, len(batches))
        changes = {step: batches[step] for step in later if batches[step] != batches[step - 1]}
        assert order.outlook(at) == (len(batches), changes)


def test_the_outlook_does_not_walk_through_the_epochs():
    order = Order(12, {0: 2, 10: 6}, epochs=10**15)
    assert order.outlook(Position()) == (60 + 2 * (10**15 - 10), {60: 6})


def test_a_batch_set_on_demand_holds_until_the_schedule_says_otherwise():
    order = Order(12, {0: 2, 2: 6}, epochs=3)
    at, batches = order.after(Position(), chosen_batch=5), []
    while not order.is_done(at):
        batches.append((at.epoch, order.batch(at)))
        at = order.after(at)
    assert batches == [(0, 5), (0, 5), (1, 5), (1, 5), (1, 5), (2, 6), (2, 6)]


def test_the_shuffle_is_that_of_a_distributed_sampler():
    sampler = DistributedSampler(range(30), num_replicas=1, rank=0, seed=4)
    sampler.set_epoch(2)
    order = Order(30, {0: 30}, epochs=3, seed=4)
    assert order.indices(order.shard(Position(epoch=2), 0, 1)) == list(sampler)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}])
def test_a_prefetching_loader_follows_resizes_and_repeated_steps(options):
    rng = random.Random(0)
    feed = Feed(range(23), options, None, global_batch={0: 5, 2: 7}, epochs=4)
    feed.start()
    order = feed.order
    for at in positions(order):
        for _ in range(rng.choice([1, 1, 2])):
            rank, size = rng.choice([(0, 1), (0, 1), (1, 2), (2, 3)])
            batch, shard, _ = feed.load(Aim(order, at, rank, size), None)
            assert shard == order.shard(at, rank, size)
            assert batch.tolist() == order.indices(shard)
    feed.close()
