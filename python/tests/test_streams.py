"""Streams give each step the same samples, whoever reads them and from where."""

import gc
import itertools
import random
from collections import deque

import numpy as np
import pytest
import torch
from feeds import (
    READ,
    ByTokens,
    CountsItsEpochs,
    Files,
    Plain,
    Ranks,
    Saving,
    assert_alike_at_any_size,
    train,
)
from torch.utils.data import (
    BatchSampler,
    ChainDataset,
    IterableDataset,
    get_worker_info,
)

import ebbtide.torch
from ebbtide import MismatchError
from ebbtide.torch._stream import taken


class Forgetful(Saving):
    """Its state leaves out its shuffle buffer."""

    def __iter__(self):
        samples = super().__iter__()
        while buffer := list(itertools.islice(samples, 25)):
            random.Random(buffer[0]).shuffle(buffer)
            yield from buffer


class Drawing(IterableDataset):
    def __init__(self):
        self.own = np.random.default_rng(3)

    def __iter__(self):
        while True:
            yield torch.rand((), dtype=torch.float64).item() + random.random() + self.own.random()


@pytest.mark.parametrize("seed", range(20))
def test_lanes_take_turns_and_pass_over_those_that_have_ended(seed):
    rng = random.Random(seed)
    lengths = [rng.randint(0, 9) for _ in range(rng.randint(1, 6))]
    turns = [lane for turn in range(9) for lane, length in enumerate(lengths) if turn < length]
    for offset in range(len(turns) + 3):
        assert taken(offset, lengths) == [turns[:offset].count(n) for n in range(len(lengths))]


KINDS = [Plain, lambda: Saving(101), lambda: Forgetful(101), CountsItsEpochs]


@pytest.mark.parametrize(
    ("make", "shuffle"),
    [
        *((make, False) for make in [*KINDS, Files]),
        *(pytest.param(make, True, marks=pytest.mark.full) for make in KINDS),
        (Files, True),
    ],
)
def test_each_sample_comes_once_an_epoch_and_in_the_same_step_at_any_size(make, shuffle):
    order = {"global_batch": 7, "epochs": 3, "shuffle": shuffle}
    steps = assert_alike_at_any_size(make, each_epoch=range(101), **order)
    assert [len(batch) for _, batch in steps] == ([7] * 14 + [3]) * 3
    assert (steps[:15] != [(0, batch) for _, batch in steps[15:30]]) == (
        shuffle or make is CountsItsEpochs
    )


@pytest.mark.parametrize("length", [32, 35, 64])
@pytest.mark.parametrize("drop_last", [False, True])
def test_an_epoch_may_end_with_a_chunk_or_a_batch(length, drop_last):
    steps = assert_alike_at_any_size(
        lambda: Saving(length), global_batch=7, epochs=2, drop_last=drop_last
    )
    assert len(steps) == 2 * (length // 7 if drop_last else -(-length // 7))


@pytest.mark.parametrize("make", [Drawing, lambda: (n * n for n in itertools.count())])
def test_an_endless_stream_never_repeats(make):
    steps = assert_alike_at_any_size(make, global_batch=10, steps=25)
    assert len({sample for _, batch in steps for sample in batch}) == 250


class SplitsItselfAmongLoaders(Plain):
    def __iter__(self):
        info = get_worker_info()
        return iter(range(info.id, self.length, info.num_workers))


@pytest.mark.parametrize("make", [SplitsItselfAmongLoaders, Files])
def test_a_loader_process_that_reads_ahead_follows_too(make):
    order = {"global_batch": 20, "epochs": 2, "each_epoch": range(101)}
    assert_alike_at_any_size(make, lambda: {"num_workers": 2}, seeds=1, **order)


def test_a_stream_that_saves_its_position_is_not_read_from_the_start():
    def samples_read_to_resume(step):
        ranks = Ranks(Saving, global_batch=32, steps=10**6)
        ranks.resize(1, keep=0)
        for _ in range(step):
            ranks.load()
            ranks.at = ranks.order.after(ranks.at)
        READ.clear()
        ranks.resize(1, keep=0)
        assert ranks.load() == list(range(32 * step, 32 * step + 32))
        return READ.total()

    assert samples_read_to_resume(1000) == samples_read_to_resume(10) < 200


def test_no_worker_reads_another_workers_part_of_a_stream_that_can_be_split():
    ranks = Ranks(lambda: Files([(n, n + 100) for n in range(0, 600, 100)]), global_batch=12)
    ranks.resize(3, keep=0)
    READ.clear()
    for _ in range(40):
        ranks.load()
        ranks.at = ranks.order.after(ranks.at)
    assert set(READ.values()) == {1}


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"data": Files(), "global_batch": 20},
        lambda: {"data": Saving(101), "global_batch": 20},
        lambda: {"data": range(101), "batch_sampler": ByTokens()},
    ],
)
def test_a_pause_skips_and_repeats_nothing(options, pausing):
    def run(**settings):
        steps = []

        def script(job, pause):
            torch.manual_seed(0)
            for step in train(job, pause, epochs=2, **options()):
                steps.append(step)

        pausing(script, **settings)
        return steps

    paused = run(at=[2, 5, 6, 9])
    assert paused == run(checkpoint_dir=None)
    assert sum(ends_epoch for _, ends_epoch, _, _ in paused) == 2 * paused[-1][1]


class Unseeded(IterableDataset):
    def __iter__(self):
        return ({"x": x, "language": "en"} for x in random.Random().sample(range(999), 999))


class Augmented(IterableDataset):
    def __iter__(self):
        return ({"x": random.Random().random(), "label": n} for n in range(101))


def test_an_order_that_cannot_be_found_again_is_refused_but_augmentation_is_not():
    with pytest.raises(ValueError, match="other samples when read again"):
        Ranks(Unseeded, global_batch=4).run()
    labels = {"collate_fn": lambda samples: [sample["label"] for sample in samples]}
    assert_alike_at_any_size(Augmented, labels.copy, global_batch=9, each_epoch=range(101))


def test_workers_whose_streams_differ_are_refused():
    starts = iter([0, 1])
    ranks = Ranks(lambda: itertools.count(next(starts), 2), global_batch=4, steps=9)
    ranks.resize(2, keep=0)
    ranks.load()
    with pytest.raises(MismatchError, match="leave the splitting by rank"):
        ranks.resize(2, keep=2)


def test_a_stream_that_has_changed_since_the_pause_is_refused():
    starts = iter([0, 1])
    ranks = Ranks(lambda: itertools.count(next(starts)), global_batch=40, steps=9)
    ranks.resize(1, keep=0)
    ranks.load()
    ranks.resize(1, keep=0)
    with pytest.raises(MismatchError, match="other samples than before"):
        ranks.load()


def test_a_state_that_loses_samples_is_named_at_the_start(logged):
    list(train(ebbtide.torch.init(), list, Saving(9), global_batch=4))
    assert "loses samples" not in logged()
    list(train(ebbtide.torch.init(), list, Forgetful(99), global_batch=4))
    assert "state_dict loses samples" in logged()


class ForgetsItsDocument(IterableDataset):
    """Its state holds the rest of a document, but not which comes next."""

    def __init__(self):
        self.rest = []

    def __iter__(self):
        for start in itertools.count(0, 25):
            while self.rest:
                yield self.rest.pop(0)
            self.rest = list(range(start, start + 25))

    def state_dict(self):
        return list(self.rest)

    def load_state_dict(self, state):
        self.rest = state


def test_a_state_is_not_trusted_because_its_first_samples_are_right():
    assert_alike_at_any_size(ForgetsItsDocument, global_batch=9, steps=20)


class Tagged(Forgetful):
    def __iter__(self):
        return (f"text {n}</s>" for n in super().__iter__())


class Opaque(Forgetful):
    def __iter__(self):
        return (range(n) for n in super().__iter__())


@pytest.mark.parametrize(("kind", "fault"), [(Tagged, "loses"), (Opaque, "cannot be checked")])
def test_a_state_is_not_trusted_because_samples_look_alike(kind, fault, logged):
    numbers = {"collate_fn": lambda samples: list(map(str, samples))}
    assert_alike_at_any_size(lambda: kind(199), numbers.copy, global_batch=9, seeds=1)
    assert f"state_dict {fault}" in logged()


class ShufflesInPlace(IterableDataset):
    def __init__(self):
        self.files = list(range(101))

    def __iter__(self):
        random.Random(0).shuffle(self.files)
        return iter(self.files)


def test_a_stream_may_shuffle_its_list_in_place():
    assert_alike_at_any_size(ShufflesInPlace, global_batch=9, epochs=3, each_epoch=range(101))


class Packs(IterableDataset):
    def __init__(self, shared=None):
        self.tokens, self.counts, self.shared = deque(), {"texts": 0}, shared

    def __iter__(self):
        while True:
            self.tokens.extend(range(7 * self.counts["texts"], 7 * self.counts["texts"] + 7))
            self.counts["texts"] += 1
            while len(self.tokens) >= 5:
                yield min(self.tokens.popleft() for _ in range(5))


@pytest.mark.parametrize("make", [Packs, lambda: ChainDataset([Packs()])])
def test_a_stream_may_keep_its_buffers_in_attributes(make):
    steps = assert_alike_at_any_size(make, global_batch=9, steps=12)
    assert [sample for _, batch in steps for sample in batch] == list(range(0, 540, 5))


def test_going_back_leaves_alone_what_a_stream_shares_with_the_script():
    shared = {"step": 0, "losses": []}
    ranks = Ranks(lambda: Packs(shared), global_batch=9, steps=12)
    ranks.resize(1, keep=0)
    shared["step"] = 5
    shared["losses"].append(1.0)
    assert ranks.load() == list(range(0, 45, 5))
    assert shared == {"step": 5, "losses": [1.0]}


SHARED = random.Random(0)


def draws_from(generator=None):
    while True:
        yield (generator or SHARED).random()


class Borrows(IterableDataset):
    def __iter__(self):
        return draws_from()


@pytest.mark.parametrize(
    "make",
    [draws_from, Borrows, lambda: itertools.islice(draws_from(random.Random(1)), 999)],
)
def test_a_stream_may_draw_from_a_generator_of_the_scripts(make):
    before = SHARED.getstate()
    steps = assert_alike_at_any_size(make, global_batch=10, steps=12)
    assert len({sample for _, batch in steps for sample in batch}) == 120
    assert SHARED.getstate() == before


def test_an_endless_generator_may_be_given_epochs_that_it_never_reaches():
    steps = train(ebbtide.torch.init(), list, draws_from(), global_batch=4, epochs=9, steps=3)
    assert len(list(steps)) == 3


def test_any_plain_iterator_ends_the_training():
    data = itertools.islice(itertools.count(), 10)
    assert len(list(train(ebbtide.torch.init(), list, data, global_batch=4, steps=9))) == 3


@pytest.mark.parametrize(
    ("data", "options", "remedy"),
    [
        (draws_from, {"global_batch": 2}, "call it"),
        (draws_from(), {"global_batch": 2, "epochs": 2}, "`__iter__` makes it anew"),
        ({"train": Plain()}, {"global_batch": 2}, r"\['train'\]"),
        (range(4), {"batch_sampler": range(4)}, "pass it as sampler"),
        (range(4), {"global_batch": 2, "sampler": BatchSampler(range(4), 2, False)}, "as batch_"),
    ],
)
def test_a_slip_in_the_data_is_refused_before_the_first_step(data, options, remedy):
    with pytest.raises((TypeError, ValueError), match=remedy):
        next(train(ebbtide.torch.init(), list, data, **options))


def test_a_stream_with_nothing_for_a_step_is_refused():
    with pytest.raises(ValueError, match="has 0 samples in epoch 0"):
        list(train(ebbtide.torch.init(), list, Plain(0), global_batch=4))
    with pytest.raises(ValueError, match="has 3 samples in epoch 0"):
        list(train(ebbtide.torch.init(), list, Plain(3), global_batch=4, drop_last=True))


def mixed(data, **options):
    import datasets

    halves = [data.filter(lambda sample, n=n: sample["n"] // 10 % 2 == n) for n in (0, 1)]
    return datasets.interleave_datasets(halves, **options)


@pytest.mark.full
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda data: data, range(300)),
        (lambda data: data.map(lambda batch: batch, batched=True, batch_size=11), range(300)),
        (lambda data: data.filter(lambda sample: sample["n"] % 3 == 0), range(0, 300, 3)),
        (lambda data: data.shuffle(seed=1, buffer_size=20), range(300)),
        (lambda data: data.skip(50), range(50, 300)),
        (lambda data: data.filter(lambda _, i: i >= 50, with_indices=True), range(50, 300)),
        (lambda data: mixed(data, stopping_strategy="all_exhausted"), range(300)),
        (lambda data: mixed(data, probabilities=[0.8, 0.2], seed=1), None),
        (
            lambda data: mixed(
                data,
                probabilities=[0.99, 0.01],
                seed=1,
                stopping_strategy="all_exhausted_without_replacement",
            ),
            range(300),
        ),
    ],
)
def test_hugging_faces_streaming_datasets(change, expected, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0, raising=False)

    files = [str(tmp_path / f"{number}.parquet") for number in range(4)]
    for file, numbers in zip(files, np.split(np.arange(300), [100, 130, 220]), strict=True):
        datasets.Dataset.from_dict({"n": numbers}).to_parquet(file)

    def make():
        return change(datasets.IterableDataset.from_parquet(files, cache_dir=str(tmp_path)))

    numbers = {"collate_fn": lambda samples: [sample["n"] for sample in samples]}
    order = {"global_batch": 22, "epochs": 2, "each_epoch": expected}
    assert_alike_at_any_size(make, numbers.copy, seeds=1, **order)


def test_closing_a_feed_ends_its_stream_without_the_garbage_collector():
    under_way = set()

    class Counted(torch.utils.data.IterableDataset):
        def __iter__(self):
            under_way.add(token := object())
            try:
                yield from itertools.count()
            finally:
                under_way.remove(token)

    gc.disable()
    try:
        ranks = Ranks(Counted, global_batch=4, steps=3)
        ranks.resize(1, keep=0)
        ranks.load()
        assert under_way
        ranks.close(1)
        assert not under_way
    finally:
        gc.enable()
