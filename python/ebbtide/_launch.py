"""What the environment says about how this process was started."""

from __future__ import annotations

import hashlib
import os
import shlex
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from ebbtide.errors import EbbtideError

T = TypeVar("T")


@dataclass(frozen=True)
class Enrolment:
    """Who this worker is to the manager."""

    state_dir: Path
    job: int
    worker: int
    token: str = field(repr=False)

    @property
    def job_key(self) -> str:
        """Unlike its number, this tells the job from those of other instances."""
        return hashlib.sha256(self.token.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Launch:
    """The rank and the size are those at the start. They go stale in an in-place job."""

    rank: int
    size: int
    local_rank: int
    enrolment: Enrolment | None
    in_place: bool
    generation: int
    host: str | None
    stop_signal: signal.Signals
    checkpoint_dir: Path | None
    checkpoint_interval: float | None
    checkpoints_kept: int | None
    resume_from: Path | None
    gpu_share: float | None
    # The script and its arguments, and its place in an array.
    command: str

    @property
    def has_default_folder(self) -> bool:
        """Whether `checkpoint_dir` is one that nobody chose."""
        if not (self.enrolment and self.checkpoint_dir):
            return False
        default = self.enrolment.state_dir / "checkpoints" / str(self.enrolment.job)
        return self.checkpoint_dir.resolve() == default.resolve()

    @classmethod
    def from_environment(cls) -> Launch:
        state_dir = _read("EBBTIDE_DIR", Path)
        token = _read("EBBTIDE_JOB_TOKEN", str)
        job, worker = _read("EBBTIDE_JOB_ID", int) or 0, _read("EBBTIDE_WORKER_ID", int) or 0
        enrolment = Enrolment(state_dir, job, worker, token) if state_dir and token else None
        command = shlex.join([Path(sys.argv[0]).name, *sys.argv[1:]])
        index = _read("EBBTIDE_ARRAY_INDEX", str) or _read("SLURM_ARRAY_TASK_ID", str)
        return cls(
            rank=_read("RANK", int) or 0,
            size=_read("WORLD_SIZE", int) or 1,
            local_rank=_read("LOCAL_RANK", int) or 0,
            enrolment=enrolment,
            in_place=enrolment is not None and _read("EBBTIDE_RESIZE", str) == "in-place",
            generation=_read("EBBTIDE_GENERATION", int) or 0,
            host=_read("EBBTIDE_HOST", str),
            stop_signal=_read("EBBTIDE_STOP_SIGNAL", _signal) or signal.SIGTERM,
            checkpoint_dir=_read("EBBTIDE_CHECKPOINT_DIR", Path),
            checkpoint_interval=_read("EBBTIDE_CHECKPOINT_INTERVAL_S", float),
            checkpoints_kept=_read("EBBTIDE_CHECKPOINTS_KEPT", int),
            resume_from=_read("EBBTIDE_RESUME_FROM", Path),
            gpu_share=_read("EBBTIDE_GPU_SHARE", float),
            command=f"{command} [{index}]" if index else command,
        )


def _read(name: str, parse: Callable[[str], T]) -> T | None:
    text = os.environ.get(name, "").strip()
    try:
        return parse(text) if text else None
    except (KeyError, ValueError):
        raise EbbtideError(f"cannot understand {name}={text}; correct it or unset it") from None


def _signal(name: str) -> signal.Signals:
    if name.isdigit():
        return signal.Signals(int(name))
    return signal.Signals["SIG" + name.upper().removeprefix("SIG")]
