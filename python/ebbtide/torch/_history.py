"""What this worker's command has done so far, for a loop over seeds that spans processes."""

from __future__ import annotations

import json
import uuid
from typing import Any

from ebbtide._launch import Enrolment, Launch


class History:
    def __init__(self, launch: Launch, me: Enrolment) -> None:
        folder = launch.checkpoint_dir or me.state_dir
        self._path = folder / ".workers" / f"{me.job_key}-{me.worker}"
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.touch()

    def begin(self, command: str) -> int:
        """Returns how often this worker has begun `command` before."""
        mark = uuid.uuid4().hex
        self._append(command=command, mark=mark)
        return [e["mark"] for e in self._entries() if e.get("command") == command].index(mark)

    def finish(self, members: tuple[int, ...]) -> None:
        self._append(members=members)

    def finished_with(self) -> tuple[int, ...] | None:
        """The workers with which this one has finished a training in place, if it has."""
        return next((tuple(e["members"]) for e in self._entries() if "members" in e), None)

    def meet(self) -> int:
        """Returns a number for the meeting that is about to be held, which no earlier one had."""
        self._append(meeting=True)
        return sum("meeting" in entry for entry in self._entries())

    def _append(self, **entry: object) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def _entries(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._path.read_text().splitlines()]
