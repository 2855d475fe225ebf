"""Which samples each step trains on. The number of workers only decides who loads which."""

from __future__ import annotations

import operator
from bisect import bisect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import torch

ENDLESS = 2**62


@dataclass(frozen=True)
class Position:
    """How far training has come, in steps consumed and never in steps fetched."""

    step: int = 0
    epoch: int = 0
    # Samples done in this epoch.
    offset: int = 0
    # A batch set on demand. It holds until the schedule's next entry.
    chosen_batch: int | None = None
    # Of a stream's or a sampler's lanes in this epoch, once one of them is known.
    lengths: tuple[int, ...] = ()


@dataclass(frozen=True)
class Shard:
    """One rank's part of one step's batch."""

    start: int
    stop: int
    epoch: int
    # Its share of the batch's samples.
    weight: float
    # The samples in the whole step, and the most that one rank has.
    total: int = 1
    largest: int = 1


@dataclass(frozen=True)
class Order:
    # In an epoch. With lanes it is only an estimate, or `ENDLESS`.
    samples: int
    # The global batch from each of these epochs on.
    schedule: Mapping[int, int]
    # Training ends with whichever of `epochs` and `steps` comes first.
    epochs: int
    shuffle: bool = True
    seed: int = 0
    drop_last: bool = False
    steps: int = ENDLESS
    # What the seeds of the training's random draws follow from.
    entropy: int = 0
    # Of a stream or a sampler, whose epoch ends when it is found to.
    lanes: int = 0
    # A batch sampler: each step takes one of its batches, and counts it as one sample.
    whole_batches: bool = False

    def __post_init__(self) -> None:
        if self.samples == 0:
            raise ValueError("the dataset is empty")
        for name in ("epochs", "steps"):
            if getattr(self, name) < 0:
                raise ValueError(f"{name}={getattr(self, name)} is negative")
        if min(self.schedule, default=None) != 0:
            raise ValueError("a global_batch schedule must begin at epoch 0, as in {0: 64, 5: 128}")
        for batch in self.schedule.values():
            self.check_batch(batch)

    def check_batch(self, batch: int) -> None:
        if operator.index(batch) < 1:
            raise ValueError(f"a global batch must hold at least one sample, not {batch}")
        if self.drop_last and batch > self.samples:
            raise ValueError(
                f"drop_last would drop all {self.samples} samples from batches of {batch}; "
                "choose a smaller batch"
            )

    def describe(self) -> dict[str, str]:
        """What the script chose, in words fit for an error message."""
        length = {"epochs": self.epochs, "steps": self.steps}
        return {
            "global_batch": str(dict(sorted(self.schedule.items()))),
            **{name: "none" if value == ENDLESS else str(value) for name, value in length.items()},
            **{name: str(getattr(self, name)) for name in ("shuffle", "seed", "drop_last")},
        }

    def is_done(self, at: Position) -> bool:
        return at.epoch >= self.epochs or at.step >= self.steps

    def batch(self, at: Position) -> int:
        changes = self._changes
        return at.chosen_batch or self.schedule[changes[bisect(changes, at.epoch) - 1]]

    def max_ranks(self, at: Position) -> int:
        """0 for no limit."""
        return 0 if self.whole_batches else min(self.batch(at), self.samples)

    def lengths(self, at: Position) -> tuple[int, ...]:
        return at.lengths or ((ENDLESS,) * self.lanes if self.lanes else (self.samples,))

    def horizon(self, at: Position) -> int:
        """The samples that an epoch must have for the step at `at` not to be its last."""
        return at.offset + self.batch(at) + (self.batch(at) if self.drop_last else 1)

    def steps_left_in_epoch(self, at: Position) -> int:
        whole, rest = divmod(max(sum(self.lengths(at)) - at.offset, 0), self.batch(at))
        return whole + (rest > 0 and not self.drop_last)

    def after(self, at: Position, chosen_batch: int | None = None) -> Position:
        """The position after the step at `at`, during which `chosen_batch` may have been set."""
        offset = at.offset + self.batch(at)
        batch = chosen_batch or at.chosen_batch
        following = Position(at.step + 1, at.epoch, offset, batch, at.lengths)
        if self.steps_left_in_epoch(following) > 0:
            return following
        following = self.next_epoch(following)
        return replace(following, chosen_batch=chosen_batch) if chosen_batch else following

    def outlook(self, at: Position) -> tuple[int, dict[int, int]]:
        """The total number of steps, and the steps at which the batch will change to what.

        The total is 0 where it is not known.
        """
        if self.lanes:
            found = sum(self.lengths(at))
            samples = found if found < ENDLESS else max(self.samples, self.horizon(at))
            if samples == ENDLESS == self.steps:
                return 0, {}
            return replace(self, lanes=0, samples=samples).outlook(replace(at, lengths=()))
        changes, taken = {}, at.step
        while not self.is_done(at):
            batch = self.batch(at)
            # Epochs are alike until the schedule's next entry, and a resize waits for this.
            until = next((epoch for epoch in self._changes if epoch > at.epoch), self.epochs)
            whole_epochs = (until - at.epoch - 1) * self.steps_left_in_epoch(replace(at, offset=0))
            step = at.step + self.steps_left_in_epoch(at) + whole_epochs
            at = self.next_epoch(replace(at, step=step, epoch=until - 1))
            if not self.is_done(at) and self.batch(at) != batch:
                changes[at.step] = self.batch(at)
        return max(min(at.step, self.steps), taken), changes

    def shard(self, at: Position, rank: int, size: int) -> Shard:
        return cut(at.offset, min(self.batch(at), self.samples - at.offset), at.epoch, rank, size)

    def indices(self, shard: Shard) -> list[int]:
        if not self.shuffle:
            return list(range(shard.start, shard.stop))
        return _permutation(self.samples, self.seed, shard.epoch)[shard.start : shard.stop].tolist()

    @cached_property
    def _changes(self) -> list[int]:
        """The epochs of the schedule that training reaches."""
        return sorted(epoch for epoch in self.schedule if epoch < self.epochs or epoch == 0)

    def next_epoch(self, at: Position) -> Position:
        epoch = at.epoch + 1
        scheduled = epoch in self.schedule and epoch < self.epochs
        return Position(at.step, epoch, 0, None if scheduled else at.chosen_batch)


def cut(offset: int, count: int, epoch: int, rank: int, size: int) -> Shard:
    start, stop = offset + count * rank // size, offset + count * (rank + 1) // size
    weight, largest = (stop - start) / count, -(-count // size)
    if start == stop:
        # An epoch's last batch can be smaller than the group, yet every rank must take a step.
        start, stop = offset, offset + 1
    return Shard(start, stop, epoch, weight, count, largest)


# Two, because a prefetching loader runs an epoch ahead and may be called back by a resize.
@lru_cache(maxsize=2)
def _permutation(samples: int, seed: int, epoch: int) -> torch.Tensor:
    # As DistributedSampler seeds it, so that a script sees the order that it saw under plain DDP.
    generator = torch.Generator().manual_seed(seed + epoch)
    return torch.randperm(samples, generator=generator, device="cpu")
