"""Calls the script's `build`: for real, with no peers yet, or only for the model's structure."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import compress
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _state_dict_utils
from torch.distributed.checkpoint import state_dict, state_dict_loader
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

from ebbtide._log import log
from ebbtide.errors import EbbtideError
from ebbtide.torch import _seeds, _versions
from ebbtide.torch._patches import Patches
from ebbtide.torch._sharded.assignments import Assignments
from ebbtide.torch._sharded.shards import Slice, check_placement, uncovered

Build = Callable[[DeviceMesh], tuple[Any, Any]]

_meshes: dict[str, DeviceMesh] = {}
_DRAWS = (torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default)


class Builder:
    def __init__(self, build: Build, device: torch.device, *, must_be_alone: bool) -> None:
        self._build = build
        self._must_be_alone = must_be_alone
        self._generators = list(_seeds.GLOBAL)
        if device.type == "cuda":
            self._generators.append(_seeds.Generator(torch.cuda.default_generators[device.index]))
        self._first_draws = [generator.state_dict() for generator in self._generators]
        self._works_on_meta = True
        self._assignments = Assignments()

    def initialise(self, mesh: DeviceMesh) -> tuple[nn.Module, Optimizer]:
        """The first weights, which are the same at any size."""
        for generator, state in zip(self._generators, self._first_draws, strict=True):
            generator.load_state_dict(state)
        groups = len(dist.distributed_c10d._world.pg_map)
        with _Weights(drawn=True, alone=self._must_be_alone), Patches() as patches:
            patches.wrap(nn.init, "_no_grad_trunc_normal_", _draw_whole)
            if self._must_be_alone:
                load_alone(patches)
            built = self._call(mesh)
        match built:
            case (nn.Module() as model, Optimizer() as optimizer):
                if len(dist.distributed_c10d._world.pg_map) > groups:
                    raise uncovered("`build` makes process groups of its own")
                untied = _tie_again(model)
                for group in optimizer.param_groups if untied else ():
                    kept = [id(parameter) not in untied for parameter in group["params"]]
                    for key in group.keys() & {"params", "param_names"}:
                        group[key] = list(compress(group[key], kept))
                _check(model, mesh)
                return model, optimizer
        raise TypeError(
            "`build` must return the model and its optimizer. Make a scheduler or a second "
            "optimizer after job.sharded, and give it to job.track"
        )

    def outline(self, mesh: DeviceMesh) -> nn.Module:
        """A model whose weights are yet to be put in. Where it can, it spends no memory on them."""
        try:
            return self._outline(mesh)
        except Exception as error:
            # Such as `weight.std().item()`, which a parameter without values does not allow.
            if not self._works_on_meta or isinstance(error, torch.OutOfMemoryError):
                raise
            self._works_on_meta = False
            model = self._outline(mesh)
            log.warning("`build` needs real weights, so each resize makes them all: %s", error)
            return model

    def _outline(self, mesh: DeviceMesh) -> nn.Module:
        with ExitStack() as stack:
            stack.enter_context(_seeds.keeping(self._generators))
            stack.enter_context(_Weights(drawn=False, alone=True))
            # The first call has given those that matter.
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            patches = stack.enter_context(Patches())
            patches.set(nn.init, "_no_grad_trunc_normal_", _leave_as_it_is)
            patches.set(state_dict, "_distribute_state_dict", lambda *_, **__: None)
            patches.set(state_dict_loader, "_load_state_dict", lambda *_, **__: None)
            if self._works_on_meta:
                stack.enter_context(
                    nn.modules.module.register_module_parameter_registration_hook(_to_meta)
                )
            model: nn.Module = self._call(mesh)[0]
            _tie_again(model)
            return model

    def _call(self, mesh: DeviceMesh) -> Any:
        with self._assignments.only_the_first():
            return self._build(mesh)


def mesh_of_this_group(device: torch.device) -> DeviceMesh:
    """DTensor's caches take equal meshes for the same one, so each place has one for good."""
    group = dist.group.WORLD
    assert group
    name = f"rank{dist.get_rank()}of{dist.get_world_size()}"
    new = DeviceMesh.from_group(group, device.type, mesh_dim_names=(name,))
    for old in _meshes.values():
        # It would keep its process group alive.
        getattr(old, "_pg_registry", {}).clear()
    mesh = _meshes.setdefault(name, new)
    vars(mesh).update(vars(new))
    return mesh


@contextmanager
def stand_in_group(part: Slice) -> Iterator[None]:
    """A group without peers, for the top of a script whose worker has yet to join."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    with Patches() as patches:
        # PyTorch would put this rank before each line of a traceback, for ever.
        patches.set(sys, "excepthook", sys.excepthook)
        dist.init_process_group("fake", store=FakeStore(), rank=part.rank, world_size=part.size)
    try:
        yield
    finally:
        dist.destroy_process_group()
        for mesh in _meshes.values():
            mesh._dim_group_names = _NoGroups(mesh._dim_group_names)


def load_alone(patches: Patches) -> None:
    """`set_model_state_dict` has the whole weights on each rank, yet would send rank 0's."""
    patches.set(
        _state_dict_utils, "distribute_tensor", partial(distribute_tensor, src_data_rank=None)
    )


def no_peers() -> EbbtideError:
    return EbbtideError(
        "a sharded model needs the other workers, who meet in job.batches; use it in or after the "
        "loop"
    )


class _NoGroups(list[Any]):
    """Where DTensor looks for the group of a collective, as in `full_tensor`."""

    def __getitem__(self, _: object) -> NoReturn:
        raise no_peers()


class _Weights(TorchDispatchMode):
    """Draws each weight whole or not at all. A shard's own draws would depend on the size."""

    def __init__(self, *, drawn: bool, alone: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._drawn = drawn
        self._alone = alone

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._alone and "c10d" in func.namespace:
            raise EbbtideError(
                "`build` may not communicate, since a new worker runs it while the others train. "
                "Have each rank load its own weights: dcp.load with no_dist=True, "
                "distribute_tensor with src_data_rank=None, or set_model_state_dict without "
                "broadcast_from_rank0. Tensor parallelism needs --resize restart"
            )
        is_shard = bool(args) and isinstance(args[0], DTensor)
        if not self._drawn and (func in _DRAWS or (is_shard and _is_in_place(func))):
            return args[0]
        if not self._drawn and func is torch.ops.aten._to_copy.default and args[0].is_meta:
            # `model.to(device)`
            kwargs = kwargs | {"device": args[0].device}
        if is_shard and torch.Tag.nondeterministic_seeded in func.tags:
            return _draw_whole(func, *args, **kwargs) if self._drawn else torch.empty_like(args[0])
        # DTensor then takes it apart, and its collectives come by here.
        return NotImplemented if DTensor in types else func(*args, **kwargs)


def _draw_whole(draw: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(tensor, DTensor) or tensor.is_meta:
        return tensor if tensor.is_meta else draw(tensor, *args, **kwargs)
    check_placement("a weight", tensor)
    if any(isinstance(other, DTensor) for other in (*args, *kwargs.values())):
        raise EbbtideError(f"{draw} would depend on the size; call it before fully_shard")
    mesh = tensor.device_mesh
    rows = Slice(mesh.get_local_rank(), mesh.size()).rows(len(tensor))
    whole = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    whole[rows.start : rows.stop] = tensor._local_tensor.detach()
    drawn = draw(whole, *args, **kwargs)
    result: Any = tensor if drawn is whole else torch.empty_like(tensor, dtype=drawn.dtype)
    result._local_tensor.detach().copy_(drawn[rows.start : rows.stop])
    return result


def _is_in_place(func: Any) -> bool:
    return bool(func.overloadpacket.__name__.endswith("_"))


def _leave_as_it_is(tensor: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return tensor


def _to_meta(_module: nn.Module, _name: str, parameter: torch.Tensor) -> Any:
    if type(parameter) is not nn.Parameter or parameter.is_meta:
        return None
    return nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)


def fsdp_parameters(model: nn.Module) -> Iterator[Any]:
    modules: list[Any] = [module for module in model.modules() if isinstance(module, FSDPModule)]
    for state in {module._get_fsdp_state() for module in modules}:
        for group in _versions.fsdp_parameter_groups(state):
            yield from group.fsdp_params


def _tie_again(model: nn.Module) -> set[int]:
    """As FSDP does at its first pass, after a load by `assign`. Returns the ids that it drops."""
    dropped = set()
    for place in (parameter._module_info for parameter in fsdp_parameters(model)):
        first = getattr(place.module, place.param_name)
        for module, name in zip(place.shared_modules, place.shared_param_names, strict=True):
            if (other := getattr(module, name)) is not first:
                dropped.add(id(other))
                setattr(module, name, first)
    return dropped


def _check(model: nn.Module, mesh: DeviceMesh) -> None:
    places = {}
    for each in fsdp_parameters(model):
        places[id(getattr(each._module_info.module, each._module_info.param_name))] = each
    for name, parameter in model.named_parameters():
        # Such a DTensor is one of tensor or expert parallelism, whatever its placement.
        if id(parameter) not in places:
            how = (
                "split by other means" if isinstance(parameter, DTensor) else "whole on each worker"
            )
            raise uncovered(f"{name} is {how}; call fully_shard on the whole model, last")
        if places[id(parameter)].offload_to_cpu:
            raise uncovered(f"{name} is offloaded to the CPU")
        check_placement(name, parameter)
        assert isinstance(parameter, DTensor)
        if parameter.device_mesh != mesh:
            raise uncovered(f"{name} is sharded over another mesh than `build` gets")
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if tensor.is_meta:
            raise EbbtideError(
                f"`build` leaves {name} on the meta device. After fully_shard, call "
                "model.to_empty(device=mesh.device_type) and initialise the weights"
            )
        if isinstance(tensor, DTensor) and tensor.device.type != mesh.device_type:
            raise uncovered(f"{name} is offloaded to the {tensor.device.type}")
