"""The settings of optimizers and schedulers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ebbtide.torch import _plain
from ebbtide.torch._tracked import to_host

Settings = dict[str, list[dict[str, Any]]]

_PROGRESS = {"last_epoch", "params", "param_names"}


def read(things: Iterable[tuple[str, Any]]) -> Settings:
    """Those that are set before the first step. Later they mix with progress."""
    return {
        name: [_plain.simplify(_chosen(part), to_host) for part in parts(thing)]
        for name, thing in things
        if isinstance(thing, Optimizer | LRScheduler)
    }


def describe(settings: Settings) -> dict[str, str]:
    return {
        f"the {name}'s {key}": ", ".join(str(part.get(key)) for part in own)
        for name, own in settings.items()
        for key in own[0]
    }


def parts(thing: Optimizer | LRScheduler) -> list[dict[str, Any]]:
    """Where it keeps them."""
    if isinstance(thing, Optimizer):
        return thing.param_groups
    return [vars(scheduler) for scheduler in with_inner(thing)]


def with_inner(scheduler: LRScheduler) -> list[LRScheduler]:
    inner = getattr(scheduler, "_schedulers", ())
    return [scheduler, *(each for one in inner for each in with_inner(one))]


def _chosen(part: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in part.items()
        if key not in _PROGRESS
        and (not key.startswith("_") or key in ("_milestones", "_schedule_phases"))
        and _plain.is_plain(value)
    }
