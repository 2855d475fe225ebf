"""Submits and watches jobs, as the `ebbtide` command does."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any, Literal

from ebbtide import _fields
from ebbtide._connection import Connection
from ebbtide.errors import DeclinedError, EbbtideError, ManagerAwayError

StrPath = str | os.PathLike[str]

_RESIZE_MODES = {
    None: "RESIZE_MODE_UNSPECIFIED",
    "in-place": "RESIZE_MODE_IN_PLACE",
    "restart": "RESIZE_MODE_RESTART",
}
_RETRY_S = 0.5


@dataclass(frozen=True)
class JobStatus:
    id: int
    name: str
    # queued, running, paused, succeeded, failed or cancelled
    state: str
    size: int
    step: int | None
    total_steps: int | None
    expected_finish: datetime | None
    reason: str
    exit_code: int | None
    failures: int
    checkpoint_dir: Path

    @property
    def ended(self) -> bool:
        return self.state in ("succeeded", "failed", "cancelled")


class Client:
    """It finds the manager and the token where the command line does.

    `submit` and `watch` wait `patience` seconds for a manager that is away, as during a restart.
    """

    def __init__(
        self, dir: StrPath | None = None, *, token_file: StrPath | None = None, patience: float = 15
    ) -> None:
        state_dir = Path(dir or os.environ.get("EBBTIDE_DIR") or "~/.ebbtide").expanduser()
        path = Path(token_file or os.environ.get("EBBTIDE_TOKEN_FILE") or state_dir / "admin.token")
        try:
            token = path.read_text(encoding="ascii").strip()
        except (OSError, ValueError) as error:
            raise EbbtideError(
                f"cannot read a token from {path} ({error}); start a manager with `ebbtide up`, or "
                "name its state folder with EBBTIDE_DIR"
            ) from None
        self._manager = Connection(state_dir.absolute(), token, "Control")
        self._patience = patience

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._manager.close()

    def submit(
        self,
        command: Sequence[StrPath],
        *,
        gpus: int | tuple[int, int] = 1,
        resize: Literal["in-place", "restart"] | None = None,
        name: str = "",
        deadline: datetime | timedelta | None = None,
        duration: timedelta | None = None,
        run_if_late: bool = False,
        priority: int = 0,
        retries: int | None = None,
        gpu_share: float | None = None,
        gpu_memory_mib: int | None = None,
        gpu_types: Sequence[str] = (),
        cpus: float = 0,
        memory_mib: int = 0,
        watts: float | None = None,
        profile: str = "",
        per_node: bool = False,
        stop_signal: str = "",
        stop_grace: timedelta | None = None,
        checkpoint_dir: StrPath | None = None,
        checkpoint_interval: timedelta | None = None,
        checkpoints_kept: int | None = None,
        directory: StrPath = ".",
        environment: Mapping[str, str] | None = None,
    ) -> JobStatus:
        """The options are those of `ebbtide submit`. No shell reads `command`."""
        if isinstance(command, str) or isinstance(gpu_types, str):
            raise TypeError('command and gpu_types are lists, such as ["python", "train.py"]')
        if not isinstance(gpus, int) and (isinstance(gpus, str) or len(gpus) != 2):
            raise TypeError(f"gpus={gpus!r} must be a number, or a pair such as (1, 8)")
        if resize not in _RESIZE_MODES:
            raise ValueError(f'resize={resize!r} is neither "in-place" nor "restart"')
        if gpu_share is not None and gpu_memory_mib is not None:
            raise ValueError("gpu_share and gpu_memory_mib exclude each other; give one")
        spec = {
            "name": name,
            "command": {
                "argv": [os.fspath(word) for word in command],
                "directory": str(Path(directory).absolute()),
                "environment": dict(os.environ if environment is None else environment),
                "umask": _umask(),
            },
            "sizes": _fields.sizes(gpus, gpus) if isinstance(gpus, int) else _fields.sizes(*gpus),
            "resize": _RESIZE_MODES[resize],
            "demand": {
                "gpu_share": gpu_share,
                "gpu_memory_mib": gpu_memory_mib,
                "gpu_types": list(gpu_types),
                "cpus": cpus,
                "memory_mib": memory_mib,
            },
            "watts_per_gpu": watts,
            "profile": profile,
            "per_node": per_node,
            "deadline": _moment(deadline),
            "run_if_late": run_if_late,
            "duration": _length(duration),
            "priority": priority,
            "retries": retries,
            "stop_signal": stop_signal,
            "stop_grace": _length(stop_grace),
            "checkpoint_dir": checkpoint_dir and str(Path(checkpoint_dir).absolute()),
            "checkpoint_interval": _length(checkpoint_interval),
            "checkpoints_kept": checkpoints_kept,
        }
        key, since = uuid.uuid4().hex, time.monotonic()
        while True:
            try:
                answer = self._manager.call("Submit", timeout=120, spec=spec, idempotency_key=key)
                break
            except ManagerAwayError as error:
                self._wait_or_raise(error, since)
        if not answer.HasField("job"):
            raise DeclinedError(_time(answer, "earliest_promise"))
        return _status(answer.job)

    def jobs(self) -> list[JobStatus]:
        return [_status(job) for job in self._manager.call("ListJobs").jobs]

    def job(self, id: int) -> JobStatus:
        return _status(self._manager.call("ExplainJob", id=_job_id(id)).job)

    def watch(self, id: int) -> Iterator[JobStatus]:
        """The job now and after each change, until it has ended."""
        away_since = None
        while True:
            try:
                for job in map(_status, self._manager.stream("WatchJob", id=_job_id(id))):
                    away_since = None
                    yield job
                    if job.ended:
                        return
                raise ManagerAwayError(f"the manager stopped before job {id} had ended")
            except ManagerAwayError as error:
                away_since = away_since or time.monotonic()
                self._wait_or_raise(error, away_since)

    def wait(self, id: int) -> JobStatus:
        return next(job for job in self.watch(id) if job.ended)

    def resize(self, id: int, min: int, max: int) -> JobStatus:
        return _status(
            self._manager.call("ResizeJob", id=_job_id(id), sizes=_fields.sizes(min, max))
        )

    def cancel(self, id: int) -> JobStatus:
        return _status(self._manager.call("CancelJob", id=_job_id(id)))

    def logs(self, id: int) -> str:
        """What all the job's workers have written so far."""
        chunks = self._manager.stream("ReadLogs", id=_job_id(id))
        return b"".join(chunk.text for chunk in chunks).decode(errors="replace")

    def _wait_or_raise(self, error: ManagerAwayError, away_since: float) -> None:
        if time.monotonic() - away_since >= self._patience:
            raise error
        time.sleep(_RETRY_S)


def _job_id(id: int) -> int:
    if isinstance(id, str):
        raise TypeError(f"{id!r} is no job's number; `jobs()` gives the `id` for each name")
    return id


def _length(length: timedelta | None) -> dict[str, int] | None:
    return None if length is None else _fields.duration(length.total_seconds())


def _moment(when: datetime | timedelta | None) -> dict[str, int] | None:
    if when is None:
        return None
    if isinstance(when, timedelta):
        return _fields.duration(time.time() + when.total_seconds())
    if not isinstance(when, datetime):
        raise TypeError(f"the deadline {when!r} must be a datetime, or a timedelta from now")
    return _fields.duration(when.timestamp())


def _time(message: Any, field: str) -> datetime | None:
    stamp = _optional(message, field)
    return None if stamp is None else datetime.fromtimestamp(stamp.seconds, timezone.utc)


def _optional(message: Any, field: str) -> Any:
    return getattr(message, field) if message.HasField(field) else None


def _status(job: Any) -> JobStatus:
    state = job.DESCRIPTOR.fields_by_name["state"].enum_type.values_by_number.get(job.state)
    return JobStatus(
        id=job.id,
        name=job.name,
        state=state.name.removeprefix("JOB_STATE_").lower() if state else "unknown",
        size=job.size,
        step=_optional(job, "step"),
        total_steps=_optional(job, "total_steps"),
        expected_finish=_time(job, "expected_finish"),
        reason=job.reason,
        exit_code=_optional(job, "exit_code"),
        failures=job.failures,
        checkpoint_dir=Path(job.checkpoint_dir),
    )


def _umask() -> int | None:
    """From /proc, since `os.umask` would change it for a moment under other threads."""
    status = Path("/proc/self/status")
    lines = status.read_bytes().splitlines() if status.exists() else []
    return next((int(line.split()[1], 8) for line in lines if line.startswith(b"Umask:")), None)
