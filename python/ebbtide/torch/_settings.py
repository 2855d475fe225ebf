"""The settings of optimizers and schedulers, and how new ones are applied to a run under way."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from copy import deepcopy
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from ebbtide.torch import _plain
from ebbtide.torch._tracked import to_host

Settings = dict[str, list[dict[str, Any]]]

_PROGRESS = {"last_epoch", "params", "param_names"}


class Tuning:
    """What a script has chosen. Make it before the first step: later that mixes with progress."""

    def __init__(self, things: Iterable[tuple[str, Any]], *, takes_over: bool) -> None:
        self._things = {n: t for n, t in things if isinstance(t, Optimizer | LRScheduler)}
        self.settings: Settings = {
            name: [_plain.simplify(_chosen(part), to_host) for part in _parts(thing)]
            for name, thing in self._things.items()
        }
        schedulers = {n: t for n, t in self._things.items() if isinstance(t, LRScheduler)}
        inner = {id(each) for outer in schedulers.values() for each in _with_inner(outer)[1:]}
        self._schedulers = {n: t for n, t in schedulers.items() if id(t) not in inner}
        self._beginnings = {
            name: deepcopy(each.state_dict()) for name, each in schedulers.items() if takes_over
        }

    def describe(self) -> dict[str, str]:
        return {
            f"the {name}'s {key}": ", ".join(str(part.get(key)) for part in parts)
            for name, parts in self.settings.items()
            for key in parts[0]
        }

    def take_over(self, old: Settings) -> None:
        """Applies what differs from `old`, to the state of the training that had those settings."""
        old, new = _plain.revive(old), _plain.revive(deepcopy(self.settings))
        for name, thing in self._things.items():
            for part, before, after in zip(
                _parts(thing), old.get(name, ()), new[name], strict=False
            ):
                _change(part, before, after)
        changed = {n for n in self._schedulers if _shape(old.get(n, new[n])) != _shape(new[n])}
        for name, thing in self._things.items():
            if isinstance(thing, Optimizer):
                self._reschedule(thing.param_groups, new[name], changed)

    def _reschedule(
        self, groups: list[dict[str, Any]], at_first: list[dict[str, Any]], changed: set[str]
    ) -> None:
        # By its groups, since a framework may wrap the optimizer.
        own = {n: t for n, t in self._schedulers.items() if t.optimizer.param_groups is groups}
        timed = {n: t for n, t in own.items() if not isinstance(t, ReduceLROnPlateau)}
        can_replay = timed == own and len(groups) == len(at_first)
        # No checkpoint holds a function, so it may be another.
        has_function = any(isinstance(s, LambdaLR) for t in own.values() for s in _with_inner(t))
        if changed.isdisjoint(timed) and not (has_function and can_replay):
            return
        if not can_replay:
            raise ValueError(
                "its learning rate cannot be put on a new schedule, since a plateau or an added "
                "group has a part in it; keep the scheduler's settings"
            )
        for group, first in zip(groups, at_first, strict=True):
            group["lr"] = deepcopy(first["lr"])
        _replay([(each, deepcopy(self._beginnings[name])) for name, each in timed.items()])


def _change(part: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> None:
    """A learning rate keeps its place in its schedule."""
    rate = "initial_lr" if "initial_lr" in before and "initial_lr" in after else "lr"
    for key, value in after.items():
        if key == "lr" and before.get(rate):
            part[key] = part[key] * (after[rate] / before[rate])
        elif str(before.get(key)) != str(value):
            part[key] = value


def _shape(parts: list[dict[str, Any]]) -> list[dict[str, str]]:
    return [{key: str(v) for key, v in part.items() if key != "base_lrs"} for part in parts]


def _replay(schedulers: list[tuple[LRScheduler, Any]]) -> None:
    """Most compute a rate from the last, so after a cosine's end any schedule would stay at 0."""
    ends = [_steps_taken(scheduler) for scheduler, _ in schedulers]
    for scheduler, beginning in schedulers:
        scheduler.load_state_dict(beginning)
    steps = [
        (each, end - _steps_taken(each)) for (each, _), end in zip(schedulers, ends, strict=True)
    ]
    # They warn that the optimizer has not stepped.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for step in range(max(count for _, count in steps)):
            for scheduler, count in steps:
                if step < count:
                    scheduler.step()


def _steps_taken(scheduler: LRScheduler) -> int:
    return next(each.last_epoch for each in _with_inner(scheduler) if hasattr(each, "last_epoch"))


def _parts(thing: Optimizer | LRScheduler) -> list[dict[str, Any]]:
    if isinstance(thing, Optimizer):
        return thing.param_groups
    return [vars(scheduler) for scheduler in _with_inner(thing)]


def _with_inner(scheduler: LRScheduler) -> list[LRScheduler]:
    inner = getattr(scheduler, "_schedulers", ())
    return [scheduler, *(each for one in inner for each in _with_inner(one))]


def _chosen(part: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in part.items()
        if key not in _PROGRESS
        and (not key.startswith("_") or key in ("_milestones", "_schedule_phases"))
        and _plain.is_plain(value)
    }
