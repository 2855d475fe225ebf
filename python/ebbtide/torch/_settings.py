"""The settings of optimizers and schedulers, and how new ones are applied to a run under way."""

from __future__ import annotations

import warnings
from copy import deepcopy
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ebbtide.torch import _plain
from ebbtide.torch._tracked import Tracked, to_host

Settings = dict[str, list[dict[str, Any]]]

_PROGRESS = {"last_epoch", "params", "param_names"}


def read(tracked: Tracked) -> Settings:
    """Those that are set before the first step. Later they mix with progress."""
    return {
        name: [_plain.simplify(_chosen(part), to_host) for part in parts]
        for name, parts in _parts(tracked).items()
    }


def describe(settings: Settings) -> dict[str, str]:
    return {
        f"the {name}'s {key}": ", ".join(str(part.get(key)) for part in parts)
        for name, parts in settings.items()
        for key in parts[0]
    }


def schedules(tracked: Tracked) -> dict[str, Any]:
    """The schedulers' states, for `change` to begin from."""
    return {n: deepcopy(t.state_dict()) for n, t in tracked.items() if isinstance(t, LRScheduler)}


def change(tracked: Tracked, old: Settings, new: Settings, beginnings: dict[str, Any]) -> None:
    """Applies what differs between the two. A learning rate keeps its place in its schedule."""
    for name, parts in _parts(tracked).items():
        for part, before, after in zip(parts, old.get(name, ()), new[name], strict=False):
            rate = "initial_lr" if "initial_lr" in before and "initial_lr" in after else "lr"
            for key, value in after.items():
                if key == "lr" and before.get(rate):
                    part[key] = part[key] * (after[rate] / before[rate])
                elif str(before.get(key)) != str(value):
                    part[key] = value
    for name, optimizer in tracked.items():
        own = {n: t for n, t in tracked.items() if n in beginnings and t.optimizer is optimizer}
        inner = {id(each) for scheduler in own.values() for each in _with_inner(scheduler)[1:]}
        own = {n: t for n, t in own.items() if id(t) not in inner}
        timed = {n: t for n, t in own.items() if not isinstance(t, ReduceLROnPlateau)}
        if all(_shape(old.get(n, new[n])) == _shape(new[n]) for n in timed):
            continue
        if timed != own or len(optimizer.param_groups) != len(new[name]):
            raise ValueError(
                "its learning rate cannot be put on a new schedule, since a plateau or an added "
                "group has a part in it; keep the scheduler's settings"
            )
        for group, first in zip(optimizer.param_groups, new[name], strict=True):
            group["lr"] = deepcopy(first["lr"])
        _replay([(scheduler, deepcopy(beginnings[n])) for n, scheduler in timed.items()])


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


def _parts(tracked: Tracked) -> Settings:
    found: Settings = {}
    for name, thing in tracked.items():
        if isinstance(thing, Optimizer):
            found[name] = thing.param_groups
        elif isinstance(thing, LRScheduler):
            found[name] = [vars(scheduler) for scheduler in _with_inner(thing)]
    return found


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
