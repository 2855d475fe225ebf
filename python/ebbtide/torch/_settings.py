"""The settings of optimizers and schedulers, and how new ones are applied to a run under way."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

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


def change(tracked: Tracked, old: Settings, new: Settings) -> None:
    """Applies what differs between the two. A learning rate keeps its place in its schedule."""
    for name, parts in _parts(tracked).items():
        for part, before, after in zip(parts, old.get(name, ()), new[name], strict=False):
            rate = "initial_lr" if "initial_lr" in before and "initial_lr" in after else "lr"
            for key, value in after.items():
                if key == "lr" and before.get(rate):
                    part[key] = part[key] * (after[rate] / before[rate])
                elif str(before.get(key)) != str(value):
                    part[key] = value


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
