"""Tells the manager about progress from a thread of its own, so that no step waits for a call."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ebbtide import _fields
from ebbtide._log import log
from ebbtide.errors import ManagerAwayError, RefusedError

if TYPE_CHECKING:
    from ebbtide._connection import Connection

_INTERVAL_S = 2.0
_PATIENCE_AT_EXIT_S = 5.0


class Reporter:
    """Keeps only the latest of each fact, and offers it until the manager has taken it."""

    def __init__(self, manager: Connection, worker: int) -> None:
        self._manager = manager
        self._lock = threading.Lock()
        self._facts: dict[str, object] = {"worker": worker}
        self._news = False
        self._pause: float | None = None
        self._timed_steps = 0
        self._timed_seconds = 0.0
        self._sizes: dict[str, int] | None = None
        self._due = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="ebbtide-reporter", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def advanced(self, step: int, steps: int = 0, seconds: float = 0.0) -> None:
        """The job has come to `step`; the last `steps` of them took `seconds` in all."""
        with self._lock:
            self._facts["step"] = step
            self._timed_steps += steps
            self._timed_seconds += seconds
            self._news = True

    def expects(self, total_steps: int, batch: int, later_batches: Mapping[int, int]) -> None:
        phases = [{"from_step": step, "batch": size} for step, size in later_batches.items()]
        with self._lock:
            if batch != self._facts.get("batch"):
                self._timed_steps, self._timed_seconds = 0, 0.0
            self._facts.update(total_steps=total_steps, batch=batch, phases=phases)

    def limit_ranks(self, most: int) -> None:
        with self._lock:
            self._facts["most_ranks"] = most

    def formed(self, generation: int, pause: float | None) -> None:
        with self._lock:
            self._facts["generation"] = generation
            self._pause = pause
            self._timed_steps, self._timed_seconds = 0, 0.0
        self._announce()

    def finished(self, generation: int = 0) -> None:
        self._announce(finished=True, generation=generation)

    def request_resize(self, sizes: dict[str, int]) -> None:
        with self._lock:
            self._sizes = sizes
        self._due.set()

    def close(self) -> None:
        """Makes one last attempt at what is unsent."""
        atexit.unregister(self.close)
        self._closing = True
        self._due.set()
        self._thread.join(_PATIENCE_AT_EXIT_S)

    def _announce(self, **facts: object) -> None:
        with self._lock:
            self._facts.update(facts)
            self._news = True
        self._due.set()

    def _run(self) -> None:
        last_round = False
        complaint = ""
        while not last_round:
            self._due.wait(_INTERVAL_S)
            self._due.clear()
            last_round = self._closing
            try:
                self._send_sizes()
                self._send_report()
            except ManagerAwayError as error:
                log.debug("%s", error)
            except RefusedError as error:
                if str(error) != complaint:
                    complaint = str(error)
                    log.warning("the manager refused a report: %s", error)

    def _send_sizes(self) -> None:
        if (sizes := self._sizes) is None:
            return
        try:
            self._manager.call("RequestResize", sizes=sizes)
        except RefusedError as error:
            log.warning("the range %d..%d was refused: %s", sizes["min"], sizes["max"], error)
        with self._lock:
            if self._sizes is sizes:
                self._sizes = None

    def _send_report(self) -> None:
        with self._lock:
            if not self._news:
                return
            report = dict(self._facts)
            if self._timed_steps:
                report["step_time"] = _fields.duration(self._timed_seconds / self._timed_steps)
            if self._pause is not None:
                report["pause"] = _fields.duration(self._pause)
            self._news, self._pause = False, None
            self._timed_steps, self._timed_seconds = 0, 0.0
        try:
            self._manager.call("Report", timeout=10, **report)
        except (ManagerAwayError, RefusedError):
            # The timings are only samples, but the manager waits to hear of a new generation.
            self._news = True
            raise
