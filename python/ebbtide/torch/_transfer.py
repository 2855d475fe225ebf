"""Sends descriptions and state between the members of a group. Nothing is pickled."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from ebbtide.torch import _plain
from ebbtide.torch._group import Group

# Small tensors travel together, in buckets that are also all the device memory this needs.
_BUCKET_BYTES = 4 << 20


def exchange(group: Group, mine: Any) -> list[Any]:
    """Every member's JSON value, by rank."""
    with group.communicating():
        return gather(mine)


def gather(mine: Any, among: dist.ProcessGroup | None = None) -> list[Any]:
    """As `exchange`, in any group that has gloo. It takes one round if all values are empty."""
    text = json.dumps(mine).encode()
    if (size := dist.get_world_size(among)) == 1:
        return [json.loads(text)]
    longest = torch.tensor([len(text) if mine else 0], device="cpu")
    dist.all_reduce(longest, dist.ReduceOp.MAX, among)
    if not longest:
        return [mine] * size
    padded = _as_tensor(text.ljust(int(longest) + len("false")))
    texts = [torch.empty_like(padded) for _ in range(size)]
    dist.all_gather(texts, padded, among)
    return [json.loads(text.numpy().tobytes()) for text in texts]


def send(group: Group, state: Any) -> None:
    """The other members must call `receive`."""
    outline, tensors = _plain.encode(state)
    with group.communicating():
        dist.broadcast(torch.tensor([len(outline)], device="cpu"), group.rank)
        dist.broadcast(_as_tensor(outline), group.rank)
    for bucket in _buckets(tensors):
        parts = [_plain.bytes_of(tensor.contiguous().to(group.device)) for tensor in bucket]
        with group.communicating():
            dist.broadcast(parts[0] if len(parts) == 1 else torch.cat(parts), group.rank)
            group.await_device()


def receive(group: Group, sender: int) -> Any:
    """The state arrives in host memory, so that a transfer that fails has changed nothing."""
    with group.communicating():
        length = torch.tensor([0], device="cpu")
        dist.broadcast(length, sender)
        outline = torch.empty(int(length), dtype=torch.uint8, device="cpu")
        dist.broadcast(outline, sender)
    state, tensors = _plain.decode(outline.numpy().tobytes())
    for bucket in _buckets(tensors):
        parts = [_plain.bytes_of(tensor) for tensor in bucket]
        lengths = [len(part) for part in parts]
        direct = len(parts) == 1 and group.device.type == "cpu"
        whole = parts[0] if direct else parts[0].new_empty(sum(lengths), device=group.device)
        with group.communicating():
            dist.broadcast(whole, sender)
            group.await_device()
        if not direct:
            for part, received in zip(parts, whole.cpu().split(lengths), strict=True):
                part.copy_(received)
    return state


def _buckets(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    bucket: list[torch.Tensor] = []
    room = _BUCKET_BYTES
    for tensor in tensors:
        if bucket and tensor.nbytes > room:
            yield bucket
            bucket, room = [], _BUCKET_BYTES
        if tensor.nbytes:
            bucket.append(tensor)
            room -= tensor.nbytes
    if bucket:
        yield bucket


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
