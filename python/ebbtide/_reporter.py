"""Tells the manager about progress from a thread of its own, so that no step waits for a call."""

from __future__ import annotations

import atexit
import sys
import threading
from collections.abc import Mapping

from ebbtide import _api, _fields
from ebbtide._log import log
from ebbtide.errors import ManagerAwayError, RefusedError

_INTERVAL_S = 2.0
_EXIT_TIMEOUT_S = 5.0


class Reporter:
    """Keeps only the latest of each fact, and offers it until the manager has taken it."""

    def __init__(self, manager: _api.Training, worker: int) -> None:
        self._manager = manager
        self._lock = threading.Lock()
        # Only numbers go in here: protobuf frees what a field held only with the whole message.
        self._facts = _api.ReportRequest(worker=worker)
        self._later_batches: dict[int, int] = {}
        self._unsent = False
        self._pause: float | None = None
        self._timed_steps = 0
        self._timed_seconds = 0.0
        self._sizes: _api.Sizes | None = None
        self._due = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="ebbtide-reporter", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def advanced(self, step: int, steps: int = 0, seconds: float = 0.0) -> None:
        """The job has come to `step`; the last `steps` of them took `seconds` in all."""
        with self._lock:
            self._facts.step = min(step, _fields.MAX_UINT64)
            self._timed_steps += steps
            self._timed_seconds += seconds
            self._unsent = True

    def expects(self, total_steps: int, batch: int, later_batches: Mapping[int, int]) -> None:
        """A number too large for its field, as in a run without end, is sent as unknown."""
        total_steps = total_steps if total_steps <= _fields.MAX_UINT64 else 0
        batch = batch if batch <= _fields.MAX_UINT32 else 0
        with self._lock:
            if batch != self._facts.batch:
                self._timed_steps, self._timed_seconds = 0, 0.0
            self._facts.total_steps, self._facts.batch = total_steps, batch
            self._later_batches = dict(later_batches)

    def limit_ranks(self, max_ranks: int) -> None:
        with self._lock:
            self._facts.most_ranks = min(max_ranks, _fields.MAX_UINT32)

    def formed(self, generation: int, pause: float | None) -> None:
        with self._lock:
            self._facts.generation = generation
            self._pause = pause
            self._timed_steps, self._timed_seconds = 0, 0.0
            self._unsent = True
        self._due.set()

    def finished(self, generation: int = 0) -> None:
        with self._lock:
            self._facts.finished, self._facts.generation = True, generation
            self._unsent = True
        self._due.set()

    def request_resize(self, sizes: _api.Sizes) -> None:
        with self._lock:
            self._sizes = sizes
        self._due.set()

    def close(self) -> None:
        """Makes one last attempt at what is unsent."""
        atexit.unregister(self.close)
        # The interpreter sets this when an exception ends the script.
        if type(getattr(sys, "last_value", None)).__name__ == "OutOfMemoryError":
            with self._lock:
                self._facts.out_of_memory = self._unsent = True
        self._closing = True
        self._due.set()
        self._thread.join(_EXIT_TIMEOUT_S)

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
            self._manager.RequestResize(_api.RequestResizeRequest(sizes=sizes))
        except RefusedError as error:
            log.warning("the range %d..%d was refused: %s", sizes.min, sizes.max, error)
        with self._lock:
            if self._sizes is sizes:
                self._sizes = None

    def _send_report(self) -> None:
        with self._lock:
            if not self._unsent:
                return
            phases = [
                _api.Phase(from_step=step, batch=batch)
                for step, batch in self._later_batches.items()
                if step <= _fields.MAX_UINT64 and batch <= _fields.MAX_UINT32
            ]
            report = _api.ReportRequest(phases=phases)
            report.MergeFrom(self._facts)
            if self._timed_steps:
                step_time = self._timed_seconds / self._timed_steps
                report.step_time.MergeFrom(_fields.duration(step_time))
            if self._pause is not None:
                report.pause.MergeFrom(_fields.duration(self._pause))
            self._unsent, self._pause = False, None
            self._timed_steps, self._timed_seconds = 0, 0.0
        try:
            self._manager.Report(report)
        except (ManagerAwayError, RefusedError):
            # The timings are only samples, but the manager waits to hear of a new generation.
            self._unsent = True
            raise
