"""Tells whether two processes hold the same data, from a few samples.

It must never take the same data for different. So it leaves out what varies between two loads of
one sample, forgives rounding, and wants more than a few samples to differ.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, TypedDict

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

_PROBES = 16
_MAX_VALUES = 4096
_MAX_FIELDS = 32
_MAX_DEPTH = 4
_TOLERANCE = 1e-4

# A projection of a field's values, and their norm.
Summary = list[float]


class Fingerprint(TypedDict):
    # A checksum of the indices, if the dataset is made of Subsets.
    split: int
    samples: list[dict[str, Summary]]


def spread(keys: Sequence[Any]) -> list[Any]:
    """The keys of the samples to look at."""
    count = min(len(keys), _PROBES)
    return [keys[number * len(keys) // count] for number in range(count)]


def take(dataset: object, load: Callable[[], Sequence[Any]]) -> Fingerprint:
    """`load` gives the samples, with every generator that it knows of seeded alike each time."""
    first, second = ([dict(islice(_fields(s, ""), _MAX_FIELDS)) for s in load()] for _ in range(2))
    varying = {
        name
        for one, other in zip(first, second, strict=True)
        for name in one.keys() | other.keys()
        if one.get(name) != other.get(name)
    }
    samples = [{name: sample[name] for name in sample.keys() - varying} for sample in first]
    return {"split": _split(dataset), "samples": samples}


def differ(one: Fingerprint, other: Fingerprint) -> bool:
    unlike = sum(
        any(
            abs(a[name][0] - b[name][0]) > _TOLERANCE * max(a[name][1], b[name][1])
            for name in a.keys() & b.keys()
        )
        for a, b in zip(one["samples"], other["samples"], strict=False)
    )
    return one["split"] != other["split"] or unlike > len(one["samples"]) / 4


def _split(dataset: object, checksum: int = 0) -> int:
    if isinstance(dataset, Subset):
        indices = np.asarray(dataset.indices, dtype="<i8")
        return _split(dataset.dataset, zlib.crc32(indices.tobytes(), checksum))
    for part in dataset.datasets if isinstance(dataset, ConcatDataset) else ():
        checksum = _split(part, checksum)
    return checksum


def _fields(value: Any, path: str) -> Iterator[tuple[str, Summary]]:
    if isinstance(value, str):
        # A file's folder may be one that each node has for itself.
        value = value.rpartition("/")[2].encode(errors="replace")
    if isinstance(value, bytes):
        yield path, [float(zlib.crc32(value)), 0.0]
    elif isinstance(value, torch.Tensor):
        if value.layout == torch.strided and not (value.is_complex() or value.is_nested):
            yield path, _summarize(_thin(value.detach().flatten()).cpu().double().numpy())
    elif hasattr(value, "__array_interface__") or _is_numbers(value):
        if (array := np.asarray(value)).dtype.kind in "biuf":
            yield path, _summarize(_thin(array.ravel()))
    elif path.count("/") < _MAX_DEPTH:
        if isinstance(value, list | tuple):
            value = dict(enumerate(value[:_MAX_FIELDS]))
        entries = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for key, entry in entries.items():
            yield from _fields(entry, f"{path}/{key}")


def _is_numbers(value: object) -> bool:
    return all(isinstance(v, int | float) for v in (value if type(value) is list else [value]))


def _thin(values: Any) -> Any:
    return values[:: len(values) // _MAX_VALUES + 1]


def _summarize(array: Any) -> Summary:
    values = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
    weights = np.cos(np.arange(len(values)) ** 2)
    return [float((values * weights).sum()), float(np.sqrt(np.square(values).sum()))]
