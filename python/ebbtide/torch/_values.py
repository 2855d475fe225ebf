"""Gives `state_dict` and `load_state_dict` to what lacks them, and tells what has changed."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from ebbtide.torch import _plain
from ebbtide.torch._restore import (
    First,
    Replacement,
    Restorer,
    attributes,
    is_record,
    parts,
)
from ebbtide.torch._script import Slot

_SCALARS = (int, float, str, bytes, np.generic, Path)
_COPY = "a copy of model"
MAX_TENSORS = 4096
_MAX_LEAVES = 8192
_LIST_TAIL = 256
_VALUES_SAMPLED = 128


class Value:
    """A number, tensor or container, wherever the script's variable has come to point."""

    def __init__(self, slot: Slot, models: Sequence[nn.Module] = ()) -> None:
        """It may also come to hold a copy of one of `models`, such as the best so far."""
        self.slot = slot
        self._models = models
        self._first_kind = type(slot.get())
        self._firsts: dict[str, First] = {}

    def note_firsts(self, models_memory: Container[int]) -> set[int]:
        """Call it before the first step. Returns the ids of its objects."""
        self._firsts = {
            path: First(part, is_models=torch.is_tensor(part) and address(part) in models_memory)
            for path, part in parts(self.slot.get()).items()
        }
        return {first.id for first in self._firsts.values()}

    def pairs(self) -> list[tuple[str, First, Any]]:
        """Each path with what it began with, and what it has now."""
        now = parts(self.slot.get(), self._firsts)
        return [(path, self._firsts[path], part) for path, part in now.items()]

    def state_dict(self) -> Any:
        value = self.slot.get()
        if isinstance(value, nn.Module) and (state := self._as_copy(value)):
            return state
        has_class = is_record(value) or _plain.is_named_tuple(value) or isinstance(value, deque)
        if has_class and (kind := type(value)) is not self._first_kind:
            raise TypeError(
                f"{self.slot.key} has come to hold a {kind.__name__}, which a new worker could not "
                f"rebuild; keep a dict there, or give it a {kind.__name__} before the loop"
            )
        if is_record(value):
            return attributes(value)
        return list(value) if isinstance(value, deque) else value

    def load_state_dict(self, state: Any) -> None:
        self.restore(state, Restorer(), {})

    def restore(self, state: Any, restorer: Restorer, replaced: Mapping[str, Replacement]) -> None:
        self._fill(state, restorer, replaced, spare=False)

    def _as_copy(self, module: nn.Module) -> dict[str, Any] | None:
        weights = module.state_dict()
        for number, model in enumerate(self._models):
            if type(module) is not type(model) or any(map(_plain.is_sharded, model.parameters())):
                continue
            if _shapes(weights) == _shapes(model.state_dict()):
                return {_COPY: number, "weights": weights, "training": module.training}
        return None

    def _fill(
        self, state: Any, restorer: Restorer, replaced: Mapping[str, Replacement], *, spare: bool
    ) -> None:
        if isinstance(state, dict) and _COPY in state:
            model = copy.deepcopy(self._models[state[_COPY]])
            model.load_state_dict(state["weights"])
            self.slot.set(model.train(state["training"]))
        else:
            self.slot.set(restorer.restore(self.slot.get(), state, replaced, spare=spare))


class Tally(Value):
    """A number that the script adds to. Each worker may be counting something of its own."""


class Weights:
    """A module's tensors, without those that are tracked elsewhere."""

    def __init__(self, slot: Slot, known: Collection[int]) -> None:
        self._slot = slot
        self._known = known

    def state_dict(self) -> dict[str, torch.Tensor]:
        module = self._slot.get()
        state = module.state_dict(keep_vars=True) if isinstance(module, nn.Module) else {}
        return {k: v for k, v in state.items() if _plain.is_dense(v) and id(v) not in self._known}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        if state:
            self._slot.get().load_state_dict(state, strict=False)


class OwnOptimizer:
    """An optimizer of parameters that no tracked model has, with those parameters."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self._optimizer.state_dict(), "values": trained_by(self._optimizer)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
        for parameter, value in zip(trained_by(self._optimizer), state["values"], strict=True):
            parameter.data.copy_(value)


class Signature(NamedTuple):
    # Comparable only within a process.
    versions: int
    values: str


def signature(state: Any, *, thorough: bool) -> Signature:
    """PyTorch counts a tensor's changes, but not those through `.data`, so values count too."""
    leaves = list(islice(_leaves(state), _MAX_LEAVES))
    arrays = [leaf for leaf in leaves if _plain.is_dense(leaf)]
    versions = sum(a._version for a in arrays if torch.is_tensor(a) and not a.is_inference())
    sampled = arrays if thorough else arrays[:: len(arrays) // 3 + 1] + arrays[1:][-1:]
    scalars = [leaf if isinstance(leaf, _SCALARS) else type(leaf) for leaf in leaves]
    return Signature(versions, repr([*scalars, *(sample(a).tolist() for a in sampled)]))


def sample(array: Any) -> Any:
    """A few of its values, from all over it. It copies nothing large."""
    is_tensor = torch.is_tensor(array)
    array = array.detach() if is_tensor else array
    while not (array.is_contiguous() if is_tensor else array.flags.c_contiguous):
        array = array[len(array) // 2]
    flat = array.reshape(-1)
    return flat[:: len(flat) // _VALUES_SAMPLED | 1]


def items_of(value: Any) -> list[Any]:
    if issubclass(type(value), dict | list) and 0 < len(value) <= MAX_TENSORS:
        return list(value.values() if isinstance(value, dict) else value)
    return [value]


def address(tensor: Any) -> int:
    if _plain.is_sharded(tensor):
        # Not of the data, which an empty shard lacks.
        return int(tensor._local_tensor.untyped_storage()._cdata)
    return tensor.untyped_storage().data_ptr() if _plain.is_dense(tensor) else id(tensor)


def size_of(state: Any) -> int:
    return sum(getattr(leaf, "nbytes", 8) for leaf in _plain.leaves(state))


def trained_by(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _shapes(weights: dict[str, Any]) -> dict[str, object]:
    return {name: getattr(tensor, "shape", None) for name, tensor in weights.items()}


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        yield len(value)
        for item in value.values():
            yield from _leaves(item)
    elif isinstance(value, list | tuple):
        yield len(value)
        for item in value[-_LIST_TAIL:]:
            yield from _leaves(item)
    else:
        yield len(value) if isinstance(value, set) else value
