"""State as plain data: what `torch.load` opens by default, and what can be sent without pickle."""

from __future__ import annotations

import json
import sys
from collections import Counter, OrderedDict, namedtuple
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

_SCALARS = (bool, int, float, str, bytes, type(None))
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
# The one key of a dict that stands for a NumPy array, which `torch.load` would refuse.
_ARRAY = "numpy.ndarray"
_PATH = "pathlib.Path"
_NAMED_TUPLE = "collections.namedtuple"


def simplify(value: Any, each: Callable[[torch.Tensor], torch.Tensor], path: str = "") -> Any:
    """Copies all of `value` but its tensors, which go through `each`."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        # A resize gives a DTensor its new shard in place.
        return each(value if is_sharded(value) else value.detach())
    if isinstance(value, np.generic):
        return simplify(value.item(), each, path)
    if isinstance(value, np.ndarray):
        return {_ARRAY: each(torch.from_numpy(value.copy()))}
    if isinstance(value, Path):
        return {_PATH: str(value)}
    if isinstance(value, Mapping):
        entries = {
            _as_key(key, path): simplify(item, each, f"{path}[{key!r}]")
            for key, item in value.items()
        }
        return keep_metadata(value, _MAPPINGS.get(type(value).__name__, dict)(entries))
    if isinstance(value, set):
        return {_as_key(item, path) for item in value}
    if is_named_tuple(value):
        kind, items = type(value), simplify(list(value), each, path)
        return {_NAMED_TUPLE: [kind.__module__, kind.__name__, " ".join(kind._fields), items]}
    if isinstance(value, list | tuple):
        items = [simplify(item, each, path) for item in value]
        return items if isinstance(value, list) else tuple(items)
    raise TypeError(
        f"the state of {path} holds a {type(value).__name__}, which only pickle could send; keep "
        "only dense tensors, arrays, numbers and text there, in dicts, lists and tuples"
    )


def _as_key(key: Any, path: str) -> Any:
    if isinstance(key, tuple):
        return tuple(_as_key(part, path) for part in key)
    return simplify(key, lambda tensor: tensor, path)


def is_named_tuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_make")


def is_dense(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.dtype.kind in "biuf" and value.flags.writeable
    return (
        type(value) in (torch.Tensor, nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_nested or value.is_quantized)
    )


def is_sharded(value: object) -> bool:
    # By name, because importing the class takes a second.
    return type(value).__name__ == "DTensor"


def is_plain(value: Any) -> bool:
    try:
        simplify(value, lambda tensor: tensor)
    except TypeError:
        return False
    return True


def revive(value: Any) -> Any:
    """Gives simplified state its NumPy arrays, paths and tuples' names back."""
    if isinstance(value, dict):
        if value.keys() == {_ARRAY}:
            return value[_ARRAY].numpy()
        if value.keys() == {_PATH}:
            return Path(value[_PATH])
        if value.keys() == {_NAMED_TUPLE}:
            *description, items = value[_NAMED_TUPLE]
            return _tuple_class(*description)._make(map(revive, items))
        entries = {key: revive(item) for key, item in value.items()}
        return keep_metadata(value, type(value)(entries))
    if type(value) in (list, tuple):
        return type(value)(map(revive, value))
    return value


@cache
def _tuple_class(module: str, name: str, fields: str) -> Any:
    """Nothing is imported for it. A function's own class cannot be reached, so one stands in."""
    own = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    is_tuple = isinstance(own, type) and issubclass(own, tuple)
    if is_tuple and getattr(own, "_fields", None) == tuple(fields.split()):
        return own
    return namedtuple(name, fields, rename=True)


def encode(state: Any) -> tuple[bytes, list[torch.Tensor]]:
    """Splits simplified state into JSON that outlines it, and its tensors."""
    tensors: list[torch.Tensor] = []

    def outline(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            return ["tensor", str(value.dtype).removeprefix("torch."), list(value.shape)]
        if isinstance(value, bytes):
            return ["bytes", value.hex()]
        if isinstance(value, dict):
            entries = [[outline(key), outline(item)] for key, item in value.items()]
            return [type(value).__name__, entries, getattr(value, "_metadata", None)]
        if isinstance(value, list | tuple | set):
            return [type(value).__name__, [outline(item) for item in value]]
        return value

    return json.dumps(outline(state)).encode(), tensors


def decode(outline: bytes) -> tuple[Any, list[torch.Tensor]]:
    """The state that `encode` outlined, and its tensors, which the caller has yet to fill."""
    tensors: list[torch.Tensor] = []

    def build(node: Any) -> Any:
        match node:
            case ["tensor", dtype, shape]:
                tensors.append(torch.empty(shape, dtype=getattr(torch, dtype), device="cpu"))
                return tensors[-1]
            case ["bytes", digits]:
                return bytes.fromhex(digits)
            case [kind, items]:
                return _SEQUENCES[kind](map(build, items))
            case [kind, entries, metadata]:
                mapping = _MAPPINGS[kind]({build(key): build(item) for key, item in entries})
                if metadata is not None:
                    mapping._metadata = metadata
                return mapping
        return node

    return build(json.loads(outline)), tensors


def to_text(state: Any) -> str:
    """For small state. Raises `TypeError` if it is not plain data."""
    outline, tensors = encode(simplify(state, lambda tensor: tensor.cpu().contiguous()))
    return "\n".join([outline.decode(), *(bytes_of(t).numpy().tobytes().hex() for t in tensors)])


def from_text(text: str) -> Any:
    outline, *contents = text.split("\n")
    state, tensors = decode(outline.encode())
    for tensor, digits in zip(tensors, contents, strict=True):
        bytes_of(tensor).numpy()[:] = np.frombuffer(bytes.fromhex(digits), np.uint8)
    return revive(state)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    # A tensor of one element counts as contiguous whatever its stride, but cannot be viewed so.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple | set):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def keep_metadata(original: Any, copy: Any) -> Any:
    # A module's state_dict carries the versions of its layers in an attribute.
    if isinstance(copy, OrderedDict) and hasattr(original, "_metadata"):
        vars(copy)["_metadata"] = original._metadata
    return copy
