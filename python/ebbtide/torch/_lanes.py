"""Reads a stream or a sampler from any place in it, however little it does to help.

A lane is one sequence of samples: the whole source, or a part that it can split off. It is read in
chunks, each under its own seeds. A bookmark says how to get back to a chunk, and what comes there.
"""

from __future__ import annotations

import random
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from ebbtide._log import log
from ebbtide.errors import EbbtideError, MismatchError
from ebbtide.torch import _fingerprint, _plain, _script, _seeds, _start
from ebbtide.torch._changes import Changes
from ebbtide.torch._fingerprint import Fingerprint
from ebbtide.torch._order import ENDLESS
from ebbtide.torch._tracked import Stateful

# Most sizes divide it. A worker that is alone has them all open.
_MAX_LANES = 48
_PROBED = 16
_CHECKED = 4
# A large state, such as one with a buffer in it, is asked for more seldom.
_STATE_BYTES_PER_CHUNK = 16 << 10
# Of Hugging Face's steps. Others, such as `skip` or a mixture, count samples or end together.
_SPLITTABLE = {
    "ArrowExamplesIterable",
    "BufferShuffledExamplesIterable",
    "ExamplesIterable",
    "FilteredExamplesIterable",
    "FormattedExamplesIterable",
    "InterleavedShardsExamplesIterable",
    "MappedExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
    "ShuffledDataSourcesArrowExamplesIterable",
    "ShuffledDataSourcesExamplesIterable",
    "VerticallyConcatenatedMultiSourcesExamplesIterable",
}

SAME_ORDER = (
    "It must give all of its samples, in the same order on every worker and at every start: seed "
    "its generators, sort its files, keep its buffers in `__iter__`, and leave the splitting by "
    "rank to Ebbtide"
)

# An epoch, and the number of a chunk in it.
Place = tuple[int, int]


class Bookmark(NamedTuple):
    epoch: int
    chunk: int
    # The source's own, as text, just before the chunk.
    state: str | None
    samples: Fingerprint

    @property
    def place(self) -> Place:
        return self.epoch, self.chunk


class Source:
    """The script's stream or sampler. `kind` is the word for it in messages."""

    def __init__(self, iterable: Any, kind: str, *, gives_batches: bool = False) -> None:
        self.iterable = iterable
        self.kind = kind
        self.gives_batches = gives_batches
        self.can_split = hasattr(iterable, "num_shards") and hasattr(iterable, "shard")
        held = _seeds.reachable(iterable)
        # The loop may draw from these too, so reading leaves them as they were.
        self.borrowed = _seeds.borrowed(iterable, held)
        self.generators = [*held, *self.borrowed]
        # What differs between two readings of a sample, such as an augmented image.
        self.varying: set[str] = set()
        self._start = _start.Start(None if self.can_split else iterable)
        self.changes = Changes(iterable, kind)
        self._first_state = None if self.can_split else _state_of(iterable)
        self._has_begun = False
        self.has_sound_state = True
        self.is_one_shot = not (self.can_split or self._first_state) and any(
            isinstance(each, Iterator)
            for each in (iterable, *getattr(iterable, "__dict__", {}).values())
        )

    def count_lanes(self) -> int:
        if not self.can_split:
            return 1
        parts = _script.reach({"": _script.Slot([self.iterable], 0)}, lambda _: True, depth=64)
        if step := next((type(v).__name__ for _, _, v in parts if _counts_by_part(v)), None):
            log.info("the stream's %s cannot be split, so each worker reads all samples", step)
            return 1
        return max(min(int(self.iterable.num_shards), _MAX_LANES), 1)

    def open(self, lane: int, lanes: int, epoch: int) -> Any:
        part = self.iterable.shard(lanes, lane) if self.can_split else self.iterable
        for each in (part, getattr(part, "sampler", None)):
            if each is not None and hasattr(each, "set_epoch"):
                each.set_epoch(epoch)
        self._has_begun = True
        return part

    def rewind(self) -> None:
        if self.can_split or not self._has_begun:
            return
        if self.is_one_shot:
            raise EbbtideError(
                f"the {self.kind} can be read only once, so the job must start again to go back. "
                "One whose `__iter__` begins anew would go back in the same processes"
            )
        self._start.restore()
        if self._first_state:
            self.iterable.load_state_dict(_plain.from_text(self._first_state))

    def probe(self, lanes: int) -> tuple[list[Any], Fingerprint]:
        """Its first samples. Refuses a source that gives others when it is read again."""
        if self.is_one_shot:
            return [], _fingerprint.of([], set())
        lane = Lane(self, 0, lanes, _PROBED, "probe")
        first = lane.read(0, 0, _PROBED, None)
        lane.read(0, _PROBED, 2 * _PROBED, None)
        self._start.note_reading()
        again = Lane(self, 0, lanes, _PROBED, "probe").read(0, 0, _PROBED, None)
        self.varying = _fingerprint.varying(first, again)
        fingerprint = _fingerprint.of(first, self.varying)
        if self.varying and not _fingerprint.tells_apart(fingerprint):
            raise ValueError(f"the {self.kind} gave other samples when read again. {SAME_ORDER}")
        mark = lane.bookmark(0, _PROBED)
        if mark and mark.state:
            if not _fingerprint.tells_apart(fingerprint):
                self._distrust_state("cannot be checked, since its first samples look alike")
            elif not Lane(self, 0, lanes, _PROBED, "probe").resume(mark):
                self._distrust_state("loses samples, as a shuffle buffer does (use shuffle=True)")
        return first, fingerprint

    def _distrust_state(self, fault: str) -> None:
        self.has_sound_state = False
        cost = "a new worker must read up to its place from the start"
        log.warning("the %s's state_dict %s, so %s", self.kind, fault, cost)


class Lane:
    def __init__(
        self,
        source: Source,
        number: int,
        lanes: int,
        chunk_size: int,
        entropy: object,
        *,
        shuffle: bool = False,
    ) -> None:
        self._source = source
        self._number = number
        self._lanes = lanes
        self._size = chunk_size
        self._entropy = entropy
        self._shuffle = shuffle
        self._chunks: dict[Place, tuple[list[Any], Bookmark | None]] = {}
        self._lengths: dict[int, int] = {}
        self._next: Place | None = None
        self._part: Any = None
        self._samples: Iterator[Any] | None = None
        self._bookmark: Bookmark | None = None
        self._wants_bookmark = False

    def read(self, epoch: int, start: int, stop: int, bookmark: Bookmark | None) -> list[Any]:
        """Fewer samples if the epoch ends. `bookmark` serves if the lane is not near `start`."""
        self._wants_bookmark = True
        samples = []
        for number in range(start // self._size, -(-stop // self._size)):
            if (first := number * self._size) < self.length(epoch):
                chunk = self._chunk((epoch, number), bookmark)
                samples += chunk[max(start - first, 0) : stop - first]
        return samples

    def length(self, epoch: int) -> int:
        """`ENDLESS` until the end has been read."""
        return self._lengths.get(epoch, ENDLESS)

    def bookmark(self, epoch: int, sample: int) -> Bookmark | None:
        """The last one before a sample that has been read."""
        return self._chunks.get((epoch, sample // self._size), (None, None))[1]

    def forget(self, epoch: int, sample: int) -> None:
        """What comes before will not be asked for again."""
        for place in [place for place in self._chunks if place < (epoch, sample // self._size)]:
            del self._chunks[place]

    def resume(self, mark: Bookmark) -> bool:
        """Goes to the bookmark by its state. False if other samples come there."""
        if mark.state is None:
            return False
        self._begin(mark.epoch)
        self._open()
        self._part.load_state_dict(_plain.from_text(mark.state))
        self._next = mark.place
        return self._read_up_to(mark)

    def _chunk(self, place: Place, mark: Bookmark | None) -> list[Any]:
        if place not in self._chunks:
            # Where reading must begin, unless a bookmark leads further.
            first = (place[0] if self._source.can_split else 0, 0)
            if mark and not first <= mark.place <= place:
                mark = None
            is_near = self._next is not None and first <= self._next <= place
            if mark and not (is_near and self._next and self._next >= mark.place):
                self._seek(mark)
            elif not is_near:
                self._begin(first[0])
            while self._next and self._next <= place:
                self._advance(keep=self._next == place)
        return self._chunks.get(place, ([], None))[0]

    def _seek(self, mark: Bookmark) -> None:
        """By the cheapest way that leads to the right samples."""
        if self.resume(mark):
            return
        # An epoch may depend on those before it, as when `__iter__` counts them.
        for epoch in dict.fromkeys([mark.epoch, mark.epoch if self._source.can_split else 0]):
            self._begin(epoch)
            if self._read_up_to(mark):
                return
        raise MismatchError(
            f"the {self._source.kind} has other samples than before at number "
            f"{mark.chunk * self._size} of epoch {mark.epoch}. {SAME_ORDER}"
        )

    def _read_up_to(self, mark: Bookmark) -> bool:
        while self._next and self._next < mark.place:
            self._advance(keep=False)
        wanted, self._wants_bookmark, self._bookmark = self._wants_bookmark, False, mark
        found = self._advance(keep=True) if self._next == mark.place else []
        self._wants_bookmark = wanted
        return _fingerprint.match(self._summary(found), mark.samples)

    def _begin(self, epoch: int) -> None:
        self._part = self._samples = self._bookmark = None
        self._source.rewind()
        self._next = epoch, 0
        self._chunks.clear()
        self._lengths.clear()

    def _open(self) -> None:
        assert self._next
        # A part may get copies of the generators, which no later seeding reaches.
        with _seeds.keeping(self._source.borrowed):
            _seeds.seed_each(self._source.generators, self._key(self._next), "open")
            self._part = self._source.open(self._number, self._lanes, self._next[0])

    def _advance(self, *, keep: bool) -> list[Any]:
        """Reads the next chunk, and returns it in the source's order."""
        assert self._next
        epoch, number = place = self._next
        if self._part is None:
            self._open()
        marks = keep and self._wants_bookmark and self._is_bookmark_due(place)
        state = _state_of(self._part) if marks and self._source.has_sound_state else None
        samples = self._draw(place)
        if not samples and number == 0 < epoch and not self._source.is_one_shot:
            # A stream that saves its position may stay at its end.
            self._source.rewind()
            self._open()
            state, self._samples = None, None
            samples = self._draw(place)
        if marks and samples:
            self._bookmark = Bookmark(epoch, number, state, self._summary(samples))
            self._wants_bookmark = False
        self._next = epoch, number + 1
        if len(samples) < self._size:
            self._lengths[epoch] = number * self._size + len(samples)
            self._next, self._part, self._samples = (epoch + 1, 0), None, None
        if keep:
            kept = list(samples)
            if self._shuffle:
                random.Random(self._key(place)).shuffle(kept)
            self._chunks[place] = kept, self._bookmark
        return samples

    def _draw(self, place: Place) -> list[Any]:
        source, threads = self._source, threading.active_count()
        with _seeds.keeping(source.borrowed):
            _seeds.seed_each([*_seeds.GLOBAL, *source.generators], self._key(place))
            if self._samples is None:
                self._samples = map(_keys, self._part) if source.gives_batches else iter(self._part)
            samples = list(islice(self._samples, self._size))
        # A thread of its own may change it at any time.
        source.changes.are_allowed |= threading.active_count() > threads
        return samples

    def _is_bookmark_due(self, place: Place) -> bool:
        last = self._bookmark
        gap = len(last.state or "") // _STATE_BYTES_PER_CHUNK if last else 0
        return not last or place > (last.epoch, last.chunk + gap)

    def _summary(self, samples: list[Any]) -> Fingerprint:
        # A wrong state may show only once the document under way has ended.
        checked = samples[: _CHECKED - 1] + samples[-1:]
        return _fingerprint.of(checked, self._source.varying)

    def _key(self, place: Place) -> str:
        return repr((self._entropy, self._number, place))


def _counts_by_part(step: Any) -> bool:
    """Whether a step of a Hugging Face stream would give other samples if it ran on each part."""
    kind = type(step)
    if not any(base.__name__ == "_BaseExamplesIterable" for base in kind.__mro__):
        return False
    options = vars(step)
    if options.get("with_indices") or options.get("drop_last_batch"):
        return True
    gives_all = options.get("stopping_strategy") == "all_exhausted_without_replacement"
    return not (kind.__name__ in _SPLITTABLE or gives_all or options.get("num_times"))


def _keys(batch: Any) -> list[Any]:
    """A copy, since a batch sampler may empty and fill the same list."""
    keys = batch.tolist() if hasattr(batch, "tolist") else batch
    if not isinstance(keys, Iterable):
        raise TypeError("the batch_sampler gives single samples; pass it as sampler")
    return list(keys)


def _state_of(stream: object) -> str | None:
    if isinstance(stream, Stateful):
        # The script never asked for this call. Without a state, the stream is read from its start.
        with suppress(Exception):
            return _plain.to_text(stream.state_dict())
    return None
