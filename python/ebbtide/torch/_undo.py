"""Takes back a step in which a worker was lost, so that it can be taken once, and whole.

Weights usually stay as they were until the step's last gradients are in. So they are copied only
when those fail to arrive, and a step that succeeds costs no copy of the model. The loop's body then
runs to its end. A script that updates earlier, as with two optimizers, pays for a copy each time.
"""

from __future__ import annotations

from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from ebbtide.torch import _plain, _seeds, _values
from ebbtide.torch._tracked import Tracked, state_of, to_host

_MAX_VALUES_COPIED_EACH_STEP = 256
_MAX_BYTES_COPIED_EACH_STEP = 8192
_MAX_BUFFER_BYTES = 64 << 10
# A larger tensor that has not changed so far is taken for data.
_MAX_UNCHANGED_BYTES = 64 << 20
_ATOMS = {bool, int, float, str, type(None)}


class Undo:
    def __init__(self, tracked: Tracked) -> None:
        self._tracked = tracked
        self._optimizers: list[Optimizer] = tracked.of_kind(Optimizer)
        self._parameters = tracked.parameters()
        kinds = nn.Module | Optimizer | _values.Weights | _values.OwnOptimizer
        # Reading a GradScaler waits for the GPU.
        self._light = {n: t for n, t in tracked.items() if not isinstance(t, kinds | GradScaler)}
        # An average of the weights changes as a whole, so one of its tensors speaks for all.
        others = (t.state_dict() for _, t in tracked.items() if isinstance(t, _values.Weights))
        self._watched = self._parameters + [
            p for state in others for p in islice(filter(_is_parameter, state.values()), 1)
        ]
        # Such as BatchNorm's statistics, which the forward pass changes.
        self._buffers = [
            (layer._buffers, name)
            for module in tracked.of_kind(nn.Module)
            for layer in module.modules()
            for name, buffer in layer._buffers.items()
            if buffer is not None and buffer.nbytes <= _MAX_BUFFER_BYTES
        ]
        self._updates_early = len(self._optimizers) > 1
        self.step_failed = False
        self._armed = self._stepped = self._is_whole = self._has_copy = False
        self._versions = 0
        self._states: dict[str, Any] = {}
        self._settings: list[dict[str, Any]] = []
        self._loose: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._statistics: list[torch.Tensor] = []
        self._gradients: list[torch.Tensor | None] | None = None

    @property
    def is_possible(self) -> bool:
        """Whether the step could be taken back if it failed now."""
        return self._armed and (self._is_whole or not self._has_updated())

    def begin_step(self, *, may_fail: bool, gradients_pending: bool) -> None:
        self._armed, self._stepped = may_fail, False
        self._states, self._gradients = {}, None
        self._versions = self._count_versions()
        if not may_fail:
            return
        for name, thing in list(self._light.items()):
            state = thing.state_dict()
            try:
                is_copy = isinstance(thing, _seeds.Generator)
                self._states[name] = state if is_copy else _copy_if_small(state)
            except _TooLargeError:
                del self._light[name]
        self._settings = [dict(group) for group in self._groups()]
        if self._buffers:
            self._statistics = [buffers[name].clone() for buffers, name in self._buffers]
        if gradients_pending:
            self._gradients = [
                p.grad if p.grad is None else p.grad.clone() for p in self._parameters
            ]
        self._is_whole = self._updates_early
        if self._is_whole:
            self._copy_the_rest(torch.clone)

    def note_update(self) -> None:
        self._stepped = True

    def note_gradients(self) -> None:
        self._updates_early = self._updates_early or self._has_updated()

    def fail_step(self) -> None:
        if not self.step_failed:
            self.step_failed = True
            self.note_gradients()
            self._has_copy = self.is_possible
            if self._has_copy and not self._is_whole:
                self._copy_the_rest(to_host)

    def undo_step(self) -> bool:
        """False if the step had updated weights without notice, so that there is no copy."""
        self.step_failed = False
        if not self._has_copy:
            return False
        self._tracked.load_some(self._states, {"on_device": self._tracked.on_device()})
        for group, settings in zip(self._groups(), self._settings, strict=False):
            group.update({key: v for key, v in settings.items() if not torch.is_tensor(v)})
        for (buffers, name), before in zip(self._buffers, self._statistics, strict=True):
            buffers[name].data = before
        for parameter, value in self._loose:
            parameter.data.copy_(value)
        for number, parameter in enumerate(self._parameters):
            parameter.grad = self._gradients[number] if self._gradients else None
        return True

    def _copy_the_rest(self, copy: Any) -> None:
        for name, thing in self._tracked.items():
            if name not in self._states:
                state = state_of(name, thing)
                if _values.size_of(state) < _MAX_UNCHANGED_BYTES or self._tracked.is_carried(name):
                    self._states[name] = _plain.simplify(state, copy)
        loose = self._tracked.trained_outside(self._tracked.of_kind(nn.Module))
        self._loose = [(parameter, copy(parameter.detach())) for parameter in loose]

    def _has_updated(self) -> bool:
        return self._stepped or self._count_versions() != self._versions

    def _count_versions(self) -> int:
        return sum([tensor._version for tensor in self._watched])

    def _groups(self) -> list[dict[str, Any]]:
        return [group for each in self._optimizers for group in each.param_groups]


def _is_parameter(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and not tensor.is_inference()


class _TooLargeError(Exception):
    pass


def _copy_if_small(value: Any) -> Any:
    """It runs at every step, so it goes straight through what a scheduler's state is made of."""
    if type(value) in _ATOMS:
        return value
    if type(value) is dict and len(value) <= _MAX_VALUES_COPIED_EACH_STEP:
        return {k: v if type(v) in _ATOMS else _copy_if_small(v) for k, v in value.items()}
    if type(value) is list and len(value) <= _MAX_VALUES_COPIED_EACH_STEP:
        return [item if type(item) in _ATOMS else _copy_if_small(item) for item in value]
    leaves = list(islice(_plain.leaves(value), _MAX_VALUES_COPIED_EACH_STEP + 1))
    if len(leaves) > _MAX_VALUES_COPIED_EACH_STEP or any(
        getattr(leaf, "nbytes", 0) > _MAX_BYTES_COPIED_EACH_STEP for leaf in leaves
    ):
        raise _TooLargeError
    return _plain.simplify(value, torch.clone)
