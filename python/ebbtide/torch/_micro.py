"""Takes one step in several passes, so that memory does not limit how far a job can shrink."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
import torch

from ebbtide.torch._order import Shard
from ebbtide.torch.model import Replica


def accumulate(batch: Any, shard: Shard, size: int, replicas: Sequence[Replica]) -> Iterator[Any]:
    """Yields the parts of `batch`, and weights the gradient of each by its number of samples.

    `backward` adds the gradient of a part's mean loss, unweighted. So the sum so far is instead
    brought into units of the coming part, and out of them again when the workers add up.
    """
    samples = unit = shard.stop - shard.start
    try:
        for start in range(0, samples, size):
            count = min(size, samples - start)
            for replica in replicas:
                replica.scale_gradients(unit / count)
                replica.weight = shard.weight * count / samples
                replica.accumulating = start + count < samples
            unit = count
            yield batch if count == samples else cut(batch, samples, slice(start, start + count))
    finally:
        for replica in replicas:
            replica.weight, replica.accumulating = shard.weight, False


def cut(batch: Any, samples: int, part: slice) -> Any:
    """The `part` of each field of a batch that holds `samples` samples."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        if batch.ndim == 0:
            return batch
        if len(batch) != samples:
            raise ValueError(
                f"job.micro_batches cuts along the first dimension, but a field of shape "
                f"{tuple(batch.shape)} is in a batch of {samples} samples; put the samples first"
            )
        return batch[part]
    if isinstance(batch, Mapping):
        # A copy keeps the class, such as a tokenizer's BatchEncoding.
        fields: Any = copy(batch)
        fields.update({key: cut(field, samples, part) for key, field in batch.items()})
        return fields
    if isinstance(batch, list | tuple):
        if len(batch) == samples and not any(_holds(field, samples) for field in batch):
            return batch[part]
        parts = [cut(field, samples, part) for field in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    return batch


def _holds(field: Any, samples: int) -> bool:
    """Whether `field` is a column of the batch, as opposed to one sample's entry in a column."""
    if isinstance(field, torch.Tensor | np.ndarray):
        return field.shape[:1] == (samples,)
    if isinstance(field, Mapping):
        return any(_holds(inner, samples) for inner in field.values())
    return isinstance(field, list | tuple) and len(field) == samples
