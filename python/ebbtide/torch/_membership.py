"""Follows the generations that the manager publishes, and forms their groups."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from ebbtide import _api, _fields
from ebbtide._log import log
from ebbtide._stop import StopNotice
from ebbtide.errors import EbbtideError, ManagerAwayError, RefusedError
from ebbtide.torch._group import Group, PeerLostError
from ebbtide.torch._store import ManagerStore
from ebbtide.torch._watchdog import Watchdog

_RETRY_S = 0.5
_POLL_S = 0.1
_ASK_EVERY_S = 2.0


@dataclass(frozen=True)
class Generation:
    number: int
    members: tuple[int, ...]


class Membership:
    def __init__(
        self,
        manager: _api.Training,
        worker: int,
        stop: StopNotice,
        timeout: timedelta,
        frozen_after: float,
    ) -> None:
        self.worker = worker
        self.newest: Generation | None = None
        # The generation that this worker trains in or is forming, and its group once it has one.
        self.current: Generation | None = None
        self.group: Group | None = None
        self._manager = manager
        self._stop = stop
        self._timeout = timeout
        self._frozen_after = frozen_after
        self._watchdog = Watchdog(manager, self, frozen_after, timeout.total_seconds())
        self._changed = threading.Condition()
        self._refusal: RefusedError | None = None
        self._follower: threading.Thread | None = None
        self._connected = False
        self._closed = False
        self._last_broken = 0

    @property
    def successor_known(self) -> bool:
        """Whether to switch. A group can only form through the manager, so not while it is away."""
        return self._connected and self.newest != self.current

    def join(self, max_ranks: int) -> None:
        """Says that this worker is ready to train, unless it has said so."""
        if self._follower is None:
            self._follower = threading.Thread(
                target=self._follow, args=(max_ranks,), name="ebbtide-generations", daemon=True
            )
            self._follower.start()
            self._watchdog.start()

    def close(self) -> None:
        self._closed = True
        self._watchdog.close()

    def await_generation(self, after: int, step_time: float) -> Generation | None:
        """The newest one, once it is later than `after`, or None if told to stop first."""
        # Peers notice a failure only at their next collective, which may be a step away.
        timeout = self._frozen_after + 2 * step_time
        ask_at, times_heard = 0.0, 0
        while not self._stop.received:
            with self._changed:
                if self._changed.wait_for(lambda: self._newest_number() > after, _POLL_S):
                    return self.newest
            if self._refusal:
                raise self._refusal
            if self.current and self.current.number == after and time.monotonic() > ask_at:
                ask_at = time.monotonic() + _ASK_EVERY_S
                times_heard = times_heard + 1 if self.give_up(after, timeout) else 0
            if times_heard * _ASK_EVERY_S > 3 * timeout:
                raise EbbtideError(
                    "another worker has left the training loop without this one. All must `break` "
                    "in the same step; job.mean gives all the same number to decide by"
                )
        return None

    def form(
        self, generation: Generation, device: torch.device, on_stuck: Callable[[], None]
    ) -> Group:
        self.current, self.group = generation, None
        number, size = generation.number, len(generation.members)
        rank = generation.members.index(self.worker)
        deadline = time.monotonic() + self._timeout.total_seconds()

        def give_up() -> bool:
            overdue = self.group is None and time.monotonic() > deadline
            return overdue or self._stop.received or self._newest_number() > number

        store = ManagerStore(self._manager, number, give_up)
        try:
            _meet(store, rank, size)
        except RuntimeError as error:
            raise PeerLostError(str(error)) from error
        self.group = Group.connect(store, number, rank, size, device, self._timeout)
        self._abort_if_broken()
        self.group.connect_devices(on_stuck)
        return self.group

    def give_up(self, generation: int, timeout: float) -> bool:
        """Asks for a successor without the members that do not ask too. False if unheard."""
        self._note_broken(generation)
        request = _api.RegroupRequest(
            worker=self.worker, generation=generation, patience=_fields.duration(timeout)
        )
        try:
            self._manager.Regroup(request)
        except (ManagerAwayError, RefusedError):
            return False
        return True

    def _newest_number(self) -> int:
        return self.newest.number if self.newest else 0

    def _note_broken(self, generation: int) -> None:
        self._last_broken = max(self._last_broken, generation)
        self._abort_if_broken()

    def _abort_if_broken(self) -> None:
        if not self._closed and (group := self.group) and group.generation <= self._last_broken:
            group.abort()

    def _follow(self, max_ranks: int) -> None:
        while not self._closed:
            try:
                # Once training is under way, its reports tell the limit.
                limit = 0 if self.current else max_ranks
                request = _api.JoinRequest(worker=self.worker, most_ranks=limit)
                for update in self._manager.Join(request):
                    with self._changed:
                        self._connected, self._refusal = True, None
                        if update.number > self._newest_number():
                            self.newest = Generation(update.number, tuple(update.members))
                        self._changed.notify_all()
                    self._note_broken(update.broken)
            except ManagerAwayError as error:
                log.debug("%s", error)
            except RefusedError as error:
                self._refusal = error
            self._connected = False
            time.sleep(_RETRY_S)


def meet_again(
    manager: _api.Training,
    worker: int,
    members: tuple[int, ...],
    meeting: int,
    device: torch.device,
    timeout: timedelta,
) -> Group:
    """A group for a later training of the job, which is resized in place no more by then."""
    deadline = time.monotonic() + timeout.total_seconds()
    rank, size = members.index(worker), len(members)
    while time.monotonic() < deadline:
        with suppress(ManagerAwayError, dist.DistStoreError):
            with closing(manager.Join(_api.JoinRequest(worker=worker))) as generations:
                number = next(generations).number
            prefix = f"meeting{meeting}/"
            store = ManagerStore(manager, number, lambda: time.monotonic() > deadline, prefix)
            _meet(store, rank, size)
            group = Group.connect(store, number, rank, size, device, timeout, replaceable=False)
            group.connect_devices(lambda: None)
            return group
        time.sleep(_RETRY_S)
    raise EbbtideError(
        "the other workers did not come to this training; all must run the same ones"
    )


def _meet(store: ManagerStore, rank: int, size: int) -> None:
    """gloo's own wait for a peer cannot be interrupted, so workers meet before they connect."""
    store.set(f"present/{rank}", b"")
    if rank == 0:
        store.wait([f"present/{peer}" for peer in range(1, size)])
        store.set("all-present", b"")
    else:
        store.wait(["all-present"])
