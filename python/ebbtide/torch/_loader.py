"""A DataLoader that keeps its worker processes through resizes and changes of the batch."""

from __future__ import annotations

import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from ebbtide.torch import _fingerprint
from ebbtide.torch._fetch import Fetcher, Probe, Request
from ebbtide.torch._fingerprint import Fingerprint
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
        self, dataset: Any, options: Mapping[str, Any], shield_from: signal.Signals | None
    ) -> None:
        if taken := sorted(_TAKEN_OPTIONS & options.keys()):
            raise TypeError(
                f"job.batches chooses the samples itself and takes no {taken[0]}; "
                "use global_batch, shuffle, seed and drop_last"
            )
        options = dict(options)
        fetcher: Any = Fetcher(dataset, options.pop("collate_fn", None) or default_collate)
        options["worker_init_fn"] = partial(_begin, shield_from, options.get("worker_init_fn"))
        # Otherwise the DataLoader draws from the script's generator.
        options.setdefault("generator", torch.Generator())
        self._sampler = _Sampler(Probe(_fingerprint.spread(range(len(dataset)))))
        self._loader = DataLoader(
            fetcher, batch_size=None, sampler=self._sampler, collate_fn=_as_it_is, **options
        )
        self._batches: Iterator[Any] = iter(())

    def start(self) -> Fingerprint:
        """Forks the loader's processes now: later they would inherit sockets and hold them open."""
        self._batches = iter(self._loader)
        fingerprint: Fingerprint = self._next()
        return fingerprint

    def load(self, order: Order, at: Position, rank: int, size: int) -> tuple[Any, Shard]:
        wanted, sampler = order.shard(at, rank, size), self._sampler
        if not sampler.ordered or sampler.ordered[0] != wanted or sampler.order is not order:
            sampler.order, sampler.at, sampler.rank, sampler.size = order, at, rank, size
            for _ in range(len(sampler.ordered)):
                self._next()
        return self._next(), wanted

    def close(self) -> None:
        self._batches = iter(())
        del self._loader

    def _next(self) -> Any:
        batch = next(self._batches)
        self._sampler.ordered.popleft()
        return batch


class _Sampler:
    """Orders one rank's shards from a position on, and can be aimed elsewhere in mid-iteration."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self.order: Order | None = None
        self.at, self.rank, self.size = Position(), 0, 1
        # What the DataLoader has been told to fetch and has not yet handed over.
        self.ordered: deque[Shard | None] = deque()

    def __iter__(self) -> Iterator[Request | Probe | None]:
        self.ordered.append(None)
        yield self._probe
        while True:
            # It never ends, since a step may have to be taken again.
            if (order := self.order) is None or order.is_done(self.at):
                self.ordered.append(None)
                yield None
                continue
            shard = order.shard(self.at, self.rank, self.size)
            self.at = order.after(self.at)
            self.ordered.append(shard)
            yield Request(order.indices(shard), (order.entropy, shard.epoch), shard.start)


def _as_it_is(batch: Any) -> Any:
    return batch


def _begin(stop: signal.Signals | None, then: Callable[[int], None] | None, worker: int) -> None:
    """Runs first in each of the loader's processes."""
    if stop:
        _shield(stop)
    # The script's own code expects to find its dataset there.
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if then:
        then(worker)


def _shield(stop: signal.Signals) -> None:
    """Keeps a loader process alive through a stop signal sent to the whole process group."""
    parent = os.getppid()

    def obey_only_the_parent() -> None:
        while signal.sigwaitinfo({stop}).si_pid != parent:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {stop})
    threading.Thread(target=obey_only_the_parent, daemon=True).start()
