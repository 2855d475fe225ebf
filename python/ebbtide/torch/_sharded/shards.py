"""Takes the shards out of a state, moves their rows between workers, and puts them back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from ebbtide.errors import EbbtideError
from ebbtide.torch import _plain
from ebbtide.torch._group import Group

# Tensors move in buckets of this size, or one by one. Each is freed once it has moved.
_BUCKET_BYTES = 8 << 20
# The key of a dict that stands for a DTensor.
_MARK = "torch.DTensor"


class Slice(NamedTuple):
    """The rows that FSDP gives one rank of a group."""

    rank: int
    size: int

    def rows(self, total: int) -> range:
        each = -(-total // self.size)
        return range(total)[self.rank * each : (self.rank + 1) * each]


class Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    def allocate(self, part: Slice, device: torch.device) -> torch.Tensor:
        shape = len(part.rows(self.shape[0])), *self.shape[1:]
        return torch.empty(shape, dtype=self.dtype, device=device)


Tensors = dict[str, torch.Tensor]


@dataclass
class Outline:
    """A state whose DTensors are replaced by marks. It is plain data."""

    state: dict[str, Any]
    # The sharded tensors, by their paths in the state.
    forms: dict[str, Form] = field(init=False, default_factory=dict)
    # Other paths to one of them, as with tied weights.
    aliases: dict[str, str] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        def note(path: str, mark: dict[str, Any]) -> None:
            if "shape" not in mark:
                return
            if mark[_MARK] == path:
                self.forms[path] = Form(tuple(mark["shape"]), getattr(torch, mark["dtype"]))
            else:
                self.aliases[path] = mark[_MARK]

        _replace(self.state, _is_mark, note)

    @classmethod
    def of(cls, state: dict[str, Any]) -> tuple[Outline, dict[str, DTensor]]:
        """Also returns the DTensors, by their paths."""
        tensors: dict[str, DTensor] = {}
        paths: dict[int, str] = {}

        def mark(path: str, tensor: DTensor) -> dict[str, Any]:
            path = paths.setdefault(id(tensor), path)
            tensors[path] = tensor
            if tensor.placements == (Replicate(),):
                return {_MARK: path, "whole": tensor._local_tensor.detach()}
            check_placement(path, tensor)
            return {_MARK: path, "shape": list(tensor.shape), "dtype": str(tensor.dtype)[6:]}

        return cls(_replace(state, _plain.is_sharded, mark)), tensors

    def fill(self, shards: Tensors, mesh: DeviceMesh, held: Mapping[str, DTensor]) -> Any:
        """The state, with these shards. The script's own DTensors are kept, and get them too."""
        made: dict[str, DTensor] = {}

        def make(_: str, mark: dict[str, Any]) -> DTensor:
            if (path := mark[_MARK]) in made:
                return made[path]
            if "whole" in mark:
                tensor = DTensor.from_local(mark["whole"], mesh, [Replicate()], run_check=False)
            else:
                shape = torch.Size(mark["shape"])
                stride = tuple(prod(shape[number + 1 :]) for number in range(len(shape)))
                tensor = DTensor.from_local(
                    shards[path], mesh, [Shard(0)], run_check=False, shape=shape, stride=stride
                )
            if (old := held.get(path)) is not None:
                if (old.shape, old.dtype) != (tensor.shape, tensor.dtype):
                    raise ValueError(f"its {path} is {_describe(tensor)}, not {_describe(old)}")
                old._local_tensor, old._spec, tensor = tensor._local_tensor, tensor._spec, old
            return made.setdefault(path, tensor)

        return _replace(self.state, _is_mark, make)


def check_placement(name: str, tensor: torch.Tensor) -> None:
    if not (isinstance(tensor, DTensor) and tensor.placements == (Shard(0),)):
        how = tensor.placements if isinstance(tensor, DTensor) else "whole on each worker"
        raise uncovered(f"{name} is {how}, not sharded by rows over the mesh that `build` gets")


def uncovered(what: str) -> EbbtideError:
    return EbbtideError(
        f"{what}. Only plain fully_shard(..., mesh=mesh) can be resized in place. For tensor or "
        "pipeline parallelism, replicated shards or offloading, keep the script's own checkpoints "
        "and submit it with --resize restart"
    )


def move(
    group: Group,
    forms: Mapping[str, Form],
    held: dict[Slice, Tensors],
    holders: Mapping[Slice, int],
    receivers: Mapping[Slice, int],
) -> dict[Slice, Tensors]:
    """Sends each row from its holder to its receiver, and returns this rank's slices.

    It empties `held` as it goes, so that a worker never has both its old and its new shard whole.
    """
    got: dict[Slice, Tensors] = {part: {} for part, to in receivers.items() if to == group.rank}
    pairs = [
        (target, to, source, by)
        for target, to in sorted(receivers.items())
        for source, by in sorted(holders.items() if to == group.rank else _own(holders, group))
    ]
    for bucket in _buckets(forms):
        operations = []
        for path in bucket:
            form = forms[path]
            for target, tensors in got.items():
                stays = holders.get(target) == group.rank
                tensors[path] = held[target][path] if stays else form.allocate(target, group.device)
            for target, to, source, by in pairs:
                wanted, had = target.rows(form.shape[0]), source.rows(form.shape[0])
                rows = range(max(wanted.start, had.start), min(wanted.stop, had.stop))
                if not (rows and prod(form.shape)) or (source == target and by == to):
                    continue
                if by != group.rank:
                    into = _plain.bytes_of(_part(got[target][path], wanted, rows))
                    operations.append(dist.P2POp(dist.irecv, into, by))
                elif to != group.rank:
                    out = _plain.bytes_of(_part(held[source][path], had, rows).contiguous())
                    operations.append(dist.P2POp(dist.isend, out, to))
                else:
                    out = _part(held[source][path], had, rows)
                    _part(got[target][path], wanted, rows).copy_(out)
        with group.communicating():
            for work in dist.batch_isend_irecv(operations) if operations else ():
                work.wait()
        for tensors in held.values():
            for path in bucket:
                del tensors[path]
    with group.communicating():
        group.await_device()
    return got


def _own(holders: Mapping[Slice, int], group: Group) -> list[tuple[Slice, int]]:
    return [(part, by) for part, by in holders.items() if by == group.rank]


def _part(tensor: torch.Tensor, its_rows: range, rows: range) -> torch.Tensor:
    return tensor[rows.start - its_rows.start : rows.stop - its_rows.start]


def _buckets(forms: Mapping[str, Form]) -> Iterator[list[str]]:
    bucket: list[str] = []
    room = _BUCKET_BYTES
    for path, form in sorted(forms.items()):
        size = prod(form.shape) * form.dtype.itemsize
        if bucket and size > room:
            yield bucket
            bucket, room = [], _BUCKET_BYTES
        bucket.append(path)
        room -= size
    yield bucket


def _describe(tensor: torch.Tensor) -> str:
    return f"{tuple(tensor.shape)} of {tensor.dtype}"


def _is_mark(value: object) -> bool:
    return isinstance(value, dict) and _MARK in value


def _replace(
    value: Any, chosen: Callable[[Any], bool], by: Callable[[str, Any], Any], path: str = ""
) -> Any:
    if chosen(value):
        return by(path.removeprefix("."), value)
    if isinstance(value, dict):
        entries = {key: _replace(item, chosen, by, f"{path}.{key}") for key, item in value.items()}
        return _plain.keep_metadata(value, type(value)(entries))
    if type(value) in (list, tuple):
        return type(value)(_replace(v, chosen, by, f"{path}.{n}") for n, v in enumerate(value))
    return value
