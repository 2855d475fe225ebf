"""The settings of optimizers and schedulers, and how new ones are applied to a run under way."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from copy import deepcopy
from functools import partial
from inspect import signature
from itertools import repeat
from types import FunctionType
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from ebbtide._log import log
from ebbtide.torch import _plain
from ebbtide.torch._tracked import to_host

Settings = dict[str, list[dict[str, Any]]]

_PROGRESS = {"last_epoch", "params", "param_names"}
# Beside the arguments that an optimizer or a scheduler keeps under their own names.
_STEADY = {"initial_lr", "base_lrs", "max_lr", "min_lr", "weight_decay", "_schedule_phases"}
_SCHEDULED = {"lr", "momentum", "betas"}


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

    def take_over(self, old: Settings | None) -> None:
        """Applies what differs from `old`, to the state of the training that had those settings."""
        new = _plain.revive(deepcopy(self.settings))
        old = self._guess(new) if old is None else _plain.revive(old)
        functions = [each for each in self._schedulers.values() if _rules_by_function(each)]
        for name, thing in self._things.items():
            for part, before, after in zip(
                _parts(thing), old.get(name, ()), new[name], strict=False
            ):
                _change(part, before, after)
        # No checkpoint holds a function, so it may be another.
        for scheduler in functions:
            pairs = zip(scheduler.base_lrs, vars(scheduler)["lr_lambdas"], strict=True)
            rates = vars(scheduler)["_last_lr"] = [a * f(scheduler.last_epoch) for a, f in pairs]
            for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=True):
                group["lr"] = rate
        changed = {n for n in self._schedulers if _shape(old.get(n, new[n])) != _shape(new[n])}
        for name, thing in self._things.items():
            if isinstance(thing, Optimizer):
                self._reschedule(thing.param_groups, new[name], changed)

    def _guess(self, new: Settings) -> Settings:
        """For a checkpoint that does not record them: those in its state that no step changes."""
        old = deepcopy(new)
        for name, thing in self._things.items():
            owners = repeat(thing) if isinstance(thing, Optimizer) else _with_inner(thing)
            for owner, part, guess in zip(owners, _parts(thing), old[name], strict=False):
                steady = {*signature(type(owner)).parameters, *_STEADY} - _SCHEDULED
                guess |= {key: deepcopy(part[key]) for key in steady & guess.keys() & part.keys()}
                if "lr" in guess and "initial_lr" not in guess and part["lr"] != guess["lr"]:
                    log.warning(
                        "keeping the checkpoint's learning rate of %s and not %s, since it does "
                        "not say which it began with",
                        part["lr"],
                        guess["lr"],
                    )
        return old

    def _reschedule(
        self, groups: list[dict[str, Any]], at_first: list[dict[str, Any]], changed: set[str]
    ) -> None:
        # By its groups, since a framework may wrap the optimizer.
        own = {n: t for n, t in self._schedulers.items() if t.optimizer.param_groups is groups}
        timed = {n: t for n, t in own.items() if not isinstance(t, ReduceLROnPlateau)}
        if changed.isdisjoint(timed):
            return
        counts_whole = all(isinstance(_steps_taken(each), int) for each in timed.values())
        if timed != own or len(groups) != len(at_first) or not counts_whole:
            raise ValueError(
                "its learning rate cannot be put on a new schedule, since a plateau, an added "
                "group or a fraction of an epoch has a part in it; keep the scheduler's settings"
            )
        for group, first in zip(groups, at_first, strict=True):
            group["lr"] = deepcopy(first["lr"])
        _replay([(each, deepcopy(self._beginnings[name])) for name, each in timed.items()])


def _rules_by_function(scheduler: LRScheduler) -> bool:
    """Whether the present rates are those of its functions. An object could count its calls."""
    return (
        type(scheduler) is LambdaLR
        and all(isinstance(each, FunctionType | partial) for each in scheduler.lr_lambdas)
        and scheduler.get_last_lr() == [group["lr"] for group in scheduler.optimizer.param_groups]
    )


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
