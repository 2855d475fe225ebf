"""Turns a dataset, a sampler or a stream into an order, and loads a rank's part of any step."""

from __future__ import annotations

import inspect
import operator
import signal
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    default_collate,
)

from ebbtide._log import log
from ebbtide.errors import MismatchError
from ebbtide.torch import _fingerprint, _script, _seeds, _stream
from ebbtide.torch._fetch import Fetcher, Probe, Request
from ebbtide.torch._fingerprint import Fingerprint
from ebbtide.torch._lanes import SAME_ORDER, Bookmark, Lane, Source
from ebbtide.torch._loader import Aim, Loader, Plan
from ebbtide.torch._order import ENDLESS, Order, Position, Shard, cut

_KEYS_IN_A_CHUNK = 1024

# Gives each rank's JSON value to all.
Exchange = Callable[[Any], list[Any]]


class Step(NamedTuple):
    batch: Any
    shard: Shard
    # With what has been learned of the epoch's length.
    at: Position


class Feed:
    """Call `start` once, `load` for each step, `pool_bookmarks` now and then, and `close`.

    `order` is what the script has asked for. A job under way keeps the one that it began with.
    """

    _loader: Loader

    def __init__(
        self,
        data: Any,
        options: Mapping[str, Any],
        shield_from: signal.Signals | None,
        *,
        global_batch: int | Mapping[int, int] | None,
        epochs: int | None = None,
        steps: int | None = None,
        shuffle: bool | None = None,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        options = dict(options)
        batches, sampler = options.pop("batch_sampler", None), options.pop("sampler", None)
        _check(data, options, sampler, batches, global_batch, shuffle, drop_last)
        collate = options.pop("collate_fn", None) or default_collate
        self._is_stream = is_stream(data)
        # Of the dataset, where it is indexed and has one.
        self.length = ENDLESS if self._is_stream else _length(data)
        self.bookmarks: dict[int, Bookmark] = {}
        self._pooled: dict[int, Bookmark] = {}
        self._source: Source | None = None
        if self._is_stream:
            self._source = Source(data, "stream")
        elif (keys := sampler if batches is None else batches) is not None:
            self._source = Source(_undivided(keys), "sampler", gives_batches=batches is not None)
        source = self._source
        if source and _script.is_plain_iterator(source.iterable):
            # An endless one may take all the steps in its first epoch.
            if steps is None and epochs is not None and 1 < epochs < ENDLESS:
                raise ValueError(
                    f"a {type(source.iterable).__name__} can be read only once, not for {epochs} "
                    "epochs; give an object whose `__iter__` makes it anew"
                )
            epochs = 1 if epochs is None else epochs
        if epochs is None:
            epochs = 1 if steps is None else ENDLESS
        schedule = global_batch if isinstance(global_batch, Mapping) else {0: global_batch}
        # A source's generators are seeded anew, so the seeds that the script gave them count here.
        marks = [generator.mark() for generator in source.generators] if source else []
        order = Order(
            _length(source.iterable) if source else self.length,
            {
                operator.index(epoch): operator.index(1 if size is None else size)
                for epoch, size in schedule.items()
            },
            operator.index(epochs),
            source is None if shuffle is None else bool(shuffle),
            operator.index(seed),
            bool(drop_last),
            ENDLESS if steps is None else operator.index(steps),
            _seeds.derive(1, torch.initial_seed(), operator.index(seed), *marks)[0],
            whole_batches=batches is not None,
        )
        self.order = replace(order, lanes=source.count_lanes() if source else 0)
        self._oldest = Position()
        self._is_new_aim = False
        self._keys: tuple[int, Lane] | None = None
        self._reader: _stream.StreamReader | None = None
        if source and self._is_stream:
            if options.get("num_workers", 0) > 1:
                log.info("a stream is read by one loader process for each worker")
                options["num_workers"] = 1
            reader = self._reader = _stream.StreamReader(source, self.order.lanes, collate)
            self._loader = Loader(reader, Probe(()), self._plan_stream, options, shield_from)
        else:
            first: Any = source.probe(1)[0] if source else range(self.length)
            probe = Probe(_fingerprint.spread(first if batches is None else _joined(first)))
            plan = self._plan_sampled if source else _plan_indexed
            self._loader = Loader(Fetcher(data, collate), probe, plan, options, shield_from)

    def start(self) -> Fingerprint:
        return self._loader.start()

    def load(self, aim: Aim, exchange: Exchange) -> Step:
        """All ranks must call it together if the stream is split."""
        step = self._load(aim, exchange)
        if self._source:
            self._source.changes.note()
        return step

    def refuse_changes(self) -> None:
        """Raises if the script has changed the stream or the sampler since `load`."""
        if self._source:
            self._source.changes.refuse()

    def _load(self, aim: Aim, exchange: Exchange) -> Step:
        self._oldest = aim.at
        while True:
            self._is_new_aim = not self._loader.expects(aim)
            batch, plan = self._loader.load(aim)
            if not self._is_stream:
                if self._keys and (mark := self._keys[1].bookmark(aim.at.epoch, aim.at.offset)):
                    self.bookmarks[0] = mark
                return Step(batch, plan.shard, plan.at)
            batch, findings = batch
            self.bookmarks.update(findings.bookmarks)
            ends = list(findings.lengths.items())
            if aim.order.lanes > 1:
                ends = _joined(exchange(ends))
            if not ends:
                return Step(batch, plan.shard, plan.at)
            aim = aim._replace(at=self._with_ends(aim, dict(ends)))

    def pool_bookmarks(self, exchange: Exchange) -> None:
        """So that any worker can take over any lane. Raises if two have read other samples."""
        new = [(n, mark) for n, mark in self.bookmarks.items() if mark is not self._pooled.get(n)]
        for marks in exchange(new) if self._source else ():
            for lane, fields in marks:
                theirs = Bookmark(*fields)
                ours = self.bookmarks.setdefault(lane, theirs)
                if theirs.place > ours.place:
                    self.bookmarks[lane] = theirs
                elif theirs.place == ours.place and not _fingerprint.match(theirs[3], ours[3]):
                    assert self._source
                    raise MismatchError(
                        f"the workers read other samples from the {self._source.kind}. {SAME_ORDER}"
                    )
        self._pooled = dict(self.bookmarks)

    def close(self) -> None:
        self._loader.close()
        # The garbage collector would end a stream in any thread at any moment. One that then joins
        # its own threads, as Hugging Face's do, can deadlock Python.
        self._keys = None
        if self._reader:
            self._reader.close()

    def _plan_stream(self, aim: Aim) -> Plan:
        spans, shard = _stream.deal(*aim)
        bookmarks = dict(self.bookmarks) if self._is_new_aim else None
        self._is_new_aim = False
        request = _stream.StreamRequest(aim.order, aim.at, spans, self._oldest, bookmarks)
        return Plan(request, shard, aim.at)

    def _plan_sampled(self, aim: Aim) -> Plan:
        order, at, rank, size = aim
        assert self._source
        if not (self._keys and self._keys[0] == order.entropy):
            self._keys = order.entropy, Lane(self._source, 0, 1, _KEYS_IN_A_CHUNK, order.entropy)
        lane = self._keys[1]
        lane.forget(self._oldest.epoch, self._oldest.offset)
        keys = lane.read(at.epoch, at.offset, order.horizon(at), self.bookmarks.get(0))
        if lane.length(at.epoch) < order.horizon(at):
            at = self._with_ends(aim, {0: lane.length(at.epoch)})
        keys = keys[0] if order.whole_batches else keys[: order.batch(at)]
        if not keys:
            raise ValueError(f"the batch_sampler gave an empty batch in step {at.step}")
        shard = cut(0, len(keys), at.epoch, rank, size)
        sequence = order.entropy, at.epoch, at.offset
        return Plan(Request(keys[shard.start : shard.stop], sequence, shard.start), shard, at)

    def _with_ends(self, aim: Aim, ends: dict[int, int]) -> Position:
        lengths = tuple(ends.get(*known) for known in enumerate(aim.order.lengths(aim.at)))
        at = replace(aim.at, lengths=lengths)
        if not aim.order.steps_left_in_epoch(at):
            assert self._source
            raise ValueError(
                f"the {self._source.kind} has {sum(lengths)} samples in epoch {at.epoch}, which "
                f"leaves no batch for step {at.step}. Its __iter__ must begin anew for each epoch"
            )
        return at


def is_stream(data: Any) -> bool:
    return isinstance(data, IterableDataset) or not hasattr(data, "__getitem__")


def _plan_indexed(aim: Aim) -> Plan:
    order, at, rank, size = aim
    shard = order.shard(at, rank, size)
    return Plan(Request(order.indices(shard), (order.entropy, at.epoch), shard.start), shard, at)


def _length(data: Any) -> int:
    try:
        return min(len(data), ENDLESS)
    except (TypeError, NotImplementedError, OverflowError):
        return ENDLESS


def _joined(lists: Iterable[Iterable[Any]]) -> list[Any]:
    return [item for items in lists for item in items]


def _undivided(sampler: Any) -> Any:
    """A DistributedSampler stands for the order that it divides."""
    if isinstance(sampler, BatchSampler) and hasattr(sampler, "sampler"):
        sampler = copy(sampler)
        sampler.sampler = _undivided(sampler.sampler)
    elif isinstance(sampler, DistributedSampler):
        sampler = copy(sampler)
        sampler.num_replicas, sampler.rank = 1, 0
        sampler.num_samples = sampler.total_size = _length(sampler.dataset)
    return sampler


def _check(
    data: Any,
    options: Mapping[str, Any],
    sampler: object,
    batches: object,
    global_batch: object,
    shuffle: bool | None,
    drop_last: bool,
) -> None:
    is_sampled = sampler is not None or batches is not None
    if isinstance(data, DataLoader):
        raise TypeError(
            "job.batches takes the dataset, not a DataLoader; pass it loader.dataset, with options "
            "such as num_workers and collate_fn as keywords"
        )
    if taken := sorted({"batch_size", "in_order"} & options.keys()):
        raise TypeError(
            f"job.batches chooses the samples itself and takes no {taken[0]}; "
            "use global_batch, shuffle, seed and drop_last"
        )
    if isinstance(data, dict) and not is_sampled and isinstance(key := next(iter(data), 0), str):
        raise TypeError(f"job.batches takes one dataset, not a dict; choose one, as by [{key!r}]")
    if isinstance(sampler, BatchSampler):
        raise TypeError("the sampler gives batches; pass it as batch_sampler, with no global_batch")
    if is_stream(data):
        if inspect.isgeneratorfunction(data):
            raise TypeError("job.batches takes a generator, not its function; call it")
        if not isinstance(data, Iterable):
            raise TypeError(f"job.batches takes a dataset or a stream, not a {type(data).__name__}")
        if is_sampled:
            raise ValueError("a stream has an order of its own, and takes no sampler")
    elif not is_sampled and _length(data) == ENDLESS:
        raise TypeError(f"a {type(data).__name__} has no length; give it __len__, or a sampler")
    if is_sampled and shuffle:
        raise ValueError("the sampler decides the order; leave out shuffle")
    if batches is None and global_batch is None:
        raise TypeError("job.batches needs global_batch, the samples in a step of all workers")
    if batches is not None and (sampler is not None or global_batch is not None or drop_last):
        raise ValueError(
            "a batch_sampler gives whole global batches; leave out global_batch, sampler and "
            "drop_last"
        )
