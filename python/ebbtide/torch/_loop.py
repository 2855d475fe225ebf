"""What happens between the steps of a training loop."""

from __future__ import annotations

import atexit
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ebbtide._log import log
from ebbtide._reporter import Reporter
from ebbtide._stop import StopNotice
from ebbtide.torch._group import PeerLostError
from ebbtide.torch._loader import Loader
from ebbtide.torch._order import Shard
from ebbtide.torch._state import TrainingState
from ebbtide.torch._vote import Verdict, vote
from ebbtide.torch._workers import ElasticWorkerGroup, FixedWorkerGroup
from ebbtide.torch.model import Replica

_SECONDS_TO_TELL_BREAK_FROM_ERROR = 2.0


class Loop:
    def __init__(
        self,
        workers: FixedWorkerGroup | ElasticWorkerGroup,
        state: TrainingState,
        replicas: Sequence[Replica],
        loader: Loader,
        stop: StopNotice,
        reporter: Reporter | None,
        on_batch_change: Callable[[int, int], object] | None,
    ) -> None:
        self.workers = workers
        self.state = state
        # This worker's part of the step under way, and the batch that the step has asked for.
        self.shard: Shard | None = None
        self.chosen_batch: int | None = None
        self._replicas = replicas
        self._loader = loader
        self._stop = stop
        self._reporter = reporter
        self._on_batch_change = on_batch_change
        self._next_vote = 0
        self._step_time = 0.0
        self._drift_reported = False

    def assemble(self) -> None:
        workers, state = self.workers, self.state
        workers.assemble(state, self._replicas, self._step_time)
        pause = workers.pause
        self._next_vote = state.position.step + 1
        if reporter := self._reporting():
            reporter.advanced(state.position.step)
            self._report_outlook(reporter)
            reporter.formed(self._generation(), pause)
            after = "" if pause is None else f", after a pause of {pause:.3f} s"
            log.info("size %d from step %d%s", workers.group.size, state.position.step, after)

    def steps(self) -> Iterator[Any]:
        try:
            yield from self._steps()
        except SystemExit:
            atexit.register(self._tear_down)
            raise
        atexit.register(self._tear_down)
        self._finish()

    def _steps(self) -> Iterator[Any]:
        while self._agree_to_go_on():
            began = time.monotonic()
            group = self.workers.group
            batch, self.shard = self._loader.load(self.state.position, group.rank, group.size)
            self._begin_step(self.shard)
            try:
                yield batch
            except GeneratorExit:
                self._abandon()
                raise
            self.shard = None
            if self.state.tracked.step_failed:
                self._undo_step()
            else:
                self._complete_step(time.monotonic() - began)

    def _begin_step(self, shard: Shard) -> None:
        self.chosen_batch = None
        self.state.gradients_pending = True
        for replica in self._replicas:
            replica.weight = shard.weight
        if self.workers.group.replaceable and self.workers.group.size > 1:
            self.state.tracked.begin_step()

    def _undo_step(self) -> None:
        log.warning("a worker was lost; step %d will be taken again", self.state.position.step)
        self.state.tracked.undo_step()
        self.state.gradients_pending = False

    def _complete_step(self, seconds: float) -> None:
        state, order = self.state, self.state.order
        self._step_time = seconds
        batch = order.batch(state.position)
        state.position = order.after(state.position, self.chosen_batch)
        new_batch = order.batch(state.position)
        if new_batch != batch and self._on_batch_change and not order.is_done(state.position):
            self._on_batch_change(batch, new_batch)
        if reporter := self._reporting():
            reporter.advanced(state.position.step, 1, seconds)
            if new_batch != batch or self.chosen_batch:
                self._report_outlook(reporter)
        if state.checkpoints and state.checkpoints.due and self.workers.group.rank == 0:
            state.save_in_background()

    def _agree_to_go_on(self) -> bool:
        """Changes the group where due. After the last step it proves that no peer must redo it."""
        while True:
            position = self.state.position
            done = self.state.order.is_done(position)
            if not (done or self.workers.group.broken or position.step >= self._next_vote):
                return True
            verdict = self._vote()
            if verdict and verdict.stop:
                self.workers.stop(self.state)
            elif verdict and not verdict.switch:
                self._next_vote = position.step + verdict.steps_to_next_vote
                return not done
            self.assemble()

    def _vote(self) -> Verdict | None:
        try:
            verdict = vote(
                self.workers.group,
                stop=self._stop.received,
                switch=self.workers.successor_known,
                step_time=self._step_time,
                batch=self.state.order.batch(self.state.position),
                checksum=self.state.checksum() if self.workers.group.size > 1 else 0.0,
            )
        except PeerLostError:
            return None
        if verdict.drifted and not self._drift_reported and self.workers.group.rank == 0:
            self._drift_reported = True
            log.warning(
                "the workers' weights differ at step %d. Something that changes them is not "
                "tracked or depends on the rank: give it to job.track, and count by job.step",
                self.state.position.step,
            )
        return verdict

    def _finish(self) -> None:
        if self.workers.group.rank == 0:
            # If the code after the loop fails or is stopped, only that code has to run again.
            self.state.save_in_background()
        self._report_finished()

    def _abandon(self) -> None:
        """The script has left the loop, and only time tells whether by `break` or by an error."""
        self.shard = None
        if self.state.tracked.step_failed:
            # Most likely a collective of the script's own has raised, on every survivor.
            self._undo_step()
            self.state.save_in_background()
        elif self._reporter:

            def finish_unless_failed() -> None:
                # The interpreter sets this when an exception ends the script.
                if not hasattr(sys, "last_value"):
                    self._report_finished()

            atexit.register(finish_unless_failed)
            timer = threading.Timer(_SECONDS_TO_TELL_BREAK_FROM_ERROR, finish_unless_failed)
            timer.daemon = True
            timer.start()

    def _tear_down(self) -> None:
        """Not after an error, when it could wait for a collective that will never end."""
        for replica in self._replicas:
            replica.detach()
        self.workers.group.close()

    def _report_finished(self) -> None:
        # From every rank, so that no exit reaches the manager before the reason for it.
        if reporter := self._reporter:
            reporter.advanced(self.state.position.step)
            self._report_outlook(reporter)
            reporter.finished(self._generation())

    def _generation(self) -> int:
        return self.workers.group.generation if self.workers.group.replaceable else 0

    def _reporting(self) -> Reporter | None:
        return self._reporter if self.workers.group.rank == 0 else None

    def _report_outlook(self, reporter: Reporter) -> None:
        order, position = self.state.order, self.state.position
        total_steps, later_batches = order.outlook(position)
        reporter.expects(total_steps, order.batch(position), later_batches)
        reporter.limit_ranks(order.max_ranks(position))
