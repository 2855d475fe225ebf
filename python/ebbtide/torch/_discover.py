"""Finds the state that a script keeps and has not tracked, by walking its variables."""

from __future__ import annotations

import math
import re
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import is_dataclass
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset

from ebbtide.errors import EbbtideError
from ebbtide.torch import _guards, _plain, _script, _seeds, _tallies, _values
from ebbtide.torch._latent import Latent, SecondName, Views, WeightPattern, shared_shards
from ebbtide.torch._restore import attributes, is_changeable
from ebbtide.torch._script import Slot
from ebbtide.torch._tracked import Stateful, Tracked
from ebbtide.torch._untracked import Untracked
from ebbtide.torch._values import address, items_of

# A number may as well belong to the process, like a timer. These names leave no doubt.
_LASTING = re.compile(
    r"best|patience|improv|bad_(epoch|eval)|^(lowest|highest|top|wait)$"
    r"|^(min|max|lowest|highest|top)_.*(loss|acc|score|metric|err|ppl|f1|auc)"
    r"|^((global|train|cur|current)_)?(step|iter|iteration)(_num)?$",
    re.IGNORECASE,
)
# An average of the weights often begins as None.
_AVERAGE = re.compile(r"(^|_)(ema|swa|shadow)(_|$)", re.IGNORECASE)


class Discovery:
    def __init__(self, tracked: Tracked, data: list[object]) -> None:
        """`data` is what the loader looks after: the dataset and any sampler."""
        self._tracked = tracked
        modules = tracked.of_kind(nn.Module)
        tensors = [*tracked.parameters(), *(b for module in modules for b in module.buffers())]
        self._tensors = {id(tensor) for tensor in tensors}
        self._memory = {address(tensor): tensor for tensor in tensors}
        self._weights = tensors
        self._pattern = WeightPattern(modules)
        self._modules: list[Slot] = []
        # The attributes of argparse's Namespaces, whose many empty options never get weights.
        self._options: set[int] = set()
        self._data = {id(each) for each in data if each is not None}
        self._taken = set(self._data)
        self._tallies: set[str] = set()
        # The places of what was found, each as its holder's id and its key.
        self._carried: set[tuple[int, object]] = set()

    def run(self) -> Untracked:
        roots = _script.variables(_script.frames())
        self._tallies.update(*map(_tallies.in_frame, _script.frames()))
        named = self._tracked.variables()
        for slot in named:
            is_over = isinstance(slot.holder, FrameType) and slot.holder not in _script.frames()
            if is_over and isinstance(slot.get(), int | float | None):
                raise EbbtideError(
                    f"the tracked variable {slot.key} belongs to a function that has returned; "
                    "track it in the function that loops over job.batches"
                )
            self._taken.add(id(slot.get()))
            shards = filter(_plain.is_sharded, items_of(slot.get()))
            if any(id(t) not in self._tensors and address(t) in self._memory for t in shards):
                raise shared_shards(slot)
        others, repeated = {}, []
        for path, slot, value, is_first in _script.places(roots, self._enters):
            if any(slot.holder is other.holder and slot.key == other.key for other in named):
                continue
            is_known = not is_first or id(value) in self._taken or value in self._tracked
            if is_known and type(value) not in (int, float, type(None)):
                repeated.append((path, slot, value))
            elif (thing := self._as_stateful(slot, value, is_variable=path in roots)) is not None:
                self._add(path, slot, thing)
            elif path in roots and path != "_":
                others[path] = slot
        # After all others, which a second name may refer to when it is restored.
        owners, bystanders = self._tracked.values(), list(others.values())
        for path, slot, value in repeated:
            # A loop often builds a container anew, as in `state = (h, c)`, and its entries with it.
            if path.endswith("]") and (is_changeable(value) or isinstance(value, nn.Module)):
                continue
            if thing := self._as_second_name(slot, value, owners, is_variable=path in roots):
                self._add(path, slot, thing)
            else:
                bystanders.append(slot)
        self._tracked.note_firsts(bystanders, self._memory)
        return Untracked(others, self._carried, self._is_weights)

    def _add(self, path: str, slot: Slot, thing: Stateful) -> None:
        self._tracked.add_found(path, thing)
        self._taken.add(id(slot.get()))
        self._carried.add((id(slot.holder), slot.key))

    def _is_weights(self, value: Any) -> bool:
        is_module = isinstance(value, nn.Module) and not self._is_known(value)
        return is_module or self._pattern.fits(value)

    def _enters(self, value: Any) -> bool:
        kind = type(value)
        if id(value) in self._taken or value in self._tracked:
            return False
        if kind is Namespace:
            self._options.add(id(vars(value)))
        if _script.is_container(kind):
            return True
        if not _script.is_own(kind) or issubclass(kind, Dataset | nn.Module):
            return False
        self._tallies |= _tallies.in_class(kind)
        return True

    def _as_stateful(self, slot: Slot, value: Any, *, is_variable: bool) -> Stateful | None:
        kind = type(value)
        if issubclass(kind, nn.Module):
            if any(_plain.is_sharded(p) and id(p) not in self._tensors for p in value.parameters()):
                _guards.refuse_sharded(value)
            if not (weights := _values.Weights(slot, self._tensors)).state_dict():
                return self._as_name_of_module(slot, value) if self._wraps_model(value) else None
            self._modules.append(slot)
            return weights
        if issubclass(kind, Optimizer):
            # One that trains a tracked model is refused at its first step.
            is_apart = self._tensors.isdisjoint(map(id, _values.trained_by(value)))
            return _values.OwnOptimizer(value) if is_apart else None
        if _seeds.is_generator(value):
            return _seeds.Generator(value)
        if issubclass(kind, LRScheduler | GradScaler) or self._has_state_of_its_own(value):
            stateful: Stateful = value
            return stateful
        if _is_lasting(slot, value, is_variable=is_variable):
            return _values.Value(slot, self._tracked.models)
        if kind in (int, float) and slot.key in self._tallies:
            return _values.Tally(slot)
        if value is None:
            return self._as_empty(slot, is_variable=is_variable)
        if self._is_tensors_of_its_own(value):
            return _values.Value(slot)
        items, views = items_of(value), Views(self._weights)
        is_detached = items[0] is not value and not isinstance(items[0], nn.Parameter)
        return Latent(slot, (), views, self._pattern.fits) if is_detached and views(value) else None

    def _as_empty(self, slot: Slot, *, is_variable: bool) -> Latent | None:
        if id(slot.holder) in self._options:
            return None
        if _AVERAGE.search(str(slot.key)):
            return Latent(slot, self._tracked.models, self._is_known, _plain.is_plain)
        if not is_variable and _is_beside_lasting(slot):
            return Latent(slot, self._tracked.models, self._is_known, self._pattern.fits)
        return None

    def _as_name_of_module(self, slot: Slot, module: nn.Module) -> Latent | None:
        """As in `best_model = model`, where the loop goes on to put a copy."""
        is_sharded = any(map(_plain.is_sharded, module.parameters()))
        models = [module, *self._tracked.models]
        return None if is_sharded else Latent(slot, models, self._is_known, self._pattern.fits)

    def _wraps_model(self, module: nn.Module) -> bool:
        return any(child is model for child in module.children() for model in self._tracked.models)

    def _is_known(self, value: Any) -> bool:
        """Whether it is a module that is carried under another name, or a part of the model."""
        return isinstance(value, nn.Module) and (
            id(next(value.parameters(), None)) in self._tensors
            or any(value is slot.get() for slot in self._modules)
        )

    def _as_second_name(
        self, slot: Slot, value: Any, owners: dict[str, _values.Value], *, is_variable: bool
    ) -> _values.Value | None:
        """After `a = b = ...` the loop may give each its own."""
        if isinstance(value, nn.Module):
            is_whole = value in self._tracked or id(value) in self._taken
            return self._as_name_of_module(slot, value) if is_whole else None
        items = items_of(value)
        # Shards are moved under their first name.
        if id(value) in self._data or any(map(_plain.is_sharded, items)):
            return None
        is_sure = _is_lasting(slot, value, is_variable=is_variable)
        if id(value) not in self._taken or not is_changeable(value):
            return _values.Value(slot, self._tracked.models) if is_sure else None
        if not (is_sure or all(map(_plain.is_dense, items))):
            return None
        return SecondName(slot, self._tracked.models, owners, is_sure=is_sure)

    def _has_state_of_its_own(self, value: Any) -> bool:
        kind = type(value)
        # Asking a loader or a stream for its state can start it.
        if not issubclass(kind, Stateful) or issubclass(kind, Iterable):
            return False
        try:
            state = _plain.simplify(value.state_dict(), lambda tensor: tensor)
        except Exception:
            # The script never asked for this call, so it must not fail by it.
            return False
        return self._memory.keys().isdisjoint(
            map(address, filter(torch.is_tensor, _plain.leaves(state)))
        )

    def _is_tensors_of_its_own(self, value: Any) -> bool:
        items = items_of(value)
        for item in filter(_plain.is_sharded, items):
            owner = self._memory.get(address(item))
            if owner is not None and owner is not item:
                if item.shape != owner.shape:
                    _guards.refuse_sharded(item)
                self._tracked.views.append((item, owner))
        are_tensors = all(_plain.is_dense(item) or _plain.is_sharded(item) for item in items)
        return are_tensors and not all(
            torch.is_tensor(item) and address(item) in self._memory for item in items
        )


def _is_beside_lasting(slot: Slot) -> bool:
    names = list(slot.holder) if isinstance(slot.holder, dict) else []
    return any(_LASTING.search(name) for name in names if isinstance(name, str))


def _is_lasting(slot: Slot, value: Any, *, is_variable: bool) -> bool:
    kind = type(value)
    if kind is float and math.isinf(value):
        return True
    # An object that knows the best score also counts the epochs since.
    is_beside = kind in (int, float) and not is_variable and _is_beside_lasting(slot)
    if not (is_beside or (isinstance(slot.key, str) and _LASTING.search(slot.key))):
        return False
    # It is carried as a whole, since the loop may put another in the variable.
    is_whole = (is_dataclass(kind) or kind is SimpleNamespace) and not callable(value)
    return _plain.is_plain(attributes(value) if is_whole else value)
