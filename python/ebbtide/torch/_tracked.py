"""The objects whose state makes up a job's training, and how a failed step is taken back."""

from __future__ import annotations

import hashlib
from itertools import count, islice
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ebbtide.torch import _plain

# Where a checkpoint keeps what is no tracked object's.
RESERVED_NAME = "ebbtide"
_USUAL_NAMES = {
    nn.Module: "model",
    Optimizer: "optimizer",
    LRScheduler: "scheduler",
    torch.amp.GradScaler: "scaler",
}
_MAX_VALUES_COPIED_EACH_STEP = 256
_ATOMS = {bool, int, float, str, type(None)}


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class Tracked:
    def __init__(self) -> None:
        self._objects: dict[str, Stateful] = {}
        # Copying or even reading these at each step would be slow.
        self._heavy: set[str] = set()
        self._optimizers: list[Optimizer] = []
        self._before_step: dict[str, Any] = {}
        self._settings_before_step: list[dict[str, Any]] = []
        self._at_failure: dict[str, Any] | None = None

    def __contains__(self, thing: object) -> bool:
        return any(thing is tracked for tracked in self._objects.values())

    @property
    def step_failed(self) -> bool:
        return self._at_failure is not None

    def add(self, thing: Stateful, name: str | None = None) -> None:
        if not isinstance(thing, Stateful):
            raise TypeError(
                f"job.track needs state_dict and load_state_dict, which a {type(thing).__name__} "
                "lacks; keep the value in a small class that has both"
            )
        if thing in self if name is None else self._objects.get(name) is thing:
            return
        if name == RESERVED_NAME or name in self._objects:
            raise ValueError(f"the name {name!r} is taken; track the object under another")
        name = name or self._name_for(thing)
        # Fail now, not at the first resize.
        _plain.simplify(thing.state_dict(), lambda tensor: tensor, name)
        self._objects[name] = thing
        if isinstance(thing, Optimizer):
            self._optimizers.append(thing)
        if isinstance(thing, nn.Module | Optimizer | torch.amp.GradScaler):
            self._heavy.add(name)

    def of_kind(self, kind: type) -> list[Any]:
        return [thing for thing in self._objects.values() if isinstance(thing, kind)]

    def parameters(self) -> list[nn.Parameter]:
        return [p for module in self.of_kind(nn.Module) for p in module.parameters()]

    def describe(self) -> dict[str, str]:
        """What must be alike on all workers, in words fit for an error message."""
        models = {
            f"the {name}": _describe(thing)
            for name, thing in self._objects.items()
            if isinstance(thing, nn.Module)
        }
        return {"what is tracked": ", ".join(sorted(self._objects)), **models}

    def view(self) -> dict[str, Any]:
        """The state, sharing its tensors with the objects."""
        return {
            name: _plain.simplify(thing.state_dict(), lambda tensor: tensor, name)
            for name, thing in self._objects.items()
        }

    def load(self, state: dict[str, Any]) -> None:
        for name, thing in self._objects.items():
            thing.load_state_dict(_plain.revive(state[name]))

    def begin_step(self) -> None:
        """Copies the small state, such as a scheduler's, that a step may change before it fails."""
        self._before_step = {}
        for name in self._objects.keys() - self._heavy:
            try:
                self._before_step[name] = _copy_if_small(self._objects[name].state_dict())
            except _TooLargeError:
                self._heavy.add(name)
        self._settings_before_step = [dict(group) for group in self._groups()]

    def fail_step(self) -> None:
        """Copies the rest, which stays as it was until the gradients are in.

        So a step that succeeds costs no copy of the model, and the loop's body can run to its end.
        """
        if self._at_failure is None:
            self._at_failure = _plain.simplify(self.view(), to_host) | self._before_step

    def undo_step(self) -> None:
        if self._at_failure is None:
            return
        self.load(self._at_failure)
        for group, settings in zip(self._groups(), self._settings_before_step, strict=False):
            group.update({key: v for key, v in settings.items() if not torch.is_tensor(v)})
        for parameter in self.parameters():
            parameter.grad = None
        self._at_failure = None

    def _groups(self) -> list[dict[str, Any]]:
        return [group for each in self._optimizers for group in each.param_groups]

    def _name_for(self, thing: Stateful) -> str:
        usual = (name for kind, name in _USUAL_NAMES.items() if isinstance(thing, kind))
        stem = next(usual, type(thing).__name__.lower())
        names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
        return next(name for name in names if name not in self._objects and name != RESERVED_NAME)


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", copy=True)


class _TooLargeError(Exception):
    pass


def _copy_if_small(value: Any) -> Any:
    """It runs at every step, so it goes straight through what a scheduler's state is made of."""
    if type(value) in _ATOMS:
        return value
    if type(value) is dict and len(value) <= _MAX_VALUES_COPIED_EACH_STEP:
        return {key: _copy_if_small(item) for key, item in value.items()}
    if type(value) is list and len(value) <= _MAX_VALUES_COPIED_EACH_STEP:
        return [_copy_if_small(item) for item in value]
    leaves = list(islice(_plain.leaves(value), _MAX_VALUES_COPIED_EACH_STEP + 1))
    if len(leaves) > _MAX_VALUES_COPIED_EACH_STEP or any(
        getattr(leaf, "nbytes", 0) > 8192 or getattr(leaf, "is_cuda", False) for leaf in leaves
    ):
        raise _TooLargeError
    return _plain.simplify(value, to_host)


def _describe(module: nn.Module) -> str:
    layout = [(name, p.shape, p.dtype, p.requires_grad) for name, p in module.named_parameters()]
    digest = hashlib.sha256(repr(layout).encode()).hexdigest()[:8]
    values = sum(parameter.numel() for parameter in module.parameters())
    return f"{values} parameters in {len(layout)} tensors (layout {digest})"
