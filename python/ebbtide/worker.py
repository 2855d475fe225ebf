"""For a script that keeps its own checkpoints and is resized by a restart."""

from __future__ import annotations

import sys
import time
from pathlib import Path
from typing import NoReturn

from ebbtide import _api, _fields
from ebbtide._launch import Launch
from ebbtide._reporter import Reporter
from ebbtide._stop import StopNotice


class Worker:
    """Reports progress and catches the stop signal. It works without a manager too.

    Make one in each rank's main thread, before the first step. From then on the signal only sets
    `stop_requested`. Call `report` after each step, and end with `finish` or `exit_stopped`.

    `rank` and `size` hold until the process ends. `checkpoint_dir` is a folder of the job's own
    that exists and outlasts restarts, or None outside Ebbtide.

    Raises `EbbtideError` for a variable in the environment that it cannot parse, and `OSError` if
    the folder cannot be made.
    """

    def __init__(self) -> None:
        launch = Launch.from_environment()
        self.rank: int = launch.rank
        self.size: int = launch.size
        self.checkpoint_dir: Path | None = launch.checkpoint_dir
        if self.checkpoint_dir:
            self.checkpoint_dir.mkdir(parents=True, exist_ok=True)
        self._reporter: Reporter | None = None
        if me := launch.enrolment:
            self._reporter = Reporter(_api.Training(me.state_dir, me.token), me.worker)
        self._last: tuple[int, float] | None = None
        self._stop = StopNotice(launch.stop_signal)
        self._stop.listen()

    @property
    def stop_requested(self) -> bool:
        """Whether the stop signal has come. If so, save and call `exit_stopped`.

        Ranks get the signal at slightly different times, so they must agree on a step.
        """
        return self._stop.received

    def report(self, step: int, total_steps: int = 0, batch: int = 0) -> None:
        """Call it after each step, with the steps done since the job began. Only rank 0 counts.

        `batch` is the global batch. It and `total_steps` are 0 if unknown. The time between calls
        is taken for the step time, and the manager hears the latest every two seconds.

        Raises `TypeError` unless all three are integers, and `ValueError` if one is negative.
        """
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
        """Asks for a new range of sizes, from any rank. A new size comes as a stop and a restart.

        Raises `ValueError` unless 1 <= `min` <= `max`. If the manager refuses the range, the job's
        log says so.
        """
        sizes = _fields.sizes(min, max)
        if self._reporter:
            self._reporter.request_resize(sizes)

    def finish(self) -> None:
        """Says that all steps are done, so that no resize interrupts the rest of the script.

        Call it on every rank, after the last `report`. It waits up to five seconds for the manager
        to hear, and gives the stop signal its earlier handler back.
        """
        if self._reporter:
            if self.rank == 0:
                self._reporter.finished()
            self._reporter.close()
        self._stop.close()

    def exit_stopped(self) -> NoReturn:
        """Call it once the work is saved. Raises `SystemExit` with 128 plus the stop signal.

        Exit code 0 would be taken for a finished run.
        """
        sys.exit(self._stop.exit_code)
