"""Gives another training's optimizers and schedulers this script's rate and schedule."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from inspect import signature
from itertools import repeat
from types import FunctionType
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from ebbtide._log import log
from ebbtide.torch import _plain, _settings
from ebbtide.torch._patches import Patches
from ebbtide.torch._settings import Settings, parts, with_inner
from ebbtide.torch._tracked import shown

# Beside the arguments that an optimizer or a scheduler keeps under their own names.
_STEADY = {"initial_lr", "base_lrs", "max_lr", "min_lr", "weight_decay", "_schedule_phases"}
_SCHEDULED = {"lr", "momentum", "betas"}


class Takeover:
    """Make it before the first step."""

    def __init__(self, things: Iterable[tuple[str, Any]]) -> None:
        self._things = {n: t for n, t in things if isinstance(t, Optimizer | LRScheduler)}
        self._new: Settings = _plain.revive(_settings.read(self._things.items()))
        self._schedulers = {n: t for n, t in self._things.items() if isinstance(t, LRScheduler)}
        self._beginnings = {n: deepcopy(t.state_dict()) for n, t in self._schedulers.items()}
        inner = {id(each) for one in self._schedulers.values() for each in with_inner(one)[1:]}
        self._outer = {n: t for n, t in self._schedulers.items() if id(t) not in inner}
        # The schedulers that have taken the other training's state, and the steps of those that
        # can be counted.
        self._loaded: set[str] = set()
        self._steps: dict[str, float] = {}

    def renamed(self, old: Settings) -> dict[str, str]:
        """The schedulers' old names and new ones, where the script has as many as before."""
        gone, come = self._gone(old), [name for name in self._schedulers if name not in old]
        return dict(zip(gone, come, strict=True)) if len(gone) == len(come) else {}

    @contextmanager
    def loading(self, old: Settings | None) -> Iterator[None]:
        """Within it, load the state of the training that had the settings `old`."""
        self._loaded, self._steps = set(), {}
        with Patches() as patches:
            for name, scheduler in self._schedulers.items():
                patches.wrap(scheduler, "load_state_dict", partial(self._load, name))
            yield
        old = self._guess() if old is None else _plain.revive(old)
        ruling = [t for n, t in self._outer.items() if n in self._loaded and _rules_by_function(t)]
        for name, thing in self._things.items():
            if name in self._loaded or name not in self._schedulers:
                pairs = zip(old.get(name, ()), deepcopy(self._new[name]), strict=False)
                for part, (before, after) in zip(parts(thing), pairs, strict=False):
                    _change(part, before, after)
        for scheduler in ruling:
            _apply_functions(scheduler)
        for name, thing in self._things.items():
            if isinstance(thing, Optimizer) and self._has_new_schedule(name, old):
                self._reschedule(name)

    def _gone(self, old: Settings) -> list[str]:
        """The other training's schedulers whose names this script lacks."""
        return [name for name, own in old.items() if name not in self._new and "lr" not in own[0]]

    def _load(self, name: str, load: Callable[[Any], None], saved: dict[str, Any]) -> None:
        # A plateau may have counted epochs where its successor counts steps.
        if not _is_plateau(saved):
            self._steps[name] = _steps_in(saved)
        if _is_of_its_kind(saved, self._beginnings[name]):
            load(saved)
            self._loaded.add(name)

    def _guess(self) -> Settings:
        """For a checkpoint that does not record them: those in its state that no step changes."""
        old = deepcopy(self._new)
        for name, thing in self._things.items():
            owners = repeat(thing) if isinstance(thing, Optimizer) else with_inner(thing)
            for owner, part, guess in zip(owners, parts(thing), old[name], strict=False):
                steady = {*signature(type(owner)).parameters, *_STEADY} - _SCHEDULED
                known = steady & {*guess, "initial_lr"} & part.keys()
                guess |= {key: deepcopy(part[key]) for key in known}
                if "lr" in guess and "initial_lr" not in guess and part["lr"] != guess["lr"]:
                    log.warning(
                        "keeping the checkpoint's learning rate of %s and not %s, since it does "
                        "not say which it began with",
                        part["lr"],
                        guess["lr"],
                    )
        return old

    def _schedulers_of(self, optimizer: str) -> dict[str, LRScheduler]:
        # By its groups, since a framework may wrap the optimizer.
        groups = parts(self._things[optimizer])
        return {n: t for n, t in self._outer.items() if t.optimizer.param_groups is groups}

    def _has_new_schedule(self, optimizer: str, old: Settings) -> bool:
        before, after = old.get(optimizer, self._new[optimizer])[0], self._new[optimizer][0]
        is_only = len(self._things) == len(self._schedulers) + 1
        has_lost_one = ("initial_lr" in before and "initial_lr" not in after) or (
            is_only and bool(self._gone(old))
        )
        shape = partial(_shape, is_exact=self._can_replay(optimizer))
        return has_lost_one or any(
            name not in self._loaded
            or (
                not isinstance(scheduler, ReduceLROnPlateau)
                and shape(old.get(name, self._new[name])) != shape(self._new[name])
            )
            for name, scheduler in self._schedulers_of(optimizer).items()
        )

    def _can_replay(self, optimizer: str) -> bool:
        return len(parts(self._things[optimizer])) == len(self._new[optimizer]) and all(
            name not in self._loaded
            if isinstance(scheduler, ReduceLROnPlateau)
            else isinstance(self._steps.get(name, 0), int)
            for name, scheduler in self._schedulers_of(optimizer).items()
        )

    def _reschedule(self, optimizer: str) -> None:
        groups, at_first = parts(self._things[optimizer]), deepcopy(self._new[optimizer])
        own = self._schedulers_of(optimizer)
        plateaus = {name for name, each in own.items() if isinstance(each, ReduceLROnPlateau)}
        counted = {name: self._steps[name] for name in own.keys() - plateaus if name in self._steps}
        if not self._can_replay(optimizer):
            raise ValueError(
                "its learning rate cannot be put on a new schedule, since a plateau, an added "
                "group or a fraction of an epoch has a part in it; keep the scheduler's settings"
            )
        for group, first in zip(groups, at_first, strict=True):
            group.pop("initial_lr", None)
            group |= {key: v for key, v in first.items() if key in _SCHEDULED or key not in group}
        for name, scheduler in own.items():
            scheduler.load_state_dict(deepcopy(self._beginnings[name]))
            if name not in counted and name not in plateaus:
                log.warning(
                    "the checkpoint has no count for %s, so its schedule begins now", shown(name)
                )
        left = {n: int(steps - _steps_in(self._beginnings[n])) for n, steps in counted.items()}
        _replay([(scheduler, left.get(name, 0)) for name, scheduler in own.items()])


def _replay(schedulers: list[tuple[LRScheduler, int]]) -> None:
    """Most compute a rate from the last, so after a cosine's end any schedule would stay at 0."""
    # They warn that the optimizer has not stepped.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for step in range(max((count for _, count in schedulers), default=0)):
            for scheduler, count in schedulers:
                if step < count:
                    scheduler.step()


def _change(part: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> None:
    """A learning rate keeps its place in its schedule."""
    rate = "initial_lr" if "initial_lr" in before and "initial_lr" in after else "lr"
    for key, value in after.items():
        if key == "lr" and before.get(rate):
            part[key] = part[key] * (after[rate] / before[rate])
        elif str(before.get(key)) != str(value):
            part[key] = value


def _rules_by_function(scheduler: LRScheduler) -> bool:
    """Whether the present rates are those of its functions. An object could count its calls."""
    return (
        type(scheduler) is LambdaLR
        and all(isinstance(each, FunctionType | partial) for each in scheduler.lr_lambdas)
        and scheduler.get_last_lr() == [group["lr"] for group in scheduler.optimizer.param_groups]
    )


def _apply_functions(scheduler: Any) -> None:
    """No checkpoint holds a function, so it may be another."""
    pairs = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
    scheduler._last_lr = [rate * function(scheduler.last_epoch) for rate, function in pairs]
    for group, rate in zip(scheduler.optimizer.param_groups, scheduler._last_lr, strict=True):
        group["lr"] = rate


def _shape(settings: list[dict[str, Any]], *, is_exact: bool) -> list[dict[str, str]]:
    """Without the first rate, unless it `is_exact` and a floor keeps the others from scaling."""
    return [
        {
            key: str(value)
            for key, value in part.items()
            if key != "base_lrs" or (is_exact and (part.get("eta_min") or "max_lrs" in part))
        }
        for part in settings
    ]


def _is_of_its_kind(saved: dict[str, Any], own: dict[str, Any]) -> bool:
    theirs, ours = (state.get("_schedulers", ()) for state in (saved, own))
    return (
        all(key in saved for key in own if not key.startswith("_"))
        and _is_plateau(saved) == _is_plateau(own)
        and len(theirs) == len(ours)
        and all(map(_is_of_its_kind, theirs, ours))
    )


def _is_plateau(state: dict[str, Any]) -> bool:
    return "num_bad_epochs" in state


def _steps_in(state: dict[str, Any]) -> float:
    inner = state.get("_schedulers")
    steps: float = state.get("last_epoch", _steps_in(inner[0]) if inner else 0)
    return steps
