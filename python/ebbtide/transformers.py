"""Lets a script that uses Hugging Face's Trainer be resized with `--resize restart`.

trainer = Trainer(model, arguments, ..., callbacks=[EbbtideCallback()])
trainer.train()
"""

from __future__ import annotations

import json
import math
import os
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers.trainer
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ebbtide._launch import Launch
from ebbtide.errors import EbbtideError, MismatchError
from ebbtide.torch import _tracked, _versions
from ebbtide.torch._checkpoints import Checkpoints
from ebbtide.torch._device import prepare_network
from ebbtide.torch._order import ENDLESS, Position
from ebbtide.torch._patches import Patches
from ebbtide.torch._redealt import Layout
from ebbtide.torch._restarted import RestartedTraining, seed_if_in_a_job

_OWN_STATE = "ebbtide.json"
# With these, a checkpoint belongs to another training.
_SETTINGS = (
    *("learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay", "optim"),
    *("num_train_epochs", "max_steps", "max_grad_norm", "seed", "data_seed"),
)
_IGNORED_LABEL = -100

seed_if_in_a_job()


class EbbtideCallback(TrainerCallback):
    """Reports progress, saves at an interval and when told to stop, and resumes by itself.

    Make it before the `TrainingArguments`, which connect the workers, and give it to `Trainer`.
    Each step keeps its samples at any size. `global_batch` is their number, accumulation included.
    Without it, that is what the arguments come to at the job's first size.

    `train` raises `EbbtideError` for what cannot be resumed exactly, and `MismatchError` if the
    workers or the checkpoint disagree on the data.
    """

    _trainer: Any
    _training: RestartedTraining

    def __init__(self, *, global_batch: int | None = None) -> None:
        if _versions.release(transformers.__version__) < (4, 57):
            raise EbbtideError(
                f"the callback needs transformers 4.57 or later, not {transformers.__version__}"
            )
        self._launch = Launch.from_environment()
        self._global_batch = global_batch
        self._patches = Patches()
        self._offered: str | None = None
        self._best: str | None = None
        # What the loss of a part with all of the step's samples would be multiplied by. None if the
        # loss is already a share of the step's tokens.
        self._scale: float | None = 1.0
        prepare_network(self._launch)

    @property
    def checkpoint_dir(self) -> str | None:
        """The job's own folder, as a choice for `output_dir`, or None outside Ebbtide."""
        folder = self._launch.checkpoint_dir
        return str(folder) if folder else None

    def last_checkpoint(self, output_dir: str | os.PathLike[str] | None) -> str | None:
        """The newest whole checkpoint in the folder, if any. `train` finds its own without this."""
        checkpoints = self._checkpoints(output_dir)
        if checkpoints and (newest := checkpoints.newest()):
            self._offered = _trainers_part(newest)
            return self._offered
        # The first release marked the Trainer's own.
        marks = Path(output_dir or "").glob("checkpoint-[0-9]*/ebbtide-whole*")
        return max((str(mark.parent) for mark in marks), key=lambda f: (len(f), f), default=None)

    def on_init_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        # No event tells a callback its Trainer, or comes before the data and the checkpoint.
        selves = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
        trainer: Any = next(each for each in selves if isinstance(each, Trainer))
        train = trainer.train
        trainer.train = lambda *args, **kwargs: self._train(trainer, train, *args, **kwargs)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if not self._patches:
            raise EbbtideError(
                "give the EbbtideCallback to Trainer(callbacks=[...]), and do not add it later"
            )
        state.best_model_checkpoint = self._best or state.best_model_checkpoint
        # Not every release calls the loader when there is no checkpoint.
        self._training.note_settings([self._trainer.optimizer], [self._trainer.lr_scheduler])
        self._training.begin(state.global_step, args.device)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._training.before_step(state.global_step, state.max_steps, self._write)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self._training.saved.get("finished"):
            control.should_training_stop = True
            control.should_save = control.should_evaluate = False

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._training.finish(state.global_step, state.max_steps, self._write)

    def _train(
        self,
        trainer: Any,
        train: Callable[..., Any],
        resume_from_checkpoint: str | bool | None = None,
        trial: object = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        _check(trainer, trial)
        self._trainer, self._best = trainer, None
        checkpoints = self._checkpoints(trainer.args.output_dir)
        self._training = RestartedTraining(self._launch, checkpoints)
        try:
            with self._patches as patches:
                patches.wrap(trainer, "get_train_dataloader", self._deal)
                patches.wrap(trainer, "_load_optimizer_and_scheduler", self._load)
                patches.wrap(trainer, "get_batch_samples", self._fetch)
                patches.wrap(trainer, "training_step", self._weigh)
                patches.set(transformers.trainer, "skip_first_batches", lambda loader, _: loader)
                patches.set(trainer.args, "ignore_data_skip", False)
                patches.set(trainer.args, "average_tokens_across_devices", True)
                return train(self._resume(resume_from_checkpoint), trial, *args, **kwargs)
        finally:
            self._training.close()

    def _checkpoints(self, output_dir: str | os.PathLike[str] | None) -> Checkpoints | None:
        # `push_to_hub` uploads all of `output_dir` but what begins with an underscore.
        return Checkpoints.of(self._launch, Path(output_dir or "", "_ebbtide"))

    def _resume(self, asked: str | bool | None) -> str | bool | None:
        arguments = self._trainer.args
        settings = {name: str(getattr(arguments, name, None)) for name in _SETTINGS}
        settings["the model"] = _tracked.describe(self._trainer.model)
        if (origin := self._training.claim(settings)) is None:
            return None if asked == self._offered else asked
        # The user may have named the Trainer's own part of it.
        files = (folder / _OWN_STATE for folder in (origin.path, origin.path.parent))
        if (file := next(filter(Path.exists, files), None)) is None:
            raise MismatchError(f"the checkpoint {origin.path} was not made with the Trainer")
        own = json.loads(file.read_bytes())
        self._training.restore(own["state"])
        if not origin.is_named:
            self._best = own["best"]
            # Such as EarlyStoppingCallback's patience.
            self._patches.set(arguments, "restore_callback_states_from_checkpoint", True)
        return _trainers_part(origin.path)

    def _load(self, load: Callable[[str | None], None], checkpoint: str | None) -> None:
        with self._training.loading([self._trainer.optimizer], [self._trainer.lr_scheduler]):
            load(checkpoint)

    def _deal(self, make_loader: Callable[[], Any]) -> object:
        trainer, training = self._trainer, self._training
        arguments, size = trainer.args, training.size
        with Patches() as patches:
            patches.set(trainer.accelerator, "prepare_data_loader", lambda loader, **_: loader)
            loader = make_loader()
        each, parts = arguments.train_batch_size, arguments.gradient_accumulation_steps
        batch = training.choose_batch(self._global_batch or each * parts * size)
        sampler = getattr(loader, "sampler", None)
        if type(sampler).__name__ == "LengthGroupedSampler":
            vars(sampler)["batch_size"] = batch
        # Fewer workers accumulate more, and so need no more memory. DeepSpeed counts for itself.
        if not trainer.is_deepspeed_enabled and getattr(loader, "batch_size", None):
            parts = math.ceil(batch / (each * size))
            self._patches.set(arguments, "gradient_accumulation_steps", parts)
        seed = arguments.seed if arguments.data_seed is None else arguments.data_seed
        return training.deal(
            loader, Layout(training.rank, size, batch, parts), seed, self._progress
        )

    def _progress(self) -> tuple[int, int]:
        loader, step = self._training.loader, self._trainer.state.global_step
        parts = self._trainer.args.gradient_accumulation_steps
        steps = loader.order.steps_left_in_epoch(Position()) * loader.layout.parts
        in_an_epoch = ENDLESS if loader.order.samples == ENDLESS else math.ceil(steps / parts)
        return step // in_an_epoch, step % in_an_epoch * parts

    def _fetch(
        self, fetch: Callable[..., Any], batches: Any, count: int, *rest: Any
    ) -> tuple[list[Any], Any]:
        """A step's batches, and their tokens without those of stand-ins."""
        trainer, training = self._trainer, self._training
        count = 0 if training.saved.get("finished") else count
        fetched = [batch for _, batch in zip(range(count), batches, strict=False)]
        counted = [
            batch if part.weight else _without_labels(batch)
            for batch, part in zip(fetched, training.loader.pending, strict=False)
        ]
        _, tokens = fetch(iter(counted), len(counted), *rest)
        is_scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
        if is_scaled is None:
            is_counted = trainer.model_accepts_loss_kwargs and tokens is not None
            is_scaled = is_counted or trainer.compute_loss_func is not None
        parts = 1 if is_scaled or training.loader.order.whole_batches else len(fetched)
        self._scale = None if is_scaled and tokens is not None else training.size * parts
        return fetched, tokens

    def _weigh(self, step: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        weight = self._training.take_part().weight
        factor = float(weight > 0) if self._scale is None else weight * self._scale
        if math.isclose(factor, 1):
            return step(*args, **kwargs)
        with Patches() as patches:
            patches.wrap(
                self._trainer.accelerator,
                "backward",
                lambda backward, loss, **how: backward(loss * factor, **how),
            )
            return step(*args, **kwargs) * factor

    def _write(self, folder: Path, state: str) -> None:
        """Apart from the script's own checkpoints, so that neither kind pushes out the other."""
        trainer = self._trainer
        best = trainer.state.best_model_checkpoint
        with Patches() as patches:
            patches.set(trainer, "_get_output_dir", lambda trial: str(folder))
            patches.set(trainer.args, "push_to_hub", False)
            patches.set(trainer.args, "save_only_model", False)
            patches.set(trainer.args, "save_total_limit", None)
            patches.set(trainer.state, "best_model_checkpoint", best)
            trainer._save_checkpoint(trainer.model_wrapped, None)
        if self._training.rank == 0:
            (folder / _OWN_STATE).write_text(json.dumps({"state": state, "best": best}))


def _check(trainer: Any, trial: object) -> None:
    arguments = trainer.args
    if trial is not None:
        raise EbbtideError("a restart would draw other trials; submit each as a member of an array")
    if arguments.auto_find_batch_size:
        raise EbbtideError("auto_find_batch_size would change the global batch; unset it")
    if getattr(arguments, "train_sampling_strategy", None) == "batch_rebalance":
        raise EbbtideError("the order of batch_rebalance depends on the size; use group_by_length")
    whole = arguments.train_batch_size * arguments.gradient_accumulation_steps
    if trainer.get_total_train_batch_size(arguments) != whole * arguments.world_size:
        raise EbbtideError(
            "the callback gives each worker samples of its own, which tensor and context "
            "parallelism do not want; use ebbtide.Worker with the Trainer's own checkpoints"
        )


def _trainers_part(checkpoint: Path) -> str:
    return str(next(checkpoint.glob("checkpoint-*"), checkpoint))


def _without_labels(batch: Any) -> Any:
    labels = [name for name in ("labels", "shift_labels") if torch.is_tensor(batch.get(name))]
    return {**batch, **{name: torch.full_like(batch[name], _IGNORED_LABEL) for name in labels}}
