"""What a training script sees of Ebbtide."""

from __future__ import annotations

import gc
import math
import operator
import os
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch

# DDP imports this, which takes seconds. A newcomer must not keep the others waiting for it.
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ebbtide import _api, _fields
from ebbtide._launch import Launch
from ebbtide._log import log
from ebbtide.errors import EbbtideError
from ebbtide.torch import _guards, _micro, _plain, _script, _seeds, _values, _versions
from ebbtide.torch._batches import Batches
from ebbtide.torch._checkpoints import DEFAULT_INTERVAL_S, DEFAULT_KEPT, Checkpoints
from ebbtide.torch._discover import Discovery
from ebbtide.torch._feed import Feed
from ebbtide.torch._gradients import Gradients
from ebbtide.torch._group import PeerLostError
from ebbtide.torch._loop import Loop, Training
from ebbtide.torch._order import Order, Shard
from ebbtide.torch._process import Process
from ebbtide.torch._state import TrainingState
from ebbtide.torch._storage import Storage
from ebbtide.torch._tracked import Stateful, Tracked
from ebbtide.torch._workers import FixedWorkerGroup
from ebbtide.torch.model import Replica, ResizableModel

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from ebbtide.torch._sharded.model import ShardedModel

Callback = TypeVar("Callback", bound=Callable[[], object])
Batch = TypeVar("Batch")
Model = TypeVar("Model", bound=nn.Module)
AnyOptimizer = TypeVar("AnyOptimizer", bound=torch.optim.Optimizer)


def init(
    *,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_interval: float = DEFAULT_INTERVAL_S,
    checkpoints_kept: int = DEFAULT_KEPT,
    resume_from: str | os.PathLike[str] | None = None,
    frozen_after: float = 30,
    timeout: float = 1800,
) -> Job:
    """Chooses this worker's device and backend. Call it first, in place of `init_process_group`.

    Options of `ebbtide submit` override the checkpoint settings. `resume_from` names another
    training's checkpoint or folder to carry on from, with this script's data and settings.
    A worker is dropped when its process has given no sign for `frozen_after` seconds, or has kept
    the others waiting in a collective for `timeout` seconds.

    Raises `CheckpointError` if the folder cannot be written, and `EbbtideError` if PyTorch is too
    old or an in-place job has already made a process group.
    """
    _versions.check()
    if not (frozen_after > 0 and timeout > 0):
        raise ValueError("frozen_after and timeout must be positive numbers of seconds")
    launch = Launch.from_environment()
    if resume_from and not launch.resume_from:
        launch = replace(launch, resume_from=Path(resume_from))
    if launch.in_place and not gc.get_freeze_count():
        # A worker holds its GPU until it is gone, and collecting all that was imported takes most
        # of a second at exit.
        gc.freeze()
    checkpoints = Checkpoints.of(launch, checkpoint_dir, checkpoint_interval, checkpoints_kept)
    if launch.resume_from and not checkpoints:
        raise ValueError("resume_from needs a checkpoint_dir, for this training's own checkpoints")
    return Job(Process(launch, checkpoints, frozen_after, timedelta(seconds=timeout)))


class Job:
    """One worker's handle on the training. `init` makes it.

    Call `ddp` or `sharded`, and `track`, then loop over `batches` once. The other methods belong in
    that loop. After it, `ddp` or `sharded` begins another training.
    """

    _order: Order | None
    _loop: Loop | None
    _sharded: ShardedModel | None
    _opening_sizes: _api.Sizes | None

    def __init__(self, process: Process) -> None:
        self.device = process.device
        self._process = process
        self._set_up()

    @property
    def rank(self) -> int:
        """It can change between any two steps, as can `world_size` and `is_main`."""
        return self._workers.group.rank if self._has_group() else self._process.launch.rank

    @property
    def world_size(self) -> int:
        """The number of workers in this step. Before the loop, the number at the start."""
        return self._workers.group.size if self._has_group() else self._process.launch.size

    @property
    def is_main(self) -> bool:
        """Whether this worker is rank 0 now. None is in the rest of a step that has failed."""
        return self.rank == 0 and not (self._loop and self._loop.undo.step_failed)

    @property
    def step(self) -> int:
        """The steps done since the job began, by any workers. Use it in place of `enumerate`."""
        return self._loop.state.position.step if self._loop else 0

    @property
    def epoch(self) -> int:
        """The epoch of this step, counted from 0."""
        return self._loop.state.position.epoch if self._loop else 0

    @property
    def global_batch(self) -> int:
        """The samples in a whole step of all workers. Raises `EbbtideError` before `batches`."""
        if self._loop is None:
            if self._order is None:
                raise EbbtideError(
                    "job.global_batch is known only once job.batches has been called"
                )
            return self._order.schedule[0]
        if self._loop.state.order.whole_batches and self._loop.shard:
            return self._loop.shard.total
        return self._loop.state.order.batch(self._loop.state.position)

    @property
    def ends_epoch(self) -> bool:
        """Whether this step is its epoch's last, and is not one that has failed.

        Raises `EbbtideError` outside the loop.
        """
        loop, _ = self._in_step("ends_epoch")
        following = loop.state.order.after(loop.state.position, loop.chosen_batch)
        return following.epoch > self.epoch and not loop.undo.step_failed

    def ddp(self, model: nn.Module, **options: Any) -> ResizableModel:
        """Moves the model to `device`, tracks it, and returns it wrapped as DDP with `options`.

        Call it before `batches`. Raises `TypeError` for an option that Ebbtide chooses itself, and
        `EbbtideError` for a sharded model.
        """
        self._before_model("ddp")
        _guards.check_model(model)
        _guards.warn_of_batch_norm(model)
        _guards.check_ddp_options(options)
        model.to(self.device)
        self._tracked.add(model)
        self._tracked.models.append(model)
        assert isinstance(self._training.gradients, Gradients)
        replica = Replica(model, self.device, options, self._training.gradients)
        self._training.replicas.append(replica)
        return ResizableModel(replica)

    def sharded(
        self, build: Callable[[DeviceMesh], tuple[Model, AnyOptimizer]]
    ) -> tuple[Model, AnyOptimizer]:
        """Returns what `build(mesh)` does: a model under `fully_shard`, and its optimizer.

        Both are tracked, and stay valid through resizes, as do the model's layers and parameters.
        `build` is called again for each new group, only for the structure. It may not communicate.

        Call it in place of `ddp`. Raises `EbbtideError` for any other kind of sharding, for a
        second model, and before PyTorch 2.9.
        """
        _versions.check_for_sharding()
        from ebbtide.torch._sharded.model import ShardedModel
        from ebbtide.torch._sharded.shards import Slice

        self._before_model("sharded")
        group = self._workers.group if self._has_group() else None
        model = ShardedModel(build, self.device, group, Slice(self.rank, self.world_size))
        _guards.warn_of_batch_norm(model.module)
        self._tracked.add(model.module, "model")
        self._tracked.add(model.optimizer)
        self._tracked.models.append(model.module)
        self._training.replicas.append(model)
        self._tracked.is_sharded, self._training.gradients = True, model.gradients
        self._sharded = model
        return cast(Model, model.module), cast(AnyOptimizer, model.optimizer)

    def track(self, *things: Any, **named: Any) -> None:
        """Adds to what newcomers get and checkpoints hold. A keyword names the entry.

        It takes anything with `state_dict` and `load_state_dict`, and random generators. With
        `track(best=best)` it takes a variable that holds a number, a tensor or a container, and
        sets that variable on a new worker.

        Call it before `batches`, alike on all workers. Raises `TypeError` for state that only
        pickle could send, `ValueError` for a name that is taken, and `EbbtideError` for a sharded
        object.
        """
        self._before_loop("track")
        for name, thing in [*((None, thing) for thing in things), *named.items()]:
            if not (thing in self._tracked or (self._sharded and _plain.is_sharded(thing))):
                _guards.refuse_sharded(thing)
            if isinstance(thing, ResizableModel):
                thing = thing.module
            elif _seeds.is_generator(thing):
                thing = _seeds.Generator(thing)
            elif not isinstance(thing, Stateful):
                thing = _values.Value(_script.slot_of(thing, name))
            self._tracked.add(thing, name)

    def on_main(self, callback: Callback) -> Callback:
        """Calls `callback` before this worker's first step as rank 0. It serves as a decorator.

        That is the place to open a log or a metrics writer, since rank 0 can leave.
        """
        self._before_loop("on_main")
        self._training.on_main.append(callback)
        return callback

    def batches(
        self,
        dataset: Any,
        *,
        global_batch: int | Mapping[int, int] | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        shuffle: bool | None = None,
        seed: int = 0,
        drop_last: bool = False,
        on_batch_change: Callable[[int, int], object] | None = None,
        **loader_options: Any,
    ) -> Iterator[Any]:
        """This worker's part of each batch of all the epochs, from wherever the job has come to.

        A worker that is no longer wanted exits in here, so the code after the loop runs only when
        training is complete: after `epochs` or `steps`, whichever comes first, or a `break`. With
        neither it is one epoch. `global_batch` may map epochs to the batch from then on, and
        `on_batch_change(old, new)` is called before the first step of a new size. Other keywords go
        to the DataLoader.

        `dataset` may be a stream, which keeps its own order unless `shuffle` is set. A `sampler`
        gives the order of all workers' samples, and a `batch_sampler` their global batches.

        Call it once, after `ddp` and `track`. The first batch waits for the other workers and
        loads their state, or the newest checkpoint. Raises `TypeError` or `ValueError` for data
        that cannot be shared out, and from the loop `MismatchError` if the workers or the
        checkpoint disagree, or `CheckpointError`.
        """
        if self._order:
            raise EbbtideError(
                "job.batches can be called only once, since a worker that starts late must land in "
                "the right place. Give it all the epochs, and test job.ends_epoch in the loop. "
                "Another training begins with job.ddp"
            )
        if not self._training.replicas:
            raise EbbtideError("there is no model to train; call `model = job.ddp(model)` first")
        process = self._process
        feed = Feed(
            dataset,
            loader_options,
            process.launch.stop_signal if process.checkpoints else None,
            global_batch=global_batch,
            epochs=epochs,
            steps=steps,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
        )
        self._order, self._training.on_batch_change = feed.order, on_batch_change
        self._collates_by_default = loader_options.get("collate_fn") is None
        owned = [dataset, loader_options.get("sampler"), loader_options.get("batch_sampler")]
        return Batches(self._train(owned, feed, _seeds.chosen_seed()), self._note_break)

    def micro_batches(self, batch: Batch, size: int) -> Iterator[Batch]:
        """Cuts this step's batch into parts of at most `size` samples, whose gradients add up.

        Call `backward` on each part's mean loss, undivided. Under `ddp` only the last communicates.
        Raises `EbbtideError` outside the loop, and `ValueError` for a batch that cannot be cut.
        """
        if operator.index(size) < 1:
            raise ValueError(f"a micro-batch must hold at least one sample, not {size}")
        _, shard = self._in_step("micro_batches")
        samples = shard.stop - shard.start
        parts = _micro.split(batch, samples, size, by_default=self._collates_by_default)
        return self._training.gradients.accumulate(parts, size)

    def weigh(self, count: float | torch.Tensor) -> None:
        """Says that the next `backward` is of a mean over `count` things, such as tokens.

        The gradient is then that of the mean over all of them, in all micro-batches and on all
        workers. Every worker must call it, also with 0. Raises `EbbtideError` outside the loop.
        """
        self._in_step("weigh")
        if not 0 <= (count := float(count)) < math.inf:
            raise ValueError(f"job.weigh takes a count, such as of tokens, not {count}")
        self._training.gradients.weigh(count)

    def mean(self, value: float | torch.Tensor, weight: float | None = None) -> float:
        """The mean over all workers, which must all call it, by default weighted by their samples.

        Unlike a collective of the script's own it survives a lost peer, by returning `value`. The
        step is then taken again, unless its only update is already made.
        Raises `EbbtideError` before the first batch.
        """
        if not self._has_begun():
            raise EbbtideError("job.mean needs the other workers, who meet in job.batches")
        if weight is None:
            weight = self._loop.shard.weight if self._loop and self._loop.shard else 1.0
        own = float(value.detach()) if isinstance(value, torch.Tensor) else float(value)
        sums = torch.tensor(
            [own * weight if weight else 0, weight], dtype=torch.float64, device="cpu"
        )
        try:
            with self._workers.group.communicating():
                dist.all_reduce(sums)
        except PeerLostError:
            if self._loop and self._loop.shard and self._loop.undo.is_possible:
                self._loop.undo.fail_step()
            elif not (self._loop and self._loop.undo.step_failed):
                log.warning("a worker was lost; job.mean returns this worker's own value")
            return own
        return float(sums[0] / sums[1])

    def set_batch(self, global_batch: int) -> None:
        """Changes the batch from the next step on. Every worker must call it alike.

        Raises `EbbtideError` outside the loop, and `ValueError` for an impossible size.
        """
        loop, _ = self._in_step("set_batch")
        order = loop.state.order
        if order.whole_batches or (order.lanes and order.drop_last):
            raise EbbtideError(
                "job.set_batch cannot serve a batch_sampler, nor drop_last on a stream or sampler"
            )
        order.check_batch(global_batch)
        loop.chosen_batch = operator.index(global_batch)

    def request_resize(self, min: int, max: int) -> None:
        """Asks for a new range of sizes, without waiting. With no manager it does nothing.

        Call it at any time. Raises `ValueError` unless 1 <= `min` <= `max`. If the manager refuses
        the range, the job's log says so.
        """
        sizes = _fields.sizes(min, max)
        if not self._has_begun():
            self._opening_sizes = sizes
        elif self._process.reporter:
            self._process.reporter.request_resize(sizes)

    def _set_up(self) -> None:
        self._workers = self._process.workers()
        self._tracked = Tracked(self.device)
        self._training = Training(self.device)
        self._order = self._loop = self._opening_sizes = None
        self._collates_by_default = True
        self._sharded = None

    def _train(self, owned: list[Any], feed: Feed, seed: int | None) -> Generator[Any]:
        process, tracked = self._process, self._tracked
        with ExitStack() as cleanup:
            cleanup.callback(feed.close)
            data = feed.start()
            if self._sharded:
                # A pass before the loop leaves the root's parameters whole.
                self._sharded.reshard()
            untracked = Discovery(tracked, owned).run()
            _guards.warn_of_untracked_scheduler(tracked)
            storage = Storage(process.checkpoints, process.launch) if process.checkpoints else None
            state = self._make_state(feed, data, storage, seed, process.default_seed)
            if self._sharded:
                cleanup.callback(self._sharded.close)
            self._loop = loop = Loop(
                self._workers,
                state,
                self._training,
                feed,
                untracked,
                process.stop,
                process.reporter,
            )
            if storage:
                cleanup.callback(lambda: process.stop.obey() if state.finished else None)
                cleanup.callback(storage.owner.release)
                process.stop.listen()
                cleanup.callback(process.stop.close)
            cleanup.enter_context(register_optimizer_step_pre_hook(loop.before_update))
            cleanup.enter_context(register_optimizer_step_post_hook(loop.after_update))
            cleanup.callback(self._training.gradients.detach)
            cleanup.callback(self._workers.close)
            loop.assemble()
            # Every newcomer runs the top of the script again, and must not undo later requests.
            if process.reporter and self._opening_sizes and self.step == 0:
                process.reporter.request_resize(self._opening_sizes)
            yield from loop.steps()

    def _make_state(self, *parts: Any) -> TrainingState:
        if self._sharded is None:
            return TrainingState(self._tracked, *parts)
        from ebbtide.torch._sharded.state import ShardedState

        _guards.refuse_loose(self._tracked)
        self._sharded.views = self._tracked.views
        return ShardedState(self._sharded, self._tracked, *parts)

    def _before_model(self, name: str) -> None:
        if self._loop and self._loop.shard is None:
            self._set_up()
        self._before_loop(name)
        if self._sharded or (name == "sharded" and self._training.replicas):
            raise EbbtideError(
                "a sharded model must be its training's only one; have `build` put the others in it"
            )

    def _note_break(self) -> None:
        if self._loop:
            self._loop.left_by_break = True

    def _has_begun(self) -> bool:
        return self._loop is not None and self._loop.state.is_held

    def _has_group(self) -> bool:
        return isinstance(self._workers, FixedWorkerGroup) or self._has_begun()

    def _before_loop(self, name: str) -> None:
        if self._order:
            raise EbbtideError(f"call job.{name} before job.batches, where the workers share state")

    def _in_step(self, name: str) -> tuple[Loop, Shard]:
        if self._loop is None or self._loop.shard is None:
            raise EbbtideError(f"job.{name} belongs inside the loop over job.batches")
        return self._loop, self._loop.shard
