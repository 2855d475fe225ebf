"""A folder of checkpoints that writers on several nodes can share without a lock.

A checkpoint is a file, or a folder that lists its files' checksums. It is named by run, generation
and step, and ranks in that order. A run begins each time that workers start from the folder, and
outranks every run in it. So a new job, whose generations count from 1 again, outranks the job that
it resumes, and a generation that was cut off can neither overwrite nor outrank its successor.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
import threading
import time
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ebbtide._launch import Launch
from ebbtide._log import log
from ebbtide.errors import CheckpointError

DEFAULT_INTERVAL_S = 600.0
DEFAULT_KEPT = 3
CHECKSUMS = "checksums.json"

_NAME = re.compile(r"run(\d+)-generation(\d+)-step(\d+)\.(pt|dir|partial|damaged)")
_WHOLE = (".pt", ".dir")
_READERS = 8
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)


class Stamp(NamedTuple):
    run: int
    generation: int
    step: int


class Checkpoints:
    def __init__(self, folder: Path, interval: float, kept: int) -> None:
        if not interval > 0:
            raise ValueError(f"checkpoint_interval={interval} must be a positive number of seconds")
        if kept < 1:
            raise ValueError(f"checkpoints_kept={kept} must be at least 1")
        # The one that the user named, and the one in it that this training has claimed.
        self.root = self.folder = folder.absolute()
        self._interval = interval
        self._kept = kept
        self._writer: threading.Thread | None = None
        self._due_at = time.monotonic() + interval
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError as error:
            raise self.unwritable(error) from None

    @classmethod
    def of(
        cls,
        launch: Launch,
        folder: str | os.PathLike[str] | None,
        interval: float = DEFAULT_INTERVAL_S,
        kept: int = DEFAULT_KEPT,
    ) -> Checkpoints | None:
        """The job's settings, and the script's where the job has none."""
        # A job that began under the first release has its checkpoints in the default folder.
        has_begun = launch.checkpoint_dir and any_in(launch.checkpoint_dir)
        if has_begun or not (folder and launch.has_default_folder):
            folder = launch.checkpoint_dir or folder
        if not folder:
            return None
        return cls(
            Path(folder), launch.checkpoint_interval or interval, launch.checkpoints_kept or kept
        )

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._due_at and not (self._writer and self._writer.is_alive())

    def restart_clock(self) -> None:
        self._due_at = time.monotonic() + self._interval

    def next_run(self) -> int:
        return 1 + max((stamp.run for stamp, _ in _files(self.folder)), default=0)

    def newest(self) -> Path | None:
        """The newest checkpoint that is sound."""
        path, damaged = _newest(self.folder)
        # Set aside, so that they do not push sound ones out of those kept.
        for other in damaged:
            with suppress(FileNotFoundError):
                other.rename(other.with_suffix(".damaged"))
        return path

    def partial(self, stamp: Stamp) -> Path:
        """Where to write a checkpoint. It counts once it is published."""
        return self.folder / f"run{stamp.run}-generation{stamp.generation}-step{stamp.step}.partial"

    def publish(self, stamp: Stamp) -> None:
        partial = self.partial(stamp)
        if partial.is_dir():
            seal(partial)
            _remove(partial.with_suffix(".dir"))
        _sync(partial)
        partial.rename(partial.with_suffix(".dir" if partial.is_dir() else ".pt"))
        # Some network file systems cannot sync a folder, and need not.
        with suppress(OSError):
            _sync(self.folder)
        self._prune(stamp)

    def save_in_background(self, stamp: Stamp, state: dict[str, Any]) -> None:
        """`state` must be a copy, since training goes on. The interpreter waits for it at exit."""

        def write() -> None:
            try:
                self._write(stamp, state)
            except CheckpointError as error:
                log.warning("%s", error)

        self._await_writer()
        self.restart_clock()
        self._writer = threading.Thread(target=write, name="ebbtide-checkpoint")
        self._writer.start()

    def save(self, stamp: Stamp, state: dict[str, Any], *, overwrite: bool = False) -> None:
        self._await_writer()
        self._write(stamp, state, overwrite)

    def _await_writer(self) -> None:
        if self._writer:
            self._writer.join()

    def _write(self, stamp: Stamp, state: dict[str, Any], overwrite: bool = False) -> None:
        partial = self.partial(stamp)
        if partial.with_suffix(".pt").exists() and not overwrite:
            return
        try:
            with partial.open("xb") as file:
                torch.save(state, file)
            self.publish(stamp)
        except FileExistsError:
            # Workers that have lost each other all try, and one is enough.
            return
        except (OSError, RuntimeError) as error:
            with suppress(OSError):
                partial.unlink()
            # A newer writer clears away a partial file that it has outranked.
            if not isinstance(error, FileNotFoundError) or not self.folder.exists():
                raise self.unwritable(error.__context__ or error) from None

    def _prune(self, written: Stamp) -> None:
        with suppress(OSError):
            files = _files(self.folder)
            partial = (p for stamp, p in files if p.suffix == ".partial" and stamp < written)
            for path in [*_complete(self.folder)[self._kept :], *partial]:
                _remove(path)

    def unwritable(self, cause: BaseException) -> CheckpointError:
        return CheckpointError(
            f"cannot write a checkpoint in {self.folder} ({cause}); make room there, or choose "
            "another folder with --checkpoint-dir"
        )


def read(path: Path) -> dict[str, Any]:
    state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
    return state


def seal(folder: Path) -> None:
    """Syncs its files and lists their checksums. A folder in it may have been sealed before."""
    sums = {}
    for path in folder.iterdir():
        if path.is_dir():
            if not (path / CHECKSUMS).exists():
                seal(path)
            path = path / CHECKSUMS
        _sync(path)
        sums[str(path.relative_to(folder))] = _checksum(path)
    # Another worker may be waiting for it.
    (draft := folder / f"{CHECKSUMS}.partial").write_text(json.dumps(sums))
    _sync(draft)
    draft.rename(folder / CHECKSUMS)


def any_in(folder: Path) -> bool:
    return folder.is_dir() and bool(_complete(folder))


def named_by(path: Path) -> Path:
    """The checkpoint that a user means by a file or a folder. Nothing there is changed."""
    if path.is_file() or (path / CHECKSUMS).exists():
        if damage := _damage(path):
            raise CheckpointError(f"the checkpoint {path} is damaged: {damage}")
        return path
    if path.is_dir() and (newest := _newest(path)[0]):
        return newest
    raise CheckpointError(f"there is no checkpoint to resume from in {path}; check the path")


def _newest(folder: Path) -> tuple[Path | None, list[Path]]:
    """The newest sound checkpoint, and the damaged ones that are newer."""
    damaged: list[Path] = []
    for path in _complete(folder):
        try:
            damage = _damage(path)
        except FileNotFoundError:
            continue
        if damage is None:
            return path, damaged
        log.warning("the checkpoint %s is damaged: %s", path, damage)
        damaged.append(path)
    if damaged:
        raise CheckpointError(
            f"every checkpoint in {folder} is damaged; restore one from a backup, or "
            "move them away to train from the start"
        )
    return None, []


def _complete(folder: Path) -> list[Path]:
    """Newest first."""
    return [path for _, path in sorted(_files(folder), reverse=True) if path.suffix in _WHOLE]


def _files(folder: Path) -> list[tuple[Stamp, Path]]:
    matches = ((_NAME.fullmatch(path.name), path) for path in folder.iterdir())
    return [(Stamp(*map(int, match.groups()[:3])), path) for match, path in matches if match]


def _damage(path: Path) -> str | None:
    if path.is_dir():
        return _damage_in(path)
    # torch.load checks no checksum, so it would take a flipped bit for a weight.
    with path.open("rb") as file:
        try:
            member = zipfile.ZipFile(file).testzip()
        except _DAMAGE as error:
            return str(error) or type(error).__name__
    return member and f"{member} fails its checksum"


def _damage_in(folder: Path) -> str | None:
    def check(name: str, expected: int) -> str | None:
        if _checksum(folder / name) != expected:
            return f"{name} fails its checksum"
        return _damage_in((folder / name).parent) if name.endswith(f"/{CHECKSUMS}") else None

    try:
        sums = json.loads((folder / CHECKSUMS).read_bytes())
        with ThreadPoolExecutor(_READERS) as readers:
            return next(filter(None, readers.map(check, sums, sums.values())), None)
    except (OSError, ValueError) as error:
        return str(error)


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
