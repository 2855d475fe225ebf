"""For a script that keeps its own checkpoints and is resized by a restart."""

from __future__ import annotations

import sys
import time
from pathlib import Path
from typing import NoReturn

from ebbtide import _fields
from ebbtide._connection import Connection
from ebbtide._launch import Launch
from ebbtide._reporter import Reporter
from ebbtide._stop import StopNotice


class Worker:
    """Reports progress and catches the stop signal. No method waits for the manager, or needs one.

    Make it in the main thread. From then on the signal only sets `stop_requested`.
    """

    def __init__(self) -> None:
        launch = Launch.from_environment()
        self.rank: int = launch.rank
        self.size: int = launch.size
        # A folder of the job's own that outlasts restarts, or None outside Ebbtide.
        self.checkpoint_dir: Path | None = launch.checkpoint_dir
        if self.checkpoint_dir:
            self.checkpoint_dir.mkdir(parents=True, exist_ok=True)
        self._reporter: Reporter | None = None
        if me := launch.enrolment:
            self._reporter = Reporter(Connection(me.state_dir, me.token, "Training"), me.worker)
        self._last: tuple[int, float] | None = None
        self._stop = StopNotice(launch.stop_signal)
        self._stop.listen()

    @property
    def stop_requested(self) -> bool:
        """Ranks get the signal at slightly different times, so they must agree on a step."""
        return self._stop.received

    def report(self, step: int, total_steps: int = 0, batch: int = 0) -> None:
        """Call it after each step, with the steps done since the job began. Only rank 0 counts."""
        step, total_steps, batch = _fields.counts(step=step, total_steps=total_steps, batch=batch)
        if self._reporter is None or self.rank != 0:
            return
        now = time.monotonic()
        last_step, then = self._last or (step, now)
        self._last = step, now
        self._reporter.expects(total_steps, batch, {})
        if step > last_step:
            self._reporter.advanced(step, step - last_step, now - then)
        else:
            self._reporter.advanced(step)

    def request_resize(self, min: int, max: int) -> None:
        sizes = _fields.sizes(min, max)
        if self._reporter:
            self._reporter.request_resize(sizes)

    def finish(self) -> None:
        """Says that all steps are done, so that no resize interrupts the rest of the script."""
        if self._reporter:
            if self.rank == 0:
                self._reporter.finished()
            self._reporter.close()
        self._stop.close()

    def exit_stopped(self) -> NoReturn:
        """Exits with a code that cannot be taken for a finished run."""
        sys.exit(self._stop.exit_code)
