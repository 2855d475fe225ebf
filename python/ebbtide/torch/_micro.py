"""Cuts a collated batch into micro-batches, so that memory does not limit how far a job shrinks."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from copy import copy
from dataclasses import fields, is_dataclass
from enum import Enum
from numbers import Number
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

_SHARED = (Number, str, bytes, type(None), Enum, PathLike, np.generic, torch.dtype, torch.device)


class _AmbiguousError(Exception):
    pass


def split(batch: Any, samples: int, size: int, *, by_default: bool) -> list[tuple[Any, int]]:
    """The parts and their samples. `by_default` says that `default_collate` made the batch."""
    # Even a batch that fits is looked at, so that it is refused now and not after a shrink.
    try:
        cutters = [_Cutter(samples, start, size, by_default) for start in range(0, samples, size)]
        parts = [(cutter.cut_whole(batch), cutter.count) for cutter in cutters]
    except _AmbiguousError:
        # It takes more memory uncut, but gives the same result.
        return [(batch, samples)]
    return parts if len(parts) > 1 else [(batch, samples)]


class _Cutter:
    def __init__(self, samples: int, start: int, size: int, by_default: bool) -> None:
        self.count = min(size, samples - start)
        self._samples = samples
        self._part = slice(start, start + self.count)
        self._by_default = by_default
        self._has_cut = False

    def cut_whole(self, batch: Any) -> Any:
        part = self._cut(batch)
        if not self._has_cut:
            raise ValueError(
                f"job.micro_batches finds nothing in this {type(batch).__name__} that has an entry "
                f"for each of its {self._samples} samples; give it the batch as the loop yields it"
            )
        return part

    def _cut(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor | np.ndarray):
            if value.ndim and len(value) != self._samples:
                raise ValueError(
                    f"job.micro_batches cuts along the first dimension, but a field of shape "
                    f"{tuple(value.shape)} is in a batch of {self._samples} samples; put the "
                    "samples first"
                )
            return self._slice(value) if value.ndim else value
        if isinstance(value, _SHARED):
            return value
        if isinstance(value, Mapping):
            entries = {key: self._cut(field) for key, field in value.items()}
            if not isinstance(value, MutableMapping):
                return entries
            # A copy keeps the class, such as a tokenizer's BatchEncoding.
            mapping = copy(value)
            for key, field in entries.items():
                mapping[key] = field
            return mapping
        if isinstance(value, list | tuple) and not isinstance(value, PackedSequence):
            return self._cut_sequence(value)
        if names := _attributes(value):
            record = copy(value)
            for name in names:
                object.__setattr__(record, name, self._cut(getattr(value, name)))
            return record
        raise ValueError(
            f"job.micro_batches cannot cut a {type(value).__name__}; collate into tensors, lists, "
            "dicts or dataclasses, and make it from each micro-batch"
        )

    def _cut_sequence(self, values: list[Any] | tuple[Any, ...]) -> Any:
        """A list holds either the batch's columns, or one entry for each sample."""
        if hasattr(values, "_fields"):
            return type(values)(*map(self._cut, values))
        if len(values) == self._samples:
            columns = list(map(self._may_be_column, values))
            if not any(columns):
                return self._slice(values)
            if not (self._by_default and all(columns)):
                # Such as [x, y] of two samples. Tensors of unequal lengths cannot all be columns.
                if any(getattr(v, "ndim", 0) and len(v) != self._samples for v in values):
                    return self._slice(values)
                raise _AmbiguousError
        return type(values)(map(self._cut, values))

    def _may_be_column(self, value: Any) -> bool:
        if isinstance(value, torch.Tensor | np.ndarray):
            return value.shape[:1] == (self._samples,)
        if isinstance(value, list | tuple) and len(value) == self._samples:
            return True
        if isinstance(value, Mapping):
            value = list(value.values())
        elif not isinstance(value, (list, tuple, *_SHARED)):
            value = [getattr(value, name) for name in _attributes(value) if is_dataclass(value)]
        return isinstance(value, list | tuple) and any(map(self._may_be_column, value))

    def _slice(self, column: Any) -> Any:
        self._has_cut = True
        return column[self._part]


def _attributes(value: Any) -> list[str]:
    if is_dataclass(value):
        return [field.name for field in fields(value)]
    return [] if callable(value) else list(getattr(value, "__dict__", ()))
