"""What the environment says about how this process was started."""

from __future__ import annotations

import os
import signal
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
    worker: int
    token: str = field(repr=False)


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
    gpu_share: float | None

    @classmethod
    def from_environment(cls) -> Launch:
        state_dir = _read("EBBTIDE_DIR", Path)
        token = _read("EBBTIDE_JOB_TOKEN", str)
        worker = _read("EBBTIDE_WORKER_ID", int) or 0
        enrolment = Enrolment(state_dir, worker, token) if state_dir and token else None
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
            gpu_share=_read("EBBTIDE_GPU_SHARE", float),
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
