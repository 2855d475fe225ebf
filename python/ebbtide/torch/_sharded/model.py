"""An FSDP2 model that is built anew for each group, while the script's objects stay the same."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from types import FunctionType
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from ebbtide.errors import EbbtideError
from ebbtide.torch import _script, _values, _versions
from ebbtide.torch._group import Group, PeerLostError
from ebbtide.torch._patches import Patches
from ebbtide.torch._sharded import build
from ebbtide.torch._sharded.gradients import ShardedGradients
from ebbtide.torch._sharded.shards import Slice, uncovered

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_HOOK_FLAGS = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
_ALWAYS_TRUE = ("set_requires_gradient_sync", "set_requires_all_reduce", "set_is_last_backward")
_ALL_TOGETHER = (
    "All workers must make the same passes through a sharded model, and gather its weights "
    "together: do neither under `if job.is_main`"
)
_STRUCTURE = vars(nn.Module()).keys() - {"training", "_non_persistent_buffers_set"}


class ShardedModel:
    """`module` and `optimizer` are the script's. Its modules and parameters are never replaced.

    Without a `group`, as in a worker that has yet to join, it is built for the place `part`.
    """

    def __init__(
        self, make: build.Build, device: torch.device, group: Group | None, part: Slice
    ) -> None:
        self.gradients = ShardedGradients()
        self.part = part
        self.views: list[tuple[Any, Any]] = []
        self._device = device
        self._builder = build.Builder(make, device, must_be_alone=group is None)
        self._group = self._built_for = group
        self._patches, self._until_joined = Patches(), Patches()
        with nullcontext() if group else build.stand_in_group(part):
            self.mesh = build.mesh_of_this_group(device)
            self.module, self.optimizer = self._builder.initialise(self.mesh)
            self._first_modules = dict(self.module.named_modules())
            self._take_charge_of(self.module)
            if group is None:
                # Now, so that a `build` that works only once does not fail at the first resize.
                self._rehearse()
                build.load_alone(self._until_joined)
                self._until_joined.set(dist, "new_group", _refuse_group)
        self._first_weights = self._signature()

    @property
    def is_as_built(self) -> bool:
        return self._signature() == self._first_weights

    def attach(self, group: Group) -> None:
        """From here to `close`, a lost peer fails the step and raises nothing."""
        self._group = group
        self._until_joined.undo()
        group.advice = _ALL_TOGETHER
        if group.replaceable and not self._patches:
            # DTensor's own collective, as in `clip_grad_norm_`.
            self._patches.wrap(functional, "all_reduce", self._all_reduce)

    def detach(self) -> None:
        self._group = None

    def close(self) -> None:
        self._until_joined.undo()
        self._patches.undo()

    def reshard(self) -> None:
        """FSDP leaves the root's parameters whole after a forward pass."""
        for module in self._fsdp_modules():
            module.reshard()

    def rebuild(self, group: Group, *, initialise: bool = False) -> None:
        """The parameters must get their new shards next, unless `initialise` draws them."""
        if group is self._built_for:
            return
        self.part, self._built_for = Slice(group.rank, group.size), group
        self.mesh = mesh = build.mesh_of_this_group(self._device)
        new = self._builder.initialise(mesh)[0] if initialise else self._builder.outline(mesh)
        self._check_like_ours(new)
        old_modules, old_hooks = dict(self.module.named_modules()), self._own_hooks
        self._take_charge_of(new)
        for name, module in new.named_modules():
            _carry_over(old_modules[name], module, old_hooks, initialise)
        for name, module in new.named_modules():
            # One set of attributes, so that the script's object acts as the new one.
            ours = self._first_modules[name]
            ours.__dict__ = module.__dict__
            if module in _module_state_mapping:
                _module_state_mapping[ours] = _module_state_mapping[module]
        self.let_go()

    def let_go(self) -> None:
        """FSDP has references of its own to the shards, which would keep them in memory."""
        for parameter in build.fsdp_parameters(self._newest):
            place = parameter._module_info
            parameter.sharded_param = getattr(place.module, place.param_name)
            parameter._sharded_param_data = torch.empty(0)
        self._renew_views()

    def take_up(self) -> None:
        """Tells FSDP of the parameters' new shards."""
        with torch.no_grad():
            for parameter in build.fsdp_parameters(self._newest):
                parameter.reset_sharded_param()
        self._renew_views()

    def _renew_views(self) -> None:
        for view, parameter in self.views:
            view._local_tensor, view._spec = parameter._local_tensor.detach(), parameter._spec

    def _rehearse(self) -> None:
        try:
            self._check_like_ours(self._builder.outline(self.mesh))
        except (AssertionError, RuntimeError, ValueError) as error:
            raise EbbtideError(
                "`build` failed when it was called again. It must make a new model each time"
            ) from error

    def _check_like_ours(self, other: nn.Module) -> None:
        ours, theirs = (
            [[name for name, _ in m.named_modules()], [p.shape for p in m.parameters()]]
            for m in (self.module, other)
        )
        if ours != theirs:
            raise EbbtideError(
                "`build` made a model with other layers than the one being trained. Make all of "
                "it in `build`, whatever the size"
            )

    def _take_charge_of(self, model: nn.Module) -> None:
        self._own_hooks = {key for m in model.modules() for kind in _HOOKS for key in vars(m)[kind]}
        self._newest = model
        for module in self._fsdp_modules():
            module.set_custom_all_gather(_Collective(self._all_gather))
            module.set_custom_reduce_scatter(_Collective(self._reduce_scatter))
            # Gradients that only one worker holds would miss their weight, and leave with it.
            for name in _ALWAYS_TRUE:
                getattr(module, name)(True)
                setattr(module, name, _ignore)
            module.set_gradient_divide_factor = _refuse_divide_factor
            groups = _versions.fsdp_parameter_groups(module._get_fsdp_state())
            if any(group.gradient_divide_factor is not None for group in groups):
                _refuse_divide_factor()

    def _fsdp_modules(self) -> list[Any]:
        return [module for module in self._newest.modules() if isinstance(module, FSDPModule)]

    def _signature(self) -> str:
        self.reshard()
        shards = [p._local_tensor for p in self.module.parameters() if isinstance(p, DTensor)]
        return _values.signature(shards, thorough=True).values

    def _all_gather(self, whole: torch.Tensor, shard: torch.Tensor) -> None:
        if not self._attempt(lambda: _versions.all_gather(whole, shard)):
            whole.zero_()

    def _reduce_scatter(self, shard: torch.Tensor, whole: torch.Tensor, op: Any) -> None:
        self.gradients.weight(whole)
        if not self._attempt(lambda: _versions.reduce_scatter(shard, whole, op)):
            shard.zero_()

    def _all_reduce(
        self, reduce: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        results = [tensor]
        self._attempt(lambda: results.append(_awaited(reduce(tensor, *args, **kwargs))))
        return results[-1]

    def _attempt(self, collective: Callable[[], object]) -> bool:
        if (group := self._group) is None:
            raise build.no_peers()
        try:
            with group.communicating() if self._patches else nullcontext():
                collective()
        except PeerLostError:
            self.gradients.on_failure()
            return False
        return True


class _Collective:
    """What FSDP takes for one of its collectives."""

    def __init__(self, run: Callable[..., None]) -> None:
        self._run = run

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
        **how: Any,
    ) -> None:
        self._run(output_tensor, input_tensor, **how)


def _ignore(*_: object, **__: object) -> None:
    pass


def _refuse_group(*_: object, **__: object) -> NoReturn:
    raise uncovered("the script makes a process group of its own")


def _refuse_divide_factor(*_: object, **__: object) -> NoReturn:
    raise EbbtideError(
        "set_gradient_divide_factor would undo the weighting of the workers' gradients. Take the "
        "mean loss, and give job.weigh what it divides by"
    )


def _awaited(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.wait() if isinstance(tensor, functional.AsyncCollectiveTensor) else tensor


def _is_bound_to_group(value: object) -> bool:
    """Whether it holds layers, the mesh or a closure, which `build` makes anew for each group."""
    if isinstance(value, int | float | str | torch.Tensor | None):
        return False
    roots = {"": _script.Slot([value], 0)}
    held = [each for _, _, each in _script.reach(roots, lambda v: not isinstance(v, nn.Module))]
    # Only the first optimizer trains, and so only the first scheduler counts.
    return not any(isinstance(each, torch.optim.Optimizer) for each in held) and any(
        isinstance(each, nn.Module | DeviceMesh | dist.ProcessGroup)
        or (isinstance(each, FunctionType) and each.__closure__)
        for each in held
    )


def _carry_over(old: nn.Module, new: nn.Module, built_hooks: set[int], initialised: bool) -> None:
    """The script's parameters and buffers, and what it has changed or added since `build`."""
    parameter: Any
    for name, parameter in old._parameters.items():
        if initialised and parameter is not None:
            drawn: Any = new._parameters[name]
            parameter._local_tensor, parameter._spec = drawn._local_tensor, drawn._spec
        new._parameters[name] = parameter
    new._buffers.update(old._buffers)
    ours, theirs = vars(old), vars(new)
    for name, value in ours.items():
        if name in _STRUCTURE or name.startswith("__composable"):
            continue
        if type(value) is not type(theirs.get(name)) or not _is_bound_to_group(theirs.get(name)):
            theirs[name] = value
    for kind in (*_HOOKS, *_HOOK_FLAGS):
        # In the old dict, from which the script's handles remove them.
        added = {key: hook for key, hook in ours[kind].items() if key not in built_hooks}
        ours[kind].clear()
        ours[kind].update(theirs[kind] | added)
        theirs[kind] = ours[kind]
