"""A DataLoader that keeps its worker processes through resizes and changes of the batch."""

from __future__ import annotations

import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ebbtide.torch._order import Order, Position, Shard

_TAKEN_OPTIONS = {"batch_sampler", "batch_size", "in_order", "sampler"}


def count_samples(dataset: Any) -> int:
    if isinstance(dataset, DataLoader):
        raise TypeError(
            "job.batches takes the dataset, not a DataLoader; pass it loader.dataset, with options "
            "such as num_workers and collate_fn as keywords"
        )
    if isinstance(dataset, IterableDataset) or not (
        hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    ):
        raise TypeError(
            f"job.batches cannot share out a {type(dataset).__name__}: a stream (IterableDataset) "
            "cannot be dealt again from a given step. Give the dataset __len__ and __getitem__, or "
            "keep your own loader and submit with --resize restart"
        )
    return len(dataset)


class Loader:
    def __init__(
        self,
        dataset: Any,
        order: Order,
        options: Mapping[str, Any],
        shield_from: signal.Signals | None,
    ) -> None:
        if taken := sorted(_TAKEN_OPTIONS & options.keys()):
            raise TypeError(
                f"job.batches chooses the samples itself and takes no {taken[0]}; "
                "use global_batch, shuffle, seed and drop_last"
            )
        options = dict(options)
        if shield_from:
            options["worker_init_fn"] = partial(_shield, shield_from, options.get("worker_init_fn"))
        self._order = order
        self._sampler = _Sampler(order)
        self._loader = DataLoader(dataset, batch_sampler=self._sampler, **options)
        self._batches: Iterator[Any] = iter(())

    def warm_up(self, rank: int, size: int) -> None:
        """Forks the loader's processes now: later they would inherit sockets and hold them open."""
        self._sampler.aim(Position(), rank, size)
        self._batches = iter(self._loader)

    def load(self, at: Position, rank: int, size: int) -> tuple[Any, Shard]:
        wanted = self._order.shard(at, rank, size)
        ordered = self._sampler.ordered
        if not ordered or ordered[0] != wanted:
            stale = len(ordered)
            self._sampler.aim(at, rank, size)
            for _ in range(stale):
                next(self._batches)
                ordered.popleft()
        try:
            batch = next(self._batches)
        except StopIteration:
            # The prefetcher had reached the end before it was called back.
            self._batches = iter(self._loader)
            batch = next(self._batches)
        ordered.popleft()
        return batch, wanted

    def close(self) -> None:
        self._batches = iter(())
        del self._loader


class _Sampler:
    """Orders one rank's shards from a position on, and can be aimed elsewhere in mid-iteration."""

    def __init__(self, order: Order) -> None:
        self._order = order
        # What the DataLoader has been told to fetch and has not yet handed over.
        self.ordered: deque[Shard] = deque()
        self.aim(Position(), 0, 1)

    def aim(self, at: Position, rank: int, size: int) -> None:
        self._at, self._rank, self._size = at, rank, size

    def __iter__(self) -> Iterator[list[int]]:
        while not self._order.is_done(self._at):
            shard = self._order.shard(self._at, self._rank, self._size)
            self._at = self._order.after(self._at)
            self.ordered.append(shard)
            yield self._order.indices(shard)


def _shield(stop: signal.Signals, then: Callable[[int], None] | None, worker: int) -> None:
    """Keeps a loader process alive through a stop signal sent to the whole process group."""
    parent = os.getppid()

    def obey_only_the_parent() -> None:
        while signal.sigwaitinfo({stop}).si_pid != parent:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {stop})
    threading.Thread(target=obey_only_the_parent, daemon=True).start()
    if then:
        then(worker)
