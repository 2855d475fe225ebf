"""How the workers agree on the step at which to switch or stop."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ebbtide.errors import MismatchError
from ebbtide.torch import _versions
from ebbtide.torch._group import Group

# A vote costs a round trip, so short steps share one. Training goes on while a switch waits for it.
_SECONDS_BETWEEN_VOTES = 0.5
_MAX_STEPS_BETWEEN_VOTES = 64
_DRIFT_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Verdict:
    # Any worker was told to stop.
    stop: bool
    # All workers know of a later generation.
    switch: bool
    # Rank 0 finds that a checkpoint is due.
    save: bool
    steps_to_next_vote: int
    drifted: bool
    # Some have changed tracked objects that others have not.
    changes_differ: bool


def vote(
    group: Group,
    *,
    stop: bool,
    switch: bool,
    save: bool,
    step_time: float,
    batch: int,
    checksum: float,
    changes: int,
) -> Verdict:
    mine = [stop, switch, save, step_time, batch, checksum, changes]
    ballots = own = torch.tensor(mine, dtype=torch.float64, device="cpu")
    if group.size > 1:
        # gloo gathers in half the rounds that it takes to reduce.
        ballots = own.new_empty(group.size * len(mine))
        with group.communicating():
            _versions.all_gather(ballots, own)
    minima, maxima = ballots.view(-1, len(mine)).aminmax(dim=0)
    any_stop, _, any_save, slowest, largest_batch, highest, some_changes = maxima.tolist()
    _, all_switch, _, _, smallest_batch, lowest, other_changes = minima.tolist()
    if smallest_batch != largest_batch:
        raise MismatchError(
            f"the workers disagree on the global batch: {smallest_batch:.0f} and "
            f"{largest_batch:.0f}. Call job.set_batch on all of them, in the same step and with "
            "the same size; job.mean gives all the same number to decide by"
        )
    steps = int(_SECONDS_BETWEEN_VOTES / slowest) if slowest else 1
    return Verdict(
        stop=bool(any_stop),
        switch=bool(all_switch),
        save=bool(any_save),
        steps_to_next_vote=min(max(steps, 1), _MAX_STEPS_BETWEEN_VOTES),
        drifted=highest - lowest > _DRIFT_TOLERANCE * highest,
        changes_differ=some_changes != other_changes,
    )
