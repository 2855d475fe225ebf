"""Puts saved values back into a script's own objects."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch

from ebbtide.torch import _plain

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


def identities(value: Any) -> dict[str, int]:
    """Of all in it that is restored in place, by path."""
    if is_record(value):
        return dict(_identities(attributes(value), "")) | {"": id(value)}
    return dict(_identities(value, ""))


class Restorer:
    """Restores in place where it can, since other names may stand for the same object.

    `replaced` has the paths at which the script had put another object, with that object's id.
    Those get a new one too, which `made` keeps by that id, so that names part and meet as they had.
    """

    def __init__(self, replaced: Mapping[str, int], made: dict[int, Any]) -> None:
        self._replaced = replaced
        self._made = made

    def restore(self, current: Any, saved: Any, path: str = "") -> Any:
        if (identity := self._replaced.get(path)) is None:
            return self._fill(current, saved, path)
        if identity not in self._made:
            self._made[identity] = self._fill(_spare(current), saved, path)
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
                key: self.restore(entries.get(key), item, f"{path}[{key!r}]")
                for key, item in saved.items()
            }
            entries.clear()
            entries.update(restored)
            # One with slots has no dict, and a frozen one refuses `setattr`.
            for name, item in restored.items() if is_dataclass(current) else ():
                object.__setattr__(current, name, item)
        elif isinstance(saved, list) and isinstance(current, list | deque):
            pairs = enumerate(zip(current, saved, strict=False))
            items = [self.restore(old, item, f"{path}[{index}]") for index, (old, item) in pairs]
            current.clear()
            current.extend(items + saved[len(items) :])
        else:
            return saved
        return current


def _is_own(tensor: torch.Tensor) -> bool:
    # A view may be one of the data, which a loop's variable has since left behind.
    return tensor.is_leaf and not (tensor._is_view() or tensor.is_inference())


def _spare(value: Any) -> Any:
    """One like it, which can be filled without harm to it. A shard is moved where it is."""
    if torch.is_tensor(value):
        return copy.deepcopy(value) if _is_own(value) and not _plain.is_sharded(value) else value
    return copy.copy(value) if isinstance(value, _CHANGEABLE) or is_record(value) else value


def _identities(value: Any, path: str) -> Iterator[tuple[str, int]]:
    if isinstance(value, _CHANGEABLE):
        yield path, id(value)
    if isinstance(value, dict | list | deque):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, _CHANGEABLE):
                yield from _identities(item, f"{path}[{key!r}]")
