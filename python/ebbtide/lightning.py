"""Lets a Lightning script be resized with `--resize restart`.

callback = EbbtideCallback()
trainer = Trainer(strategy=EbbtideStrategy(), callbacks=[callback], max_steps=...)
trainer.fit(model, ckpt_path=callback.last_checkpoint())
"""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy

from ebbtide._launch import Launch
from ebbtide._log import log
from ebbtide.torch._checkpoints import Checkpoints, Stamp
from ebbtide.torch._device import cap_memory, prepare_network
from ebbtide.worker import Worker


class EbbtideCallback(Callback):
    """Reports progress, and saves at an interval and when told to stop.

    `checkpoint_dir` serves outside Ebbtide, where the job has no folder of its own.
    """

    _worker: Worker

    def __init__(self, checkpoint_dir: str | os.PathLike[str] | None = None) -> None:
        self._launch = Launch.from_environment()
        self._checkpoints = Checkpoints.of(self._launch, checkpoint_dir)
        self._run = self._step = self._total_steps = 0
        prepare_network(self._launch)

    def last_checkpoint(self) -> Path | None:
        """For `ckpt_path`: the newest sound checkpoint, if there is one yet."""
        return self._checkpoints.newest() if self._checkpoints else None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        cap_memory(self._launch, trainer.strategy.root_device)
        if self._checkpoints:
            self._run = trainer.strategy.broadcast(self._checkpoints.next_run())
        total = trainer.estimated_stepping_batches
        self._total_steps = max(int(total), 0) if math.isfinite(total) else 0
        self._step = trainer.global_step
        # Only now, so as to displace Lightning's handler, which exits without saving.
        self._worker = Worker()
        if trainer.is_global_zero:
            log.info("size %d from step %d", trainer.world_size, self._step)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step == self._step:
            return
        self._step = trainer.global_step
        self._worker.report(self._step, self._total_steps)
        due = self._checkpoints is not None and self._checkpoints.due
        wishes = torch.tensor([self._worker.stop_requested, due], dtype=torch.int32)
        stop, save = trainer.strategy.reduce(wishes.to(trainer.strategy.root_device), None, "sum")
        if stop or save:
            self._save(trainer)
        if stop:
            if self._checkpoints and trainer.is_global_zero:
                log.info("saved step %d in %s", self._step, self._checkpoints.folder)
            self._worker.exit_stopped()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)
        self._worker.finish()

    def _save(self, trainer: Trainer) -> None:
        if self._checkpoints is None:
            return
        stamp = Stamp(self._run, self._launch.generation, trainer.global_step)
        trainer.save_checkpoint(self._checkpoints.partial(stamp))
        if trainer.is_global_zero:
            self._checkpoints.publish(stamp)
        self._checkpoints.restart_clock()
        trainer.strategy.barrier()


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
