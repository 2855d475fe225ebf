"""The manager's key-value service, as the store through which PyTorch's workers meet."""

from __future__ import annotations

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from ebbtide._connection import Connection, ReplacedError
from ebbtide.errors import ManagerAwayError

_WAIT_SLICE_S = 2.0
_RETRY_S = 0.2


class ManagerStore(Store):
    """One generation's keys. A call fails once it is replaced, and waits for an absent manager."""

    def __init__(self, manager: Connection, generation: int, give_up: Callable[[], bool]) -> None:
        super().__init__()
        self._manager = manager
        self._generation = generation
        self._give_up = give_up

    def set(self, key: str, value: str | bytes) -> None:
        self._call("StoreSet", key=key, value=value.encode() if isinstance(value, str) else value)

    def get(self, key: str) -> bytes:
        return bytes(self._call("StoreGet", key=key, wait=True, timeout=_WAIT_SLICE_S).value)

    def add(self, key: str, value: int) -> int:
        return int(self._call("StoreAdd", key=key, amount=value).sum)

    def check(self, keys: list[str]) -> bool:
        return all(self._call("StoreGet", key=key).HasField("value") for key in keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        """Only `give_up` limits it, since a peer may be in a step that outlasts `timeout`."""
        for key in keys:
            self.get(key)

    def clone(self) -> ManagerStore:
        return self

    def _call(self, method: str, **request: Any) -> Any:
        while not self._give_up():
            try:
                return self._manager.call(method, generation=self._generation, **request)
            except ReplacedError:
                break
            except ManagerAwayError:
                time.sleep(_RETRY_S)
        raise dist.DistStoreError(f"generation {self._generation} was given up")
