"""Puts saved values back into a script's own objects."""

from __future__ import annotations

import copy
import weakref
from collections import deque
from collections.abc import Container, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ebbtide.torch import _plain

# The id of the object that the script has put in a place, and whether the first is still in use.
Replacement = tuple[int, bool]

_CHANGEABLE = (torch.Tensor, np.ndarray, dict, list, deque)


def is_record(value: object) -> bool:
    """Such as a dataclass or argparse's Namespace, whose attributes are its state."""
    others = (torch.Tensor, np.ndarray, Mapping, list, tuple, int, float, str)
    has_attributes = hasattr(value, "__dict__") or is_dataclass(value)
    return has_attributes and not (callable(value) or isinstance(value, others))


def attributes(record: Any) -> dict[str, Any]:
    if hasattr(record, "__dict__"):
        own: dict[str, Any] = vars(record)
        return own
    return {field.name: getattr(record, field.name, None) for field in fields(record)}


def is_changeable(value: object) -> bool:
    """Whether it is restored in place. A shard is moved where it is."""
    return (isinstance(value, _CHANGEABLE) or is_record(value)) and not _plain.is_sharded(value)


def parts(value: Any, among: Container[str] | None = None, path: str = "") -> dict[str, Any]:
    """All in it that is changeable, by path."""
    if not is_changeable(value) or (among is not None and path not in among):
        return {}
    found, inner = {path: value}, attributes(value) if is_record(value) and not path else value
    if isinstance(inner, dict | list | deque):
        for key, item in inner.items() if isinstance(inner, dict) else enumerate(inner):
            if isinstance(item, _CHANGEABLE):
                found |= parts(item, among, f"{path}[{key!r}]")
    return found


class First:
    """Knows the object that a place began with, and does not keep it alive."""

    def __init__(self, thing: Any, *, is_models: bool) -> None:
        self.id = id(thing)
        # The model may move to other memory, as by `p.data = ...`, but a new worker's has not.
        self._is_models = is_models
        # By its memory, which a `state_dict` shares with the model.
        self._memory = _memory_of(thing)
        self._array = weakref.ref(thing) if isinstance(thing, np.ndarray) else None

    def is_still(self, now: Any) -> bool:
        if self._memory is not None:
            return (memory := _memory_of(now)) is not None and memory.cdata == self._memory.cdata
        # A container's id comes round again only if nothing holds the first, so no name can suffer.
        return self._array() is now if self._array else id(now) == self.id

    def is_in_use(self, held: Container[int]) -> bool:
        """A container cannot be watched, so `held` has the ids of those that a place still has."""
        if self._memory is not None:
            return self._is_models or not self._memory.expired()
        return self._array() is not None if self._array else self.id in held


class Restorer:
    """Restores one worker's variables on another.

    It fills their objects in place, since other names may stand for them. Where the script has
    replaced one, those names have usually followed. If it is still in use, or names have parted, a
    spare one is filled.
    """

    def __init__(self) -> None:
        self._replaced: Mapping[str, Replacement] = {}
        self._spares_all = False
        self._made: dict[int, Any] = {}
        self._filled: dict[int, Any] = {}

    def restore(
        self, current: Any, saved: Any, replaced: Mapping[str, Replacement], *, spare: bool = False
    ) -> Any:
        """`spare` says that `current` is another variable's."""
        self._replaced, self._spares_all = replaced, spare
        return self._restore(current, saved, "")

    def _restore(self, current: Any, saved: Any, path: str) -> Any:
        if path not in self._replaced:
            return self._fill(_spare(current) if self._spares_all else current, saved, path)
        identity, is_in_use = self._replaced[path]
        if identity not in self._made:
            is_taken = is_in_use or self._spares_all or id(current) in self._filled
            self._filled[id(current)] = current
            self._made[identity] = self._fill(_spare(current) if is_taken else current, saved, path)
        return self._made[identity]

    def _fill(self, current: Any, saved: Any, path: str) -> Any:
        if torch.is_tensor(current) and torch.is_tensor(saved):
            if _is_own(current) and (current.shape, current.dtype) == (saved.shape, saved.dtype):
                current.data.copy_(saved)
                return current
            return saved.to(current.device)
        if _plain.is_named_tuple(current) and isinstance(saved, tuple):
            return current._make(saved) if len(saved) == len(current) else saved
        is_array = _plain.is_dense(current) and type(current) is type(saved)
        if is_array and current.shape == saved.shape:
            current[...] = saved
        elif isinstance(saved, dict) and (isinstance(current, dict) or is_record(current)):
            entries = current if isinstance(current, dict) else attributes(current)
            restored = {
                key: self._restore(entries.get(key), item, f"{path}[{key!r}]")
                for key, item in saved.items()
            }
            entries.clear()
            entries.update(restored)
            # One with slots has no dict, and a frozen one refuses `setattr`.
            for name, item in restored.items() if is_dataclass(current) else ():
                object.__setattr__(current, name, item)
        elif isinstance(saved, list) and isinstance(current, list | deque):
            pairs = enumerate(zip(current, saved, strict=False))
            items = [self._restore(old, item, f"{path}[{index}]") for index, (old, item) in pairs]
            current.clear()
            current.extend(items + saved[len(items) :])
        else:
            return saved
        return current


def _is_own(tensor: torch.Tensor) -> bool:
    # A view may be one of the data, which a loop's variable has since left behind.
    return tensor.is_leaf and not (tensor._is_view() or tensor.is_inference())


def _spare(value: Any) -> Any:
    """One like it, which can be filled without harm to it."""
    if not is_changeable(value):
        return value
    if torch.is_tensor(value):
        return copy.deepcopy(value) if _is_own(value) else value
    return copy.copy(value)


def _memory_of(thing: Any) -> StorageWeakRef | None:
    is_tensor = torch.is_tensor(thing) and _plain.is_dense(thing)
    return StorageWeakRef(thing.untyped_storage()) if is_tensor else None
