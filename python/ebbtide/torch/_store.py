"""The manager's key-value service, as the store through which PyTorch's workers meet."""

from __future__ import annotations

import time
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from ebbtide import _api
from ebbtide._connection import ReplacedError
from ebbtide.errors import ManagerAwayError

_WAIT_SLICE_S = 2.0
_RETRY_S = 0.2

T = TypeVar("T")


class ManagerStore(Store):
    """One generation's keys. A call fails once it is replaced, and waits for an absent manager."""

    def __init__(
        self, manager: _api.Training, generation: int, give_up: Callable[[], bool], prefix: str = ""
    ) -> None:
        super().__init__()
        self._manager = manager
        self._generation = generation
        self._give_up = give_up
        self._prefix = prefix

    def set(self, key: str, value: str | bytes) -> None:
        data = value.encode() if isinstance(value, str) else value
        request = _api.StoreSetRequest(
            generation=self._generation, key=self._prefix + key, value=data
        )
        self._retry(lambda: self._manager.StoreSet(request))

    def get(self, key: str) -> bytes:
        request = _api.StoreGetRequest(
            generation=self._generation, key=self._prefix + key, wait=True
        )
        return self._retry(lambda: self._manager.StoreGet(request, timeout=_WAIT_SLICE_S)).value

    def add(self, key: str, value: int) -> int:
        request = _api.StoreAddRequest(
            generation=self._generation, key=self._prefix + key, amount=value
        )
        return self._retry(lambda: self._manager.StoreAdd(request)).sum

    def check(self, keys: list[str]) -> bool:
        return all(map(self._has, keys))

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        """Only `give_up` limits it, since a peer may be in a step that outlasts `timeout`."""
        for key in keys:
            self.get(key)

    def clone(self) -> ManagerStore:
        return self

    def _has(self, key: str) -> bool:
        request = _api.StoreGetRequest(generation=self._generation, key=self._prefix + key)
        return self._retry(lambda: self._manager.StoreGet(request)).HasField("value")

    def _retry(self, call: Callable[[], T]) -> T:
        while not self._give_up():
            try:
                return call()
            except ReplacedError:
                break
            except ManagerAwayError:
                time.sleep(_RETRY_S)
        raise dist.DistStoreError(f"generation {self._generation} was given up")
