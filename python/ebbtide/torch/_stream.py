"""Divides a stream's samples among the workers, and reads one worker's part.

An epoch takes one sample from each lane in turn, passing over those that have ended. So the lanes'
lengths decide what each step trains on, and the size only decides who reads which lane.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ebbtide.torch import _seeds
from ebbtide.torch._fetch import Probe
from ebbtide.torch._lanes import Bookmark, Lane, Source
from ebbtide.torch._order import ENDLESS, Order, Position, Shard

_CHUNK = 32
_SHUFFLE_WINDOW = 4096


class Span(NamedTuple):
    """What one rank does with one lane in a step."""

    lane: int
    # Where the step begins in the lane, and the part from there that is this rank's.
    first: int
    start: int
    stop: int
    # Whether the lane ends before this decides the step, or whether another follows it.
    horizon: int


class StreamRequest(NamedTuple):
    order: Order
    at: Position
    spans: list[Span]
    # The step under way, which may have to be taken again.
    oldest: Position
    # Only with the first request after a change of plan.
    bookmarks: dict[int, Bookmark] | None


@dataclass
class Findings:
    """By lane. It is no container, so that `pin_memory` leaves it alone."""

    lengths: dict[int, int] = field(default_factory=dict)
    bookmarks: dict[int, Bookmark] = field(default_factory=dict)


def taken(offset: int, lengths: Sequence[int]) -> list[int]:
    """How many of an epoch's first `offset` samples come from each lane."""
    rounds = 0
    for length in sorted(set(lengths) - {0}):
        live = sum(each > rounds for each in lengths)
        more = min(length - rounds, offset // live)
        rounds, offset = rounds + more, offset - more * live
        if rounds < length:
            break
    begun = [lane for lane, length in enumerate(lengths) if length > rounds][:offset]
    last = begun[-1] if begun else -1
    return [min(length, rounds + (lane <= last)) for lane, length in enumerate(lengths)]


def deal(order: Order, at: Position, rank: int, size: int) -> tuple[list[Span], Shard]:
    """Each rank gets whole lanes. Only where ranks outnumber them do several read one."""
    lengths = order.lengths(at)
    offsets = at.offset, at.offset + order.batch(at), order.horizon(at)
    starts, stops, horizons = (taken(offset, lengths) for offset in offsets)
    live = [lane for lane, length in enumerate(lengths) if starts[lane] < length]
    hands: list[list[Span]] = [[] for _ in range(size)]
    for number, lane in enumerate(live):
        readers = range(number % size, size, len(live))
        count = stops[lane] - starts[lane]
        for part, reader in enumerate(readers):
            start, stop = (starts[lane] + count * n // len(readers) for n in (part, part + 1))
            hands[reader].append(Span(lane, starts[lane], start, stop, horizons[lane]))
    counts = [sum(span.stop - span.start for span in hand) for hand in hands]
    own, total = counts[rank], sum(counts)
    return hands[rank], Shard(0, max(own, 1), at.epoch, own / max(total, 1), total, max(counts))


class StreamReader:
    """The dataset that the DataLoader sees: its indices are requests, and its samples batches."""

    def __init__(self, source: Source, lanes: int, collate: Callable[[list[Any]], Any]) -> None:
        self.dataset = source.iterable
        self._source = source
        self._count = lanes
        self._collate = collate
        self._generators = [*_seeds.GLOBAL, *_seeds.reachable(collate)]
        self._lanes: dict[int, Lane] = {}
        self._entropy: int | None = None
        self._given: dict[int, Bookmark] = {}
        self._told: dict[int, Bookmark] = {}
        # For a rank that has no sample in a step, and must take it all the same.
        self._stand_in: list[Any] = []

    def __getitem__(self, request: StreamRequest | Probe | None) -> Any:
        if isinstance(request, Probe):
            first, fingerprint = self._source.probe(self._count)
            self._stand_in = first[:1]
            return fingerprint
        return request and self._batch(request)

    def close(self) -> None:
        self._lanes = {}

    def _batch(self, request: StreamRequest) -> tuple[Any, Findings]:
        order, at, oldest = request.order, request.at, request.oldest
        if request.bookmarks is not None:
            self._given, self._told = request.bookmarks, {}
        if order.entropy != self._entropy:
            self._lanes, self._entropy = {}, order.entropy
        self._lanes = {span.lane: self._lane(span.lane, order) for span in request.spans}
        done = taken(oldest.offset, order.lengths(oldest))
        samples, findings = [], Findings()
        for number, first, start, stop, horizon in request.spans:
            lane = self._lanes[number]
            lane.forget(oldest.epoch, done[number])
            read = lane.read(at.epoch, first, horizon, self._given.get(number))
            samples += read[start - first : stop - first]
            self._stand_in = read[:1] or self._stand_in
            if lane.length(at.epoch) < horizon and order.lengths(at)[number] == ENDLESS:
                findings.lengths[number] = lane.length(at.epoch)
            if (mark := lane.bookmark(at.epoch, first)) and mark is not self._told.get(number):
                findings.bookmarks[number] = self._told[number] = mark
        if findings.lengths or not (samples := samples or self._stand_in):
            return None, findings
        _seeds.seed_each(self._generators, order.entropy, at.step, request.spans[:1], "collate")
        return self._collate(samples), findings

    def _lane(self, number: int, order: Order) -> Lane:
        size = max(_CHUNK, _SHUFFLE_WINDOW // order.lanes) if order.shuffle else _CHUNK
        return self._lanes.get(number) or Lane(
            self._source, number, order.lanes, size, order.entropy, shuffle=order.shuffle
        )
