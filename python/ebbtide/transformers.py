"""Lets a script that uses Hugging Face's Trainer be resized with `--resize restart`.

callback = EbbtideCallback()
trainer = Trainer(model, arguments, ..., callbacks=[callback])
trainer.train(resume_from_checkpoint=callback.last_checkpoint(arguments.output_dir))
"""

from __future__ import annotations

import os
import shutil
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ebbtide._launch import Launch
from ebbtide._log import log
from ebbtide.torch._checkpoints import DEFAULT_INTERVAL_S, DEFAULT_KEPT
from ebbtide.torch._device import cap_memory, prepare_network
from ebbtide.worker import Worker

# The Trainer fills a checkpoint's folder file by file, so one of these marks it as whole. The
# second is for a checkpoint that only the callback asked for, and may therefore delete.
_WHOLE = "ebbtide-whole"
_WHOLE_AND_OURS = "ebbtide-whole-temporary"


class EbbtideCallback(TrainerCallback):
    """Reports progress, and has the Trainer save at an interval and when told to stop.

    Make it before the `TrainingArguments`, which connect the workers.
    """

    _worker: Worker

    def __init__(self) -> None:
        self._launch = Launch.from_environment()
        self._interval = self._launch.checkpoint_interval or DEFAULT_INTERVAL_S
        self._saved_at = time.monotonic()
        self._stopping = False
        self._asked_to_save = False
        prepare_network(self._launch)

    @property
    def checkpoint_dir(self) -> str | None:
        """The job's own folder, as a choice for `output_dir`, or None outside Ebbtide."""
        folder = self._launch.checkpoint_dir
        return str(folder) if folder else None

    def last_checkpoint(self, output_dir: str | os.PathLike[str] | None) -> str | None:
        """For `resume_from_checkpoint`: the newest whole checkpoint, if there is one yet."""
        whole = _marked(output_dir, f"{_WHOLE}*")
        return str(whole[-1]) if whole else None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if args.save_only_model:
            raise ValueError("a job cannot resume without its optimizer; unset save_only_model")
        cap_memory(self._launch, args.device)
        self._worker = Worker()
        if state.is_world_process_zero:
            log.info("size %d from step %d", args.world_size, state.global_step)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        batch = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        self._worker.report(state.global_step, state.max_steps, batch)
        due = time.monotonic() - self._saved_at >= self._interval
        self._stopping, due = _any_rank(args, self._worker.stop_requested, due)
        self._asked_to_save = (self._stopping or due) and not control.should_save
        control.should_save = control.should_save or self._asked_to_save

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        # Each rank writes a part. Resumed after its last step, the Trainer would take one more.
        _barrier(args)
        if args.should_save and state.global_step < state.max_steps:
            self._mark_whole(Path(args.output_dir or "", f"checkpoint-{state.global_step}"))
        self._saved_at, self._asked_to_save = time.monotonic(), False
        if self._stopping:
            if state.is_world_process_zero:
                log.info("saved step %d in %s", state.global_step, args.output_dir)
            _barrier(args)
            self._worker.exit_stopped()

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._worker.finish()

    def _mark_whole(self, checkpoint: Path) -> None:
        (checkpoint / (_WHOLE_AND_OURS if self._asked_to_save else _WHOLE)).touch()
        kept = self._launch.checkpoints_kept or DEFAULT_KEPT
        for old in _marked(checkpoint.parent, _WHOLE_AND_OURS)[:-kept]:
            (old / _WHOLE_AND_OURS).unlink(missing_ok=True)
            shutil.rmtree(old, ignore_errors=True)


def _marked(output_dir: str | os.PathLike[str] | None, mark: str) -> list[Path]:
    """Oldest first."""
    folders = {found.parent for found in Path(output_dir or "").glob(f"checkpoint-*/{mark}")}
    steps = {folder: folder.name.removeprefix("checkpoint-") for folder in folders}
    return sorted((f for f in folders if steps[f].isdigit()), key=lambda f: int(steps[f]))


def _any_rank(args: TrainingArguments, *wishes: bool) -> list[bool]:
    if args.world_size == 1:
        return list(wishes)
    counts = torch.tensor(wishes, dtype=torch.int32, device=args.device)
    dist.all_reduce(counts)
    return [count > 0 for count in counts.tolist()]


def _barrier(args: TrainingArguments) -> None:
    _any_rank(args, True)
