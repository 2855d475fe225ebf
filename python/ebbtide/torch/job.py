"""What a training script sees of Ebbtide."""

from __future__ import annotations

import gc
import operator
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, TypeVar

import torch

# DDP imports this, which takes seconds. A newcomer must not keep the others waiting for it.
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ebbtide import _api, _fields
from ebbtide._launch import Launch
from ebbtide._reporter import Reporter
from ebbtide._stop import StopNotice
from ebbtide.errors import EbbtideError
from ebbtide.torch import _guards, _micro
from ebbtide.torch._checkpoints import DEFAULT_INTERVAL_S, DEFAULT_KEPT, Checkpoints
from ebbtide.torch._device import claim_device, prepare_network
from ebbtide.torch._group import Group, PeerLostError
from ebbtide.torch._loader import Loader, count_samples
from ebbtide.torch._loop import Loop
from ebbtide.torch._membership import Membership
from ebbtide.torch._order import Order, Shard
from ebbtide.torch._state import TrainingState
from ebbtide.torch._tracked import Stateful, Tracked
from ebbtide.torch._workers import ElasticWorkerGroup, FixedWorkerGroup
from ebbtide.torch.model import Replica, ResizableModel

Batch = TypeVar("Batch")


def init(
    *,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_interval: float = DEFAULT_INTERVAL_S,
    checkpoints_kept: int = DEFAULT_KEPT,
    frozen_after: float = 30,
    timeout: float = 1800,
) -> Job:
    """Chooses this worker's device and backend. Call it first, in place of `init_process_group`.

    The checkpoint settings serve where the job has none: `ebbtide submit` always gives it a folder.
    A worker is dropped when its process has given no sign for `frozen_after` seconds, or has kept
    the others waiting in a collective for `timeout` seconds.

    Raises `CheckpointError` if the folder cannot be written, and `EbbtideError` if PyTorch is too
    old or an in-place job has already made a process group.
    """
    if torch.__version__ < "2.7":
        raise EbbtideError(f"ebbtide.torch needs PyTorch 2.7 or later, not {torch.__version__}")
    if not (frozen_after > 0 and timeout > 0):
        raise ValueError("frozen_after and timeout must be positive numbers of seconds")
    launch = Launch.from_environment()
    if launch.in_place:
        # A worker holds its GPU until it is gone, and collecting all that was imported takes most
        # of a second at exit.
        gc.freeze()
    checkpoints = Checkpoints.of(launch, checkpoint_dir, checkpoint_interval, checkpoints_kept)
    return Job(launch, checkpoints, frozen_after, timedelta(seconds=timeout))


class Job:
    """One worker's handle on the training. `init` makes it.

    Call `ddp` and `track`, then loop over `batches` once. The other methods belong in that loop.
    """

    def __init__(
        self,
        launch: Launch,
        checkpoints: Checkpoints | None,
        frozen_after: float,
        timeout: timedelta,
    ) -> None:
        self.device = claim_device(launch)
        prepare_network(launch)
        self._launch = launch
        self._checkpoints = checkpoints
        self._stop = StopNotice(launch.stop_signal)
        self._tracked = Tracked()
        self._replicas: list[Replica] = []
        self._loop: Loop | None = None
        self._reporter: Reporter | None = None
        self._opening_sizes: _api.Sizes | None = None
        self._workers: FixedWorkerGroup | ElasticWorkerGroup
        if me := launch.enrolment:
            manager = _api.Training(me.state_dir, me.token)
            self._reporter = Reporter(manager, me.worker)
        if me and launch.in_place:
            if dist.is_initialized():
                raise EbbtideError(_OWN_GROUP)
            membership = Membership(manager, me.worker, self._stop, timeout, frozen_after)
            self._workers = ElasticWorkerGroup(membership, self.device, self._stop)
        else:
            self._workers = FixedWorkerGroup(
                Group.fixed(launch.generation, self.device, timeout), self._stop
            )

    @property
    def rank(self) -> int:
        """It can change between any two steps, as can `world_size` and `is_main`."""
        return self._workers.group.rank if self._has_begun() else self._launch.rank

    @property
    def world_size(self) -> int:
        """The number of workers in this step. Before the loop, the number at the start."""
        return self._workers.group.size if self._has_begun() else self._launch.size

    @property
    def is_main(self) -> bool:
        """Whether this worker is rank 0 now. Exactly one is, in each step."""
        return self.rank == 0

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
            raise EbbtideError("job.global_batch is known only once job.batches has been called")
        return self._loop.state.order.batch(self._loop.state.position)

    @property
    def ends_epoch(self) -> bool:
        """Whether this step is its epoch's last, and is not one that has failed.

        Raises `EbbtideError` outside the loop.
        """
        loop, _ = self._in_step("ends_epoch")
        following = loop.state.order.after(loop.state.position, loop.chosen_batch)
        return following.epoch > self.epoch and not self._tracked.step_failed

    def ddp(self, model: nn.Module, **options: Any) -> ResizableModel:
        """Moves the model to `device`, tracks it, and returns it wrapped as DDP with `options`.

        Call it before `batches`. Raises `TypeError` for an option that Ebbtide chooses itself, and
        `EbbtideError` for a sharded model.
        """
        self._before_loop("ddp")
        _guards.check_model(model)
        _guards.check_ddp_options(options)
        model.to(self.device)
        self._tracked.add(model)
        resizable = ResizableModel(model, self.device, options, self._tracked.fail_step)
        self._replicas.append(resizable._replica)
        return resizable

    def track(self, *things: Stateful, **named: Stateful) -> None:
        """Adds objects to what newcomers get and checkpoints hold. A keyword names the entry.

        Call it before `batches`, alike on all workers. Raises `TypeError` for state that only
        pickle could send, `ValueError` for a name that is taken, and `EbbtideError` for a sharded
        object.
        """
        self._before_loop("track")
        for name, thing in [*((None, thing) for thing in things), *named.items()]:
            _guards.refuse_sharded(thing)
            self._tracked.add(thing.module if isinstance(thing, ResizableModel) else thing, name)

    def batches(
        self,
        dataset: Any,
        *,
        global_batch: int | Mapping[int, int],
        epochs: int = 1,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        on_batch_change: Callable[[int, int], object] | None = None,
        **loader_options: Any,
    ) -> Iterator[Any]:
        """This worker's part of each batch of all the epochs, from wherever the job has come to.

        A worker that is no longer wanted exits in here, so the code after the loop runs only when
        training is complete. `global_batch` may map epochs to the batch from then on, and
        `on_batch_change(old, new)` is called before the first step of a new size. Other keywords go
        to the DataLoader.

        Call it once, after `ddp` and `track`. The first batch waits for the other workers and
        loads their state, or the newest checkpoint. Raises `TypeError` or `ValueError` for data
        that cannot be shared out, and from the loop `MismatchError` if the workers or the
        checkpoint disagree, or `CheckpointError`.
        """
        if self._loop:
            raise EbbtideError(
                "job.batches can be called only once, since a worker that starts late must land in "
                "the right place. Give it all the epochs, and test job.ends_epoch in the loop"
            )
        if not self._replicas:
            raise EbbtideError("there is no model to train; call `model = job.ddp(model)` first")
        _guards.warn_of_untracked_scheduler(self._tracked)
        schedule = dict(global_batch) if isinstance(global_batch, Mapping) else {0: global_batch}
        order = Order(
            count_samples(dataset), schedule, operator.index(epochs), shuffle, seed, drop_last
        )
        state = TrainingState(self._tracked, order, self._checkpoints)
        launch = self._launch
        # Each worker augments differently, and none draws from the script's own generator.
        worker = launch.enrolment.worker if launch.enrolment else launch.rank
        generator = torch.Generator().manual_seed(hash((seed, worker)) % 2**63)
        options = {"generator": generator, **loader_options}
        loader = Loader(dataset, order, options, launch.stop_signal if self._checkpoints else None)
        self._loop = Loop(
            self._workers,
            state,
            self._replicas,
            loader,
            self._stop,
            self._reporter,
            on_batch_change,
        )
        return self._train(self._loop, loader)

    def micro_batches(self, batch: Batch, size: int) -> Iterator[Batch]:
        """Cuts this step's batch into parts of at most `size` samples, whose gradients add up.

        Call `backward` on each part's mean loss, undivided. Only the last communicates.
        Raises `EbbtideError` outside the loop, and `ValueError` for a batch that cannot be cut.
        """
        if operator.index(size) < 1:
            raise ValueError(f"a micro-batch must hold at least one sample, not {size}")
        _, shard = self._in_step("micro_batches")
        return _micro.accumulate(batch, shard, size, self._replicas)

    def mean(self, value: float | torch.Tensor, weight: float | None = None) -> float:
        """The mean over all workers, which must all call it, by default weighted by their samples.

        Unlike a collective of the script's own it survives a lost peer, by returning `value`.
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
            return own
        return float(sums[0] / sums[1])

    def set_batch(self, global_batch: int) -> None:
        """Changes the batch from the next step on. Every worker must call it alike.

        Raises `EbbtideError` outside the loop, and `ValueError` for an impossible size.
        """
        loop, _ = self._in_step("set_batch")
        loop.state.order.check_batch(global_batch)
        loop.chosen_batch = operator.index(global_batch)

    def request_resize(self, min: int, max: int) -> None:
        """Asks for a new range of sizes, without waiting. With no manager it does nothing.

        Call it at any time. Raises `ValueError` unless 1 <= `min` <= `max`. If the manager refuses
        the range, the job's log says so.
        """
        sizes = _fields.sizes(min, max)
        if not self._has_begun():
            self._opening_sizes = sizes
        elif self._reporter:
            self._reporter.request_resize(sizes)

    def _train(self, loop: Loop, loader: Loader) -> Iterator[Any]:
        with ExitStack() as cleanup:
            loader.warm_up(self._launch.rank, self._launch.size)
            cleanup.callback(loader.close)
            if self._checkpoints:
                self._stop.listen()
                cleanup.callback(self._stop.close)
            cleanup.enter_context(register_optimizer_step_post_hook(self._note_optimizer_step))
            cleanup.callback(self._workers.close)
            loop.assemble()
            # Every newcomer runs the top of the script again, and must not undo later requests.
            if self._reporter and self._opening_sizes and self.step == 0:
                self._reporter.request_resize(self._opening_sizes)
            yield from loop.steps()

    def _note_optimizer_step(self, optimizer: Optimizer, *_: object) -> None:
        if self._loop and optimizer in self._tracked:
            self._loop.state.gradients_pending = False
        else:
            _guards.refuse_untracked(optimizer, self._tracked)

    def _has_begun(self) -> bool:
        return self._loop is not None and self._loop.state.is_held

    def _before_loop(self, name: str) -> None:
        if self._loop:
            raise EbbtideError(f"call job.{name} before job.batches, where the workers share state")

    def _in_step(self, name: str) -> tuple[Loop, Shard]:
        if self._loop is None or self._loop.shard is None:
            raise EbbtideError(f"job.{name} belongs inside the loop over job.batches")
        return self._loop, self._loop.shard


_OWN_GROUP = (
    "the script has made a process group, but an in-place job gets a new one at each resize; "
    "remove init_process_group, or submit with --resize restart"
)
