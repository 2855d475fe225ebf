"""Stands in for a framework's DataLoader, and keeps its order and global batch at any size."""

from __future__ import annotations

import signal
from collections import deque
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
)

from ebbtide.errors import EbbtideError
from ebbtide.torch._feed import Exchange, Feed, is_stream
from ebbtide.torch._lanes import Bookmark
from ebbtide.torch._loader import Aim
from ebbtide.torch._order import ENDLESS, Position

_KEPT_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
)


@dataclass(frozen=True)
class Part:
    """One of the batches whose gradients the framework adds up in a step."""

    number: int
    # Its share of the step's samples. It is 0 for a stand-in, on a rank that has too few.
    weight: float
    # Enough to begin its step again.
    at: Position
    bookmarks: dict[int, Bookmark]


@dataclass(frozen=True)
class Layout:
    rank: int
    size: int
    global_batch: int
    # The batches in a whole step of one rank.
    parts: int


class Redealt:
    """Each batch that it yields leaves its `Part` in `pending`, for whoever trains on it.

    `progress` gives the framework's epoch, and the batches that it has done in it.
    """

    def __init__(
        self,
        loader: Any,
        layout: Layout,
        seed: int,
        progress: Callable[[], tuple[int, int]],
        exchange: Exchange,
        shield_from: signal.Signals,
    ) -> None:
        self._original = loader
        if not isinstance(loader, DataLoader) or loader.batch_sampler is None:
            raise EbbtideError(
                f"Ebbtide cannot find its place again in this {type(loader).__name__}. Train on a "
                "DataLoader that has a batch_size or a batch_sampler"
            )
        options = {name: getattr(loader, name) for name in _KEPT_OPTIONS}
        order: dict[str, Any] = {"global_batch": layout.global_batch, "seed": seed}
        sampler: Any = loader.batch_sampler
        if type(sampler) is not BatchSampler:
            options["batch_sampler"], order["global_batch"] = sampler, None
            layout = replace(layout, global_batch=1, parts=1)
        else:
            order["drop_last"], sampler = sampler.drop_last, sampler.sampler
            if type(sampler) is DistributedSampler:
                order |= {"shuffle": sampler.shuffle, "seed": sampler.seed}
            elif type(sampler) is SequentialSampler or is_stream(loader.dataset):
                order["shuffle"] = False
            elif not _is_plain_shuffle(sampler):
                options["sampler"] = sampler
        options["collate_fn"] = _Parts(loader.collate_fn, layout)
        self.layout = layout
        self.feed = Feed(loader.dataset, options, shield_from, epochs=ENDLESS, **order)
        self.order = self.feed.order
        self.pending: deque[Part] = deque()
        # Where the next pass begins. Only a stream or a sampler needs it.
        self.resume_at: Position | None = None
        self._progress = progress
        self._exchange = exchange

    def __getattr__(self, name: str) -> Any:
        """Scripts ask their trainer's loader for its `dataset` and the like."""
        return getattr(object.__getattribute__(self, "_original"), name)

    def __len__(self) -> int:
        order = self.order
        if order.samples == ENDLESS:
            raise TypeError("the data have no length")
        whole, rest = divmod(order.samples, self.layout.global_batch)
        return whole * self.layout.parts + (0 if order.drop_last else self._count_parts(rest))

    def __iter__(self) -> Iterator[Any]:
        self.pending.clear()
        at, (rank, size) = self._start(), (self.layout.rank, self.layout.size)
        epoch = at.epoch
        while at.epoch == epoch and self.order.steps_left_in_epoch(at):
            parts, shard, at = self.feed.load(Aim(self.order, at, rank, size), self._exchange)
            for number in range(self._count_parts(shard.total)):
                batch, samples = parts[number] if number < len(parts) else (parts[0][0], 0)
                weight = samples / shard.total if shard.weight else 0
                self.pending.append(Part(number, weight, at, dict(self.feed.bookmarks)))
                # The script may change a batch that a stand-in is yet to be made of.
                yield deepcopy(batch) if len(parts) < self._count_parts(shard.total) else batch
            at = self.order.after(at)

    def take(self) -> Part:
        part = self.pending.popleft()
        self.resume_at = self.order.after(part.at)
        return part

    def _start(self) -> Position:
        if self.order.lanes and self.resume_at:
            return self.resume_at
        epoch, batches = self._progress()
        steps = -(-batches // self.layout.parts)
        if self.order.samples == ENDLESS:
            # Lightning asks a stream ahead, while it may still have the last epoch's count.
            steps = 0 if epoch else steps
            return Position(steps, epoch, steps * self.layout.global_batch)
        before = epoch * self.order.steps_left_in_epoch(Position())
        return Position(before + steps, epoch, steps * self.layout.global_batch)

    def _count_parts(self, samples: int) -> int:
        """An epoch's last step may have fewer."""
        layout = self.layout
        if samples and (self.order.lanes > 1 or self.order.whole_batches):
            return layout.parts
        return _parts_for(-(-samples // layout.size), layout)


class _Parts:
    """Collates a rank's samples into batches, each with its number of samples."""

    def __init__(self, collate: Callable[[list[Any]], Any], layout: Layout) -> None:
        self._collate = collate
        self._layout = layout

    def __call__(self, samples: list[Any]) -> list[tuple[Any, int]]:
        count = min(_parts_for(len(samples), self._layout), len(samples))
        edges = (len(samples) * number // count for number in range(count + 1))
        return [(self._collate(samples[a:b]), b - a) for a, b in pairwise(edges)]


def _parts_for(samples: int, layout: Layout) -> int:
    most = -(-layout.global_batch // layout.size)
    return min(-(-samples * layout.parts // most), layout.parts)


def _is_plain_shuffle(sampler: object) -> bool:
    return (
        type(sampler) is RandomSampler
        and not sampler.replacement
        and sampler.generator is None
        and len(sampler) == len(sampler.data_source)
    )
