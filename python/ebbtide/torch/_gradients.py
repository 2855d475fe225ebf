"""Weights each worker's gradients, so that their sum is the gradient of the whole batch's mean."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import Variable
from torch.utils.hooks import RemovableHandle

from ebbtide.errors import EbbtideError
from ebbtide.torch._group import Group, PeerLostError
from ebbtide.torch._order import Shard


class Gradients:
    """`backward` adds the gradient of a mean, over `_unit` samples or tokens, unweighted.

    So between micro-batches the sum so far is brought into units of the coming one, and out of
    them again when the workers add up.
    """

    def __init__(self) -> None:
        self._group: Group | None = None
        self._parameters: Sequence[torch.Tensor] = ()
        # A later micro-batch of this step will communicate.
        self.accumulating = False
        self.on_arrival: Callable[[], None] = lambda: None
        self.on_failure: Callable[[], None] = lambda: None
        self._shard = Shard(0, 1, 0, 1.0)
        self._unit = self._count = 1.0
        self._factor: float | None = 1.0
        self._is_weighed = False
        # The number of the micro-batch under way, and whether `weigh` has been called for it.
        self._part: int | None = None
        self._part_is_weighed = False
        self._summed: set[int] = set()
        self._earlier: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._muted: list[RemovableHandle] = []
        self._loose: list[torch.Tensor] = []
        self._loose_hooks: list[RemovableHandle] = []
        self._loose_due = False

    def attach(self, group: Group, models: list[nn.Module], loose: list[torch.Tensor]) -> None:
        """DDP sums the models' gradients. The `loose` ones, such as a temperature's, are left."""
        self._group = group
        parameters = [*(p for model in models for p in model.parameters()), *loose]
        self._parameters = list({id(parameter): parameter for parameter in parameters}.values())
        self.detach()
        self._loose = [parameter for parameter in loose if parameter.requires_grad]
        self._loose_hooks = [p.register_post_accumulate_grad_hook(self._touch) for p in self._loose]

    def detach(self) -> None:
        self._reset()
        while self._loose_hooks:
            self._loose_hooks.pop().remove()

    def begin_step(self, shard: Shard) -> None:
        self._shard, self._summed = shard, set()
        self._reset()

    def end_step(self) -> None:
        if self._factor is None and self._summed and self._group and not self._group.broken:
            raise EbbtideError(WEIGH_EARLIER)

    def weigh(self, count: float) -> None:
        if self._part is not None and self._part_is_weighed:
            raise EbbtideError(WEIGH_ONCE)
        if self._part and not self._is_weighed:
            raise EbbtideError(WEIGH_ALL)
        self._unmute()
        # A worker that has no sample in this step holds a stand-in.
        count = count if self._shard.weight else 0
        if self._part == 0:
            self._set_aside()
        if not self._part:
            self._unit = self._count = 0
        self._count += count
        if count:
            self._change_unit(count)
        else:
            # A mean over nothing is NaN, which no factor would remove.
            trained = (p for p in self._parameters if p.requires_grad)
            self._muted = [p.register_hook(_zero) for p in trained]
        self._is_weighed = self._part_is_weighed = True
        self._factor = None

    def accumulate(self, parts: Sequence[tuple[Any, int]], size: int) -> Iterator[Any]:
        """Yields each part, given with its number of samples, which `size` limits."""
        if self._factor is None:
            raise EbbtideError(WEIGH_ALL)
        samples = sum(count for _, count in parts)
        self._reset()
        self._unit, self._summed = samples, set()
        try:
            for self._part, (part, count) in enumerate(parts):
                self.accumulating, self._part_is_weighed = self._part + 1 < len(parts), False
                if not self._is_weighed:
                    self._change_unit(count)
                    self._factor = self._shard.weight * count / samples
                yield part
                if self._is_weighed and not self._part_is_weighed:
                    raise EbbtideError(WEIGH_ALL)
            self.end_step()
            if not self._is_weighed:
                # Those of a model that took no part were whole already.
                others = [p for p in self._parameters if id(p) not in self._summed]
                _scale(others, self._unit / samples)
            for parameter, gradient in self._earlier:
                parameter.grad = (
                    gradient if parameter.grad is None else parameter.grad.add_(gradient)
                )
        finally:
            self._reset()

    def factor(self, group: Group) -> float:
        """What this worker's gradients count for. After `weigh` it asks the other workers."""
        if self._factor is None:
            total = torch.tensor([self._count], dtype=torch.float64, device="cpu")
            if group.size > 1:
                dist.all_reduce(total)
            self._factor = self._unit / float(total) if total else self._shard.weight
        return self._factor

    def arrived(self, parameters: Sequence[torch.Tensor]) -> None:
        self._summed.update(map(id, parameters))
        self.on_arrival()

    def _touch(self, _: torch.Tensor) -> None:
        if not (self.accumulating or self._loose_due):
            self._loose_due = True
            Variable._execution_engine.queue_callback(self._sum_loose)

    def _sum_loose(self) -> None:
        self._loose_due = False
        if (group := self._group) is None:
            return
        touched = [parameter for parameter in self._loose if parameter.grad is not None]
        try:
            with group.communicating():
                _scale(touched, self.factor(group))
                for parameter in touched if group.size > 1 else ():
                    dist.all_reduce(parameter.grad)
                group.await_device()
        except PeerLostError:
            self.on_failure()
        self.arrived(touched)

    def _set_aside(self) -> None:
        """Gradients of earlier steps cannot be put in units of a total that is not yet known."""
        undo = self._unit / (self._shard.stop - self._shard.start)
        self._earlier = [(p, p.grad * undo) for p in self._parameters if p.grad is not None]
        for parameter, _ in self._earlier:
            parameter.grad = None

    def _change_unit(self, unit: float) -> None:
        if self._unit:
            _scale(self._parameters, self._unit / unit)
        self._unit = unit

    def _reset(self) -> None:
        self._unmute()
        self._factor, self._part, self._earlier = self._shard.weight, None, []
        self.accumulating = self._is_weighed = self._loose_due = False

    def _unmute(self) -> None:
        while self._muted:
            self._muted.pop().remove()


def _zero(gradient: torch.Tensor | None) -> torch.Tensor | None:
    return gradient if gradient is None else torch.zeros_like(gradient)


def _scale(parameters: Sequence[torch.Tensor], factor: float) -> None:
    if factor != 1:
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad.mul_(factor)


WEIGH_EARLIER = "job.weigh came after `backward`, too late to count; call it before"
WEIGH_ONCE = "job.weigh was called twice for one micro-batch; add up the counts"
WEIGH_ALL = "with micro-batches, call job.weigh inside their loop, for each of them"
