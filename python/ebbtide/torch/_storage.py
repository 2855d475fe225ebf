"""One training's checkpoints: where they are, and which of them it begins from."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from ebbtide._launch import Launch
from ebbtide.torch import _checkpoints
from ebbtide.torch._checkpoints import Checkpoints
from ebbtide.torch._fingerprint import Fingerprint
from ebbtide.torch._owner import Owner


class Origin(NamedTuple):
    path: Path
    # The user named it, so its settings may differ.
    is_named: bool


class Storage:
    def __init__(self, checkpoints: Checkpoints, launch: Launch) -> None:
        self.checkpoints = checkpoints
        self.owner = Owner(checkpoints.root, launch, _checkpoints.any_in)
        self.run = 0
        self.resume_from = launch.resume_from
        self._is_claimed = False

    def begin_run(
        self, settings: dict[str, str], data: Fingerprint | None, default_seed: str
    ) -> Origin | None:
        """For the worker that starts from the disk. The others `follow` it."""
        if not self._is_claimed:
            strict = self.resume_from is None
            if self.resume_from:
                settings = settings | {
                    "the checkpoint to begin from": str(self.resume_from.resolve())
                }
            self.checkpoints.folder = self.owner.claim(settings, data, default_seed, strict=strict)
            self._is_claimed = True
        self.run = self.checkpoints.next_run()
        if path := self.checkpoints.newest():
            return Origin(path, is_named=False)
        if self.resume_from:
            return Origin(_checkpoints.named_by(self.resume_from), is_named=True)
        return None

    def place(self) -> tuple[str, int]:
        return str(self.checkpoints.folder.relative_to(self.checkpoints.root)), self.run

    def follow(self, place: tuple[str, int]) -> None:
        self.checkpoints.folder, self.run = self.checkpoints.root / place[0], place[1]
        self._is_claimed = True

    def note(self, **changes: object) -> None:
        self.owner.note(self.checkpoints.folder, **changes)
