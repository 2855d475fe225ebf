"""Gives `state_dict` and `load_state_dict` to what lacks them, and tells what has changed."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from ebbtide.torch import _plain
from ebbtide.torch._script import Slot

_SCALARS = (int, float, str, bytes, np.generic, Path)
_COPY = "a copy of model"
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

    def state_dict(self) -> Any:
        value = self.slot.get()
        for number, model in enumerate(self._models):
            if type(value) is type(model) and not any(map(_plain.is_sharded, model.parameters())):
                return {_COPY: number, "weights": value.state_dict(), "training": value.training}
        has_class = _is_record(value) or _is_named_tuple(value) or isinstance(value, deque)
        if has_class and (kind := type(value)) is not self._first_kind:
            raise TypeError(
                f"{self.slot.key} has come to hold a {kind.__name__}, which a new worker could not "
                f"rebuild; keep a dict there, or give it a {kind.__name__} before the loop"
            )
        if _is_record(value):
            return attributes(value)
        return list(value) if isinstance(value, deque) else value

    def load_state_dict(self, state: Any) -> None:
        if isinstance(state, dict) and _COPY in state:
            model = copy.deepcopy(self._models[state[_COPY]])
            model.load_state_dict(state["weights"])
            self.slot.set(model.train(state["training"]))
        else:
            self.slot.set(_restore(self.slot.get(), state))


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
        return {k: v for k, v in state.items() if is_dense(v) and id(v) not in self._known}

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
    arrays = [leaf for leaf in leaves if is_dense(leaf)]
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


def is_dense(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.dtype.kind in "biuf" and value.flags.writeable
    return (
        type(value) in (torch.Tensor, nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_nested or value.is_quantized)
    )


def size_of(state: Any) -> int:
    return sum(getattr(leaf, "nbytes", 8) for leaf in _plain.leaves(state))


def trained_by(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def attributes(record: Any) -> dict[str, Any]:
    if hasattr(record, "__dict__"):
        own: dict[str, Any] = vars(record)
        return own
    return {field.name: getattr(record, field.name, None) for field in fields(record)}


def _is_record(value: object) -> bool:
    """Such as a dataclass or argparse's Namespace, whose attributes are its state."""
    others = (torch.Tensor, np.ndarray, Mapping, list, tuple, int, float, str)
    has_attributes = hasattr(value, "__dict__") or is_dataclass(value)
    return has_attributes and not (callable(value) or isinstance(value, others))


def _is_named_tuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_make")


def _restore(current: Any, saved: Any) -> Any:
    """In place where it can be, since other names may stand for the same object."""
    if torch.is_tensor(current) and torch.is_tensor(saved):
        # A view may be one of the data, which a loop's variable has since left behind.
        in_place = current.is_leaf and not (current._is_view() or current.is_inference())
        if in_place and (current.shape, current.dtype) == (saved.shape, saved.dtype):
            current.data.copy_(saved)
            return current
        return saved.to(current.device)
    if _is_named_tuple(current) and isinstance(saved, tuple) and len(saved) == len(current):
        return current._make(saved)
    if is_dense(current) and type(current) is type(saved) and current.shape == saved.shape:
        current[...] = saved
    elif isinstance(saved, dict) and (isinstance(current, dict) or _is_record(current)):
        entries = current if isinstance(current, dict) else attributes(current)
        restored = {key: _restore(entries.get(key), item) for key, item in saved.items()}
        entries.clear()
        entries.update(restored)
        # One with slots has no dict, and a frozen one refuses `setattr`.
        for name, item in restored.items() if is_dataclass(current) else ():
            object.__setattr__(current, name, item)
    elif isinstance(saved, list) and isinstance(current, list | deque):
        items = [*map(_restore, current, saved), *saved[len(current) :]]
        current.clear()
        current.extend(items)
    else:
        return saved
    return current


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
