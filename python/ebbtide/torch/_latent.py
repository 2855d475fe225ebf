"""Variables that hold no state of their own before the loop, and may come to."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import nn

from ebbtide.torch import _plain
from ebbtide.torch._restore import Replacement, Restorer, is_changeable
from ebbtide.torch._script import Slot
from ebbtide.torch._values import Value, address, items_of

# The one key of a state that names the variable whose object this one has, or else holds None.
_SAME = "the same object as"


class SecondName(Value):
    """It began with another variable's object. While it has one, it only says whose."""

    def __init__(
        self, slot: Slot, models: Sequence[nn.Module], others: dict[str, Value], *, is_sure: bool
    ) -> None:
        """Unless it `is_sure` to be state, it may be used for what cannot be carried."""
        super().__init__(slot, models)
        self._others = others
        self._is_sure = is_sure
        self._last_owner: str | None = None

    def state_dict(self) -> Any:
        if owner := self._owner():
            return {_SAME: owner}
        is_carried = self._is_sure or _plain.is_plain(self.slot.get())
        return super().state_dict() if is_carried else {_SAME: None}

    def restore(self, state: Any, restorer: Restorer, replaced: Mapping[str, Replacement]) -> None:
        if not _is_reference(state):
            self._fill(state, restorer, replaced, spare=self._owner() is not None)
        elif state[_SAME] in self._others:
            self.slot.set(self._others[state[_SAME]].slot.get())

    def _owner(self) -> str | None:
        # This runs at every step, and the owner seldom changes.
        held, last = self.slot.get(), [self._last_owner] if self._last_owner else []
        names = chain(last, self._others) if is_changeable(held) else ()
        self._last_owner = next((n for n in names if self._others[n].slot.get() is held), None)
        return self._last_owner


class Latent(Value):
    """It began with None or with a model's own weights, and is carried once it has others."""

    def __init__(
        self,
        slot: Slot,
        models: Sequence[nn.Module],
        is_borrowed: Callable[[Any], bool],
        is_state: Callable[[Any], bool],
    ) -> None:
        """A copy of one of `models` is state too."""
        super().__init__(slot, models)
        self._is_borrowed = is_borrowed
        self._is_state = is_state
        self._began_sharded = any(map(_plain.is_sharded, items_of(slot.get())))

    def state_dict(self) -> Any:
        if (value := self.slot.get()) is None:
            return None
        if self._is_borrowed(value):
            return {_SAME: None}
        if isinstance(value, nn.Module):
            return self._as_copy(value) or {_SAME: None}
        if not self._is_state(value):
            return {_SAME: None}
        if self._began_sharded and any(map(_plain.is_sharded, items_of(value))):
            raise shared_shards(self.slot)
        return value

    def restore(self, state: Any, restorer: Restorer, replaced: Mapping[str, Replacement]) -> None:
        if not _is_reference(state):
            # What it holds now may be another's.
            began_empty = self._first_kind is type(None)
            spare = began_empty or (not replaced and self._is_borrowed(self.slot.get()))
            self._fill(state, restorer, replaced, spare=spare)


class WeightPattern:
    """Tells weights from other tensors: a dict by its names, and a list by its shapes."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        named = [each for m in models for each in chain(m.named_parameters(), m.named_buffers())]
        self._names = {_unwrapped(name) for name, _ in named}
        self._shapes = {tensor.shape for _, tensor in named if tensor.ndim}

    def fits(self, value: Any) -> bool:
        if type(value) not in (dict, OrderedDict, list):
            return False
        if not all(map(torch.is_tensor, items := items_of(value))):
            return False
        if isinstance(value, dict):
            return any(_unwrapped(str(name)) in self._names for name in value)
        shapes = {item.shape for item in items if item.ndim}
        return bool(shapes) and shapes <= self._shapes


class Views:
    """Tells whether a list or dict only shares the memory of `tensors`, as a `state_dict` does."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._tensors = tensors
        self._last: list[Any] = []

    def __call__(self, value: Any) -> bool:
        items = items_of(value)
        # This runs at every step. It also holds for views that a resize has since left behind.
        if len(items) == len(self._last) and all(map(operator.is_, items, self._last)):
            return True
        memory = set(map(address, self._tensors))
        judged = list(filter(_plain.is_sharded, items)) or items
        if is_shared := all(torch.is_tensor(item) and address(item) in memory for item in judged):
            self._last = items
        return is_shared


def shared_shards(slot: Slot) -> TypeError:
    return TypeError(
        f"{slot.key} began with the sharded model's own weights, so it cannot keep others through "
        "a resize; begin it with {name: t.clone() for name, t in model.state_dict().items()}"
    )


def _unwrapped(name: str) -> str:
    return name.removeprefix("module.").replace("_orig_mod.", "")


def _is_reference(state: Any) -> bool:
    return isinstance(state, dict) and _SAME in state
