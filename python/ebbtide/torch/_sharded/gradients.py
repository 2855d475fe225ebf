"""Weights each worker's gradients under FSDP, which averages them after every `backward`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle

from ebbtide.errors import EbbtideError
from ebbtide.torch._gradients import WEIGH_ALL, WEIGH_EARLIER, WEIGH_ONCE
from ebbtide.torch._group import Group, PeerLostError
from ebbtide.torch._order import Shard


class ShardedGradients:
    """It has the methods of `Gradients`.

    The shards hold a sum over samples or tokens, divided by `_unit`. A worker's mean is weighted on
    its way into the reduce-scatter. A lone worker has none, so there the unit follows its count.
    """

    _group: Group

    def __init__(self) -> None:
        self.on_arrival: Callable[[], None] = lambda: None
        self.on_failure: Callable[[], None] = lambda: None
        self._parameters: list[Any] = []
        self._hooks: list[RemovableHandle] = []
        self._shard = Shard(0, 1, 0, 1.0)
        self._factor = self._unit = 1.0
        # Of the micro-batch under way: its number, and its samples.
        self._part: tuple[int, int] | None = None
        # What `weigh` has counted on all workers, if it has been called.
        self._total: float | None = None
        self._is_weighed = self._has_arrived = self._was_late = self._is_muted = False
        self._earlier: list[tuple[Any, torch.Tensor]] = []
        self._stashed: list[tuple[Any, torch.Tensor]] = []

    def attach(self, group: Group, models: list[nn.Module], loose: list[torch.Tensor]) -> None:
        self.detach()
        self._group = group
        self._parameters = [parameter for model in models for parameter in model.parameters()]
        trained = (parameter for parameter in self._parameters if parameter.requires_grad)
        self._hooks = [p.register_post_accumulate_grad_hook(self._arrive) for p in trained]

    def detach(self) -> None:
        self._factor = 1.0
        while self._hooks:
            self._hooks.pop().remove()

    def begin_step(self, shard: Shard) -> None:
        self._shard = shard
        self._reset()

    def end_step(self) -> None:
        self._unmute()
        if self._is_weighed and not self._has_arrived and self._was_late:
            raise EbbtideError(WEIGH_EARLIER)

    def weight(self, gradients: torch.Tensor) -> None:
        if self._factor == 0:
            # A mean over nothing is NaN, which no factor would remove.
            gradients.zero_()
        elif not math.isclose(self._factor, 1, rel_tol=1e-15):
            gradients.mul_(self._factor)

    def weigh(self, count: float) -> None:
        number, samples = self._part or (0, self._shard.weight)
        if self._part and self._is_weighed:
            raise EbbtideError(WEIGH_ONCE)
        if number and self._total is None:
            raise EbbtideError(WEIGH_ALL)
        self._unmute()
        count = count if samples else 0
        total = self._sum(count)
        if self._part and not number:
            # Gradients of earlier steps cannot be put in units of a total that is not yet known.
            self._change_unit(self._shard.total)
            self._earlier = self._take_gradients()
        if self._part and total:
            self._change_unit(total)
        if not total:
            self._is_muted, self._stashed = True, self._take_gradients()
        self._factor = count / total * self._group.size if total else 0
        self._total = (self._total or 0) + total
        self._is_weighed, self._was_late, self._has_arrived = True, self._has_arrived, False

    def accumulate(self, parts: Sequence[tuple[Any, int]], size: int) -> Iterator[Any]:
        """Each rank takes as many as the one with the most, since every pass is a collective."""
        if self._is_weighed and not self._has_arrived:
            raise EbbtideError(WEIGH_ALL)
        self._reset()
        shard, ranks = self._shard, self._group.size
        stand_ins = [(parts[-1][0], 0)] * (math.ceil(shard.largest / size) - len(parts))
        try:
            for number, (part, samples) in enumerate([*parts, *stand_ins]):
                self._part = number, samples if shard.weight else 0
                self._is_weighed = self._has_arrived = False
                if self._total is None:
                    self._change_unit(samples if ranks == 1 and samples else shard.total)
                    self._factor = self._part[1] / self._unit * ranks
                yield part
                if self._total is not None and not self._is_weighed:
                    raise EbbtideError(WEIGH_ALL)
                self.end_step()
            self._change_unit(self._total or shard.total)
            for parameter, gradient in self._earlier:
                if parameter.grad is not None:
                    gradient.add_(parameter.grad)
                parameter.grad = gradient
        finally:
            self._reset()

    def _arrive(self, parameter: Any) -> None:
        if self._is_muted:
            parameter.grad._local_tensor.zero_()
        if not self._has_arrived:
            self._has_arrived = True
            self.on_arrival()

    def _sum(self, count: float) -> float:
        total = torch.tensor([count], dtype=torch.float64, device="cpu")
        try:
            if self._group.size > 1:
                with self._group.communicating():
                    dist.all_reduce(total)
        except PeerLostError:
            self.on_failure()
            return count
        return float(total)

    def _change_unit(self, unit: float) -> None:
        if unit != self._unit:
            for parameter in self._parameters:
                if parameter.grad is not None:
                    parameter.grad._local_tensor.mul_(self._unit / unit)
        self._unit = unit

    def _take_gradients(self) -> list[tuple[Any, torch.Tensor]]:
        taken = [(p, p.grad) for p in self._parameters if p.grad is not None]
        for parameter, _ in taken:
            parameter.grad = None
        return taken

    def _unmute(self) -> None:
        for parameter, gradient in self._stashed:
            parameter.grad = gradient
        self._is_muted, self._stashed = False, []

    def _reset(self) -> None:
        self._unmute()
        self._factor, self._unit = self._shard.weight * self._group.size, self._shard.total
        self._part, self._total, self._earlier = None, None, []
        self._is_weighed = self._has_arrived = self._was_late = False
