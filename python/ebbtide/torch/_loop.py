"""What happens between the steps of a training loop."""

from __future__ import annotations

import atexit
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch.optim import Optimizer

from ebbtide._log import log
from ebbtide._reporter import Reporter
from ebbtide._stop import StopNotice
from ebbtide.errors import MismatchError
from ebbtide.torch import _guards, _seeds, _transfer
from ebbtide.torch._feed import Feed
from ebbtide.torch._gradients import Gradients
from ebbtide.torch._group import Group, PeerLostError
from ebbtide.torch._loader import Aim
from ebbtide.torch._order import Shard
from ebbtide.torch._state import TrainingState
from ebbtide.torch._undo import Undo
from ebbtide.torch._untracked import Untracked
from ebbtide.torch._vote import Verdict, vote
from ebbtide.torch._workers import ElasticWorkerGroup, FixedWorkerGroup
from ebbtide.torch.model import Replica

if TYPE_CHECKING:
    from ebbtide.torch._sharded.gradients import ShardedGradients
    from ebbtide.torch._sharded.model import ShardedModel

_SECONDS_TO_TELL_END_FROM_ERROR = 2.0


@dataclass
class Training:
    """What the script has set up, beside the state."""

    device: torch.device
    gradients: Gradients | ShardedGradients = field(default_factory=Gradients)
    replicas: list[Replica | ShardedModel] = field(default_factory=list)
    on_main: list[Callable[[], object]] = field(default_factory=list)
    on_batch_change: Callable[[int, int], object] | None = None


class Loop:
    def __init__(
        self,
        workers: FixedWorkerGroup | ElasticWorkerGroup,
        state: TrainingState,
        training: Training,
        feed: Feed,
        untracked: Untracked,
        stop: StopNotice,
        reporter: Reporter | None,
    ) -> None:
        self.workers = workers
        self.state = state
        self.undo = Undo(state.tracked)
        # This worker's part of the step under way, and the batch that the step has asked for.
        self.shard: Shard | None = None
        self.chosen_batch: int | None = None
        self.left_by_break = False
        self._training = training
        self._feed = feed
        self._untracked = untracked
        self._stop = stop
        self._reporter = reporter
        self._next_vote = self._votes = self._updates = 0
        self._own_seed = self._common_seed = 0
        self._step_time = 0.0
        self._has_been_main = False
        self._has_one_optimizer = len(state.tracked.of_kind(Optimizer)) == 1
        training.gradients.on_arrival = self._note_gradients
        training.gradients.on_failure = self.undo.fail_step

    def assemble(self) -> None:
        workers, state = self.workers, self.state
        workers.assemble(state, self._training.replicas, self._step_time)
        models = state.tracked.models
        self._training.gradients.attach(
            workers.group, models, state.tracked.trained_outside(models)
        )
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
            self._tear_down_at_exit()
            raise
        except GeneratorExit:
            self._leave()
            raise
        self._finish()

    def before_update(self, *_: object) -> None:
        """An optimizer that adds noise must add the same on every worker."""
        self._updates += 1
        _seeds.seed_torch(self._training.device, _seeds.nth(self._common_seed, self._updates))

    def after_update(self, optimizer: Optimizer, *_: object) -> None:
        _seeds.seed_torch(self._training.device, _seeds.nth(self._own_seed, self._updates))
        self.undo.note_update()
        if optimizer not in self.state.tracked:
            _guards.refuse_untracked(optimizer, self.state.tracked)
        elif self._has_one_optimizer:
            self.state.gradients_pending = False

    def _note_gradients(self) -> None:
        self.state.gradients_pending = True
        self.undo.note_gradients()

    def _steps(self) -> Iterator[Any]:
        state = self.state
        while self._agree_to_go_on():
            group = self.workers.group
            if group.rank == 0 and not self._has_been_main:
                self._has_been_main = True
                for callback in self._training.on_main:
                    callback()
            began, was_pending = time.monotonic(), state.gradients_pending
            aim = Aim(state.order, state.position, group.rank, group.size)
            try:
                batch, self.shard, state.position = self._feed.load(aim, self._exchange)
            except PeerLostError:
                continue
            self._begin_step(self.shard, group)
            yield batch
            self.shard = None
            self._feed.refuse_changes()
            self._training.gradients.end_step()
            if self.undo.step_failed:
                self._undo_step()
                state.gradients_pending = was_pending
            else:
                self._complete_step(time.monotonic() - began)

    def _exchange(self, mine: Any) -> list[Any]:
        return _transfer.exchange(self.workers.group, mine)

    def _begin_step(self, shard: Shard, group: Group) -> None:
        state = self.state
        self.chosen_batch, self._updates = None, 0
        key = state.order.entropy, state.position.step, group.rank
        self._own_seed = _seeds.seed_all(self._training.device, *key)
        (self._common_seed,) = _seeds.derive(1, *key[:2], "all")
        for name, generator in state.tracked.own_generators.items():
            generator.seed(*_seeds.derive(1, *key, name))
        self._training.gradients.begin_step(shard)
        may_fail = group.replaceable and group.size > 1 and not state.is_sharded
        self.undo.begin_step(may_fail=may_fail, gradients_pending=state.gradients_pending)

    def _undo_step(self) -> None:
        if self.state.is_sharded:
            log.warning("a worker was lost with its shard; going back to the last checkpoint")
        else:
            log.warning("a worker was lost; step %d will be taken again", self.state.position.step)
        self.state.is_spoiled = not self.undo.undo_step()

    def _complete_step(self, seconds: float) -> None:
        state, order = self.state, self.state.order
        self._step_time = seconds
        batch = order.batch(state.position)
        state.position = order.after(state.position, self.chosen_batch)
        new_batch = order.batch(state.position)
        if new_batch != batch and self._training.on_batch_change and not state.is_done:
            self._training.on_batch_change(batch, new_batch)
        if reporter := self._reporting():
            reporter.advanced(state.position.step, 1, seconds)
            if new_batch != batch or self.chosen_batch:
                self._report_outlook(reporter)
        if not state.is_sharded and state.is_save_due and self.workers.group.rank == 0:
            state.save_in_background()

    def _agree_to_go_on(self) -> bool:
        """Changes the group where due. After the last step it proves that no peer must redo it."""
        while True:
            position, done = self.state.position, self.state.is_done
            if not (done or self.workers.group.broken or position.step >= self._next_vote):
                return True
            verdict = self._vote()
            if verdict and verdict.stop:
                with suppress(PeerLostError):
                    self.state.save_together(self.workers.group)
                self.workers.stop(self.state)
            elif verdict and verdict.switch:
                self.workers.hand_over(self.state)
            elif verdict:
                if verdict.save and not done:
                    self.state.save_in_background()
                self._next_vote = position.step + verdict.steps_to_next_vote
                return not done
            self.assemble()

    def _vote(self) -> Verdict | None:
        state, group = self.state, self.workers.group
        self._votes += 1
        # Ever more seldom, since most variables change early or never.
        if state.storage and group.rank == 0 and self._votes.bit_count() == 1:
            self._untracked.warn_of_changes()
        try:
            verdict = vote(
                group,
                stop=self._stop.received,
                switch=self.workers.successor_known,
                save=state.is_sharded and group.rank == 0 and state.is_save_due,
                step_time=self._step_time,
                batch=state.order.batch(state.position),
                checksum=state.checksum() if group.size > 1 else 0.0,
                changes=state.mirror.look() if state.storage else 0,
            )
            if verdict.drifted:
                self._stop_for_drift()
            if group.size > 1:
                self._feed.pool_bookmarks(self._exchange)
            is_last = verdict.stop or verdict.switch
            if group.replaceable and (verdict.changes_differ or is_last):
                state.mirror.pass_on(group, everything=is_last)
        except PeerLostError:
            return None
        return verdict

    def _stop_for_drift(self) -> NoReturn:
        fault = (
            f"the workers' weights differ at step {self.state.position.step}. Something that "
            "changes them is not tracked or depends on the rank: give it to job.track, and count "
            "by job.step"
        )
        # A retry would start them alike again, and could end as if nothing had been wrong.
        if self.state.storage and self.workers.group.rank == 0:
            self.state.storage.note(fault=fault)
        raise MismatchError(fault)

    def _leave(self) -> None:
        """The script has left the loop in the middle of a step."""
        self.shard = None
        if self.undo.step_failed:
            self._undo_step()
            self.state.save()
        if self.left_by_break and self.workers.group.broken:
            log.warning("the loop was left in a step that lost a worker; the job must start again")
            self._stop.leave_at_once()
        elif self.left_by_break:
            self._finish()
        elif not self.workers.group.broken:
            self._report_unless_failed()

    def _finish(self) -> None:
        self._tear_down_at_exit()
        self._report_finished()
        self.workers.finish()
        self.state.finish(is_main=self.workers.group.rank == 0)
        # What follows, such as the next fold's split, is then the same after a restart.
        _seeds.seed_all(self._training.device, self.state.order.entropy, "after")

    def _report_unless_failed(self) -> None:
        """It was an error, or a wrapper such as `islice` has come to its end. Time tells."""
        if sys.is_finalizing():
            # A variable has kept the iterator to the script's end. The exit code tells.
            return
        self.workers.finish()
        if self._reporter:

            def report() -> None:
                # The interpreter sets this when an exception ends the script.
                if not hasattr(sys, "last_value"):
                    self._report_finished()

            atexit.register(report)
            timer = threading.Timer(_SECONDS_TO_TELL_END_FROM_ERROR, report)
            timer.daemon = True
            timer.start()

    def _tear_down_at_exit(self) -> None:
        """Not after an error, when it could wait for a collective that will never end."""
        replicas = [weakref.ref(replica) for replica in self._training.replicas]
        atexit.register(_tear_down, self.workers.group, replicas)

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
        reporter.expects(
            total_steps, 0 if order.whole_batches else order.batch(position), later_batches
        )
        reporter.limit_ranks(order.max_ranks(position))


def _tear_down(group: Group, replicas: Sequence[weakref.ref[Replica | ShardedModel]]) -> None:
    for reference in replicas:
        if replica := reference():
            replica.detach()
    group.close()
