"""Gives each training a folder of its own, and finds that folder again.

One checkpoint folder may serve a loop over seeds, or several jobs. The first training keeps its
files in the folder itself, and the others in `training2`, `training3` and so on. Beside its
checkpoints each has a record of whose it is and how it was set up.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from itertools import count
from pathlib import Path
from typing import IO, Any

from ebbtide._launch import Launch
from ebbtide._log import log
from ebbtide.client import Client
from ebbtide.errors import EbbtideError, ManagerAwayError, MismatchError
from ebbtide.torch import _fingerprint, _script
from ebbtide.torch._fingerprint import Fingerprint

_RECORD = "training.json"
_LOCK = "training.lock"
_ATTEMPTS = 50
_RETRY_S = 0.1
_PROCESS = uuid.uuid4().hex


@dataclass(frozen=True)
class Record:
    command: str
    code: str
    # In words fit for an error message.
    settings: dict[str, str]
    data: Fingerprint | None
    # What a script that chooses no seed is seeded from.
    default_seed: str
    # These three are None outside Ebbtide.
    job: str | None
    job_id: int | None
    state_dir: str | None
    # The worker that last began or finished it, or outside Ebbtide the process.
    start: str
    finished: bool = False
    # Why no retry may carry on with it.
    fault: str | None = None


class Owner:
    """Rank 0 calls `claim` where the workers start from the disk, and `note` from then on."""

    def __init__(self, root: Path, launch: Launch, holds_work: Callable[[Path], bool]) -> None:
        self.root = root
        self._launch = launch
        self._holds_work = holds_work
        self._job = launch.enrolment.job_key if launch.enrolment else None
        self._start = f"worker {launch.enrolment.worker}" if launch.enrolment else _PROCESS
        self._lock: IO[bytes] | None = None

    def inherited_seed(self) -> str | None:
        """The default seed of the training that this command is likely to resume."""
        same = [(f, r) for f, r in self._records() if r and r.command == self._launch.command]
        same.sort(key=lambda pair: (not self._is_ours(pair[1]), pair[1].finished))
        return next((r.default_seed for f, r in same if not self._is_anothers(f, r)), None)

    def claim(
        self, settings: dict[str, str], data: Fingerprint | None, seed: str, *, strict: bool
    ) -> Path:
        """The folder of this training, which is empty if it is a new one.

        With `strict`, raises `MismatchError` if an unfinished run of this command differs.
        """
        me = self._launch.enrolment
        mine = Record(
            command=self._launch.command,
            code=_script.code_digest(),
            settings=settings,
            data=data,
            default_seed=seed,
            job=self._job,
            job_id=me.job if me else None,
            state_dir=str(me.state_dir) if me else None,
            start=self._start,
        )
        for attempt in count():
            self.release()
            folder, record, is_new = self._choose(mine, strict)
            folder.mkdir(exist_ok=True)
            self._lock = _lock(folder, fcntl.LOCK_EX)
            # A node that was cut off may hold the lock for ever.
            may_go_on = self._lock or attempt >= _ATTEMPTS or (record and self._is_ours(record))
            if may_go_on and (_read(folder) == record if record else _create(folder)):
                break
            time.sleep(_RETRY_S)
        if record and self._is_ours(record) and record.fault and record.code == mine.code:
            raise MismatchError(record.fault)
        if record and not is_new:
            kept = ("settings", "data", "default_seed", "finished")
            mine = replace(mine, **{name: getattr(record, name) for name in kept})
        _write(folder, mine)
        return folder

    def note(self, folder: Path, **changes: Any) -> None:
        try:
            if record := _read(folder):
                _write(folder, replace(record, start=self._start, **changes))
        except OSError as error:
            log.warning("cannot update %s: %s", folder / _RECORD, error)

    def release(self) -> None:
        if self._lock:
            # A loader's processes may have inherited the file.
            with suppress(OSError):
                fcntl.flock(self._lock, fcntl.LOCK_UN)
            self._lock.close()
            self._lock = None

    def _choose(self, mine: Record, strict: bool) -> tuple[Path, Record | None, bool]:
        """A folder, its record, and whether the training begins anew there."""
        records = self._records()
        if not (self.root / _RECORD).exists() and not _is_locked(self.root):
            # Checkpoints in it are older than records, and were resumed by whoever named it.
            return self.root, None, True
        free = [(f, r) for f, r in records if r and not self._is_taken(f, r)]
        begun = [(f, r) for f, r in free if self._holds_work(f)]
        # What the environment or an unnamed file sets is unknown, so another's finished training
        # counts only as an earlier part of a job or command that has yet to finish.
        unfinished = {r.job or r.command for _, r in free if not r.finished}
        begun = [(f, r) for f, r in begun if self._is_ours(r) or (r.job or r.command) in unfinished]
        begun.sort(
            key=lambda pair: (len(self._differences(pair[1], mine)), not self._is_ours(pair[1]))
        )
        if begun and not self._differences(begun[0][1], mine):
            return *begun[0], False
        # A command can change between a job's starts. A finished training that is as much like
        # this one leaves it open which is meant, and beginning anew is never wrong.
        earlier = [(f, r) for f, r in begun if self._is_ours(r) and r.start != self._start]
        if earlier and not earlier[0][1].finished:
            return *earlier[0], False
        for folder, record in begun if strict else ():
            if record.command == mine.command and not (record.finished or self._is_ours(record)):
                raise MismatchError(
                    f"{folder} holds an unfinished run of this command, but "
                    f"{self._differences(record, mine)[0]}. To carry on from it all the same, set "
                    f"EBBTIDE_RESUME_FROM={folder}. To train from the start, choose another folder"
                )
        for folder, record in free:
            if not self._holds_work(folder):
                return folder, record, True
        for folder, record in [pair for pair in begun if strict and not self._is_ours(pair[1])][:1]:
            log.warning(
                "training from the start: %s holds another training, where %s. To carry on from "
                "that one, set EBBTIDE_RESUME_FROM to its folder",
                folder,
                self._differences(record, mine)[0],
            )
        number = 1 + max(_number(folder, self.root) for folder, _ in records)
        return self.root / f"training{number}", None, True

    def _differences(self, then: Record, now: Record) -> list[str]:
        before, after = (
            {"the command": f"`{record.command}`", **record.settings} for record in (then, now)
        )
        found = [
            f"{what} was {before.get(what)}, not {after.get(what)}"
            for what in before | after
            if before.get(what) != after.get(what)
        ]
        if then.data and now.data and _fingerprint.differ(then.data, now.data):
            found.append("the data were different")
        if then.code != now.code and not self._is_ours(then):
            found.append("the script, its modules or its settings files were different")
        return found

    def _is_ours(self, record: Record) -> bool:
        return self._job is not None and record.job == self._job

    def _is_taken(self, folder: Path, record: Record) -> bool:
        if record.start == self._start and record.job == self._job:
            return record.finished or _is_locked(folder)
        return self._is_anothers(folder, record)

    def _is_anothers(self, folder: Path, record: Record) -> bool:
        """Whether a process or another job is at work on it. A job that is paused still is."""
        if self._is_ours(record):
            return False
        if record.state_dir is None or record.job_id is None:
            return _is_locked(folder)
        try:
            with Client(record.state_dir) as client:
                return not client.job(record.job_id).ended
        except EbbtideError as error:
            me = self._launch.enrolment
            if isinstance(error, ManagerAwayError) and me and str(me.state_dir) == record.state_dir:
                raise
            return _is_locked(folder)

    def _records(self) -> list[tuple[Path, Record | None]]:
        others = [f for f in self.root.iterdir() if re.fullmatch(r"training\d+", f.name)]
        folders = [self.root, *sorted(others, key=lambda folder: _number(folder, self.root))]
        return [(folder, _read(folder)) for folder in folders]


def _number(folder: Path, root: Path) -> int:
    return 1 if folder == root else int(folder.name.removeprefix("training"))


def _read(folder: Path) -> Record | None:
    """None also for one that its owner has only just created."""
    try:
        stored = json.loads((folder / _RECORD).read_bytes())
        return Record(**{f.name: stored[f.name] for f in fields(Record)})
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None


def _create(folder: Path) -> bool:
    try:
        (folder / _RECORD).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _write(folder: Path, record: Record) -> None:
    draft = folder / f"{_RECORD}.{uuid.uuid4().hex}"
    with draft.open("w") as file:
        json.dump(asdict(record), file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(folder / _RECORD)


def _lock(folder: Path, kind: int) -> IO[bytes] | None:
    file = (folder / _LOCK).open("a+b")
    # Some parallel file systems have no locks.
    with suppress(OSError):
        try:
            fcntl.flock(file, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return None
    return file


def _is_locked(folder: Path) -> bool:
    if file := _lock(folder, fcntl.LOCK_SH):
        file.close()
    return file is None
