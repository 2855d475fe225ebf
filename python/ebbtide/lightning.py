"""Lets a Lightning script be resized with `--resize restart`.

trainer = Trainer(strategy=EbbtideStrategy(), callbacks=[EbbtideCallback()], max_epochs=...)
trainer.fit(model)
"""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import RunningStage, TrainerFn

from ebbtide._launch import Launch
from ebbtide.errors import EbbtideError
from ebbtide.torch import _tracked
from ebbtide.torch._checkpoints import Checkpoints
from ebbtide.torch._device import prepare_network
from ebbtide.torch._patches import Patches
from ebbtide.torch._redealt import Layout
from ebbtide.torch._restarted import RestartedTraining, seed_if_in_a_job

_KEY = "ebbtide"

seed_if_in_a_job()


class EbbtideCallback(Callback):
    """Reports progress, saves at an interval and when told to stop, and resumes by itself.

    Each step keeps its samples at any size. `global_batch` is their number, accumulation included.
    Without it, that is what the loader's batch comes to at the job's first size. `checkpoint_dir`
    serves where the job has not been given one.

    `fit` raises `EbbtideError` unless it trains on one DataLoader, and `MismatchError` if the
    workers or the checkpoint disagree on the data.
    """

    _training: RestartedTraining

    def __init__(
        self,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        *,
        global_batch: int | None = None,
    ) -> None:
        self._launch = Launch.from_environment()
        self._checkpoints = Checkpoints.of(self._launch, checkpoint_dir)
        self._global_batch = global_batch
        self._patches = Patches()
        self._offered: Path | None = None
        self._is_resuming = False
        self._to_keep: str | None = None
        self._step = self._total_steps = self._logged_steps = 0
        self._factor = 1.0
        # The epoch in which the script last made a loader, and that loader's batch.
        self._loaded: tuple[int, int] | None = None
        prepare_network(self._launch)

    def last_checkpoint(self) -> Path | None:
        """The newest sound checkpoint in the folder, if any. `fit` finds its own without this."""
        self._offered = self._checkpoints.newest() if self._checkpoints else None
        return self._offered

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # A Tuner calls `fit` too, and leaves it before the training.
        is_tuning = any(getattr(each, "_early_exit", False) for each in vars(trainer)["callbacks"])
        if stage != TrainerFn.FITTING or is_tuning:
            return
        self._training = RestartedTraining(self._launch, self._checkpoints)
        self._loaded, self._is_resuming = None, False
        # The callback resumes the loader, which Lightning cannot know.
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")
        # Lightning has no hook for any of these.
        wrap = self._patches.wrap
        wrap(trainer._checkpoint_connector, "resume_start", partial(self._resume, trainer))
        wrap(trainer._checkpoint_connector, "restore_training_state", partial(self._load, trainer))
        wrap(trainer._data_connector, "_prepare_dataloader", partial(self._deal, trainer))
        wrap(trainer.strategy, "backward", self._backward)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._patches:
            # A training that had finished before a pause calls no hook of its loop.
            self._training.note_finished()
            self._close()

    def on_exception(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._patches:
            self._close()

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._patches and self._training.origin and _KEY in checkpoint:
            self._training.restore(checkpoint[_KEY])
            self._is_resuming = bool(self._training.saved)
            trainer.should_stop = self._training.saved.get("finished", False)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._to_keep:
            checkpoint[_KEY] = self._to_keep

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        total = trainer.estimated_stepping_batches
        self._total_steps = max(int(total), 0) if math.isfinite(total) else 0
        self._step = -1
        self._training.begin(trainer.global_step, trainer.strategy.root_device)
        if self._is_resuming:
            # The checkpoint counts the batch that was about to begin, in parts of its own size.
            loop, parts = trainer.fit_loop.epoch_loop, self._training.loader.layout.parts
            progress, self._logged_steps = loop.batch_progress, loop._batches_that_stepped
            for count in (progress.total, progress.current):
                done = count.completed * parts // self._training.saved["parts"]
                count.reset()
                count.increment_by(done)
            progress.is_last_batch = False

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        training = self._training
        if self._is_resuming:
            # Otherwise it logs a step ahead, and skips this epoch's ReduceLROnPlateau.
            trainer.fit_loop.epoch_loop._batches_that_stepped = self._logged_steps
            self._is_resuming = trainer.fit_loop._restarting = False
        if trainer.global_step != self._step and training.loader.pending[0].number == 0:
            training.before_step(trainer.global_step, self._total_steps, self._writer(trainer))
        self._step = trainer.global_step
        # DDP and the accumulation take plain means.
        self._factor = training.take_part().weight * training.size * training.loader.layout.parts

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._training.finish(trainer.global_step, self._total_steps, self._writer(trainer))

    def _resume(self, trainer: Trainer, load: Callable[..., None], path: Any, **how: Any) -> None:
        settings = {
            "max_epochs": str(trainer.max_epochs),
            "max_steps": str(trainer.max_steps),
            "the model": _tracked.describe(trainer.lightning_module),
        }
        for name, value in trainer.lightning_module.hparams.items():
            if isinstance(value, bool | int | float | str):
                settings[str(name)] = str(value)
        if origin := self._training.claim(settings):
            path = origin.path
        elif path and Path(path) == self._offered:
            path = None
        load(path, **how)

    def _load(self, trainer: Trainer, load: Callable[[], None]) -> None:
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        with self._training.loading(trainer.optimizers, schedulers):
            load()

    def _deal(
        self, trainer: Trainer, prepare: Callable[..., Any], loader: Any, **how: Any
    ) -> object:
        loader, training = prepare(loader, **how), self._training
        if how["mode"] != RunningStage.TRAINING:
            return loader
        sampler = getattr(loader, "batch_sampler", None)
        each, parts = getattr(sampler, "batch_size", 1), trainer.accumulate_grad_batches
        if self._loaded is None:
            batch = training.choose_batch(self._global_batch or each * parts * training.size)
        elif self._loaded[0] != trainer.current_epoch:
            batch = max(training.loader.layout.global_batch * each // self._loaded[1], 1)
        else:
            raise EbbtideError(
                "Ebbtide cannot find its place again in several training loaders; combine them in "
                "one dataset"
            )
        self._loaded = trainer.current_epoch, each
        if sampler is not None and isinstance(loader.sampler, DistributedSamplerWrapper):
            # The wrapper would shuffle what the script's sampler has put in order.
            sampler.sampler = sampler.sampler.dataset._sampler
        progress = trainer.fit_loop.epoch_loop.batch_progress
        return training.deal(
            loader,
            Layout(training.rank, training.size, batch, parts),
            int(os.environ.get("PL_GLOBAL_SEED", 0)),
            lambda: (trainer.current_epoch, progress.current.ready),
            may_change=vars(trainer)["reload_dataloaders_every_n_epochs"] > 0,
        )

    def _backward(
        self, backward: Callable[..., Any], loss: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        is_even = math.isclose(self._factor, 1)
        return backward(loss if is_even else loss * self._factor, *args, **kwargs)

    def _writer(self, trainer: Trainer) -> Callable[[Path, str], None]:
        def write(path: Path, state: str) -> None:
            self._to_keep = state
            trainer.save_checkpoint(path)
            self._to_keep = None

        return write

    def _close(self) -> None:
        self._patches.undo()
        self._training.close()


class EbbtideStrategy(DDPStrategy):
    """DDP on whatever workers were started: Lightning's own needs as many on every node."""

    def __init__(self, **options: Any) -> None:
        self._launched = TorchElasticEnvironment.detect()
        if self._launched:
            options["cluster_environment"] = _UnevenEnvironment()
        super().__init__(**options)

    @property
    def root_device(self) -> torch.device:
        # Workers without a GPU all have the one CPU.
        if self.parallel_devices and self.parallel_devices[0].type == "cpu":
            return self.parallel_devices[0]
        return super().root_device

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        if not self._launched:
            return super().distributed_sampler_kwargs
        return {"num_replicas": self.world_size, "rank": self.global_rank}


class _UnevenEnvironment(TorchElasticEnvironment):
    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """The launcher has chosen both."""
