"""One training of a framework that is resized by restarts. Both callbacks rest on it."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ebbtide._launch import Launch
from ebbtide._log import log
from ebbtide.errors import MismatchError
from ebbtide.torch import _fingerprint, _plain, _seeds, _settings, _transfer
from ebbtide.torch._checkpoints import Checkpoints, Stamp
from ebbtide.torch._device import cap_memory
from ebbtide.torch._fingerprint import SAME_DATA, Fingerprint
from ebbtide.torch._lanes import Bookmark
from ebbtide.torch._order import Position
from ebbtide.torch._process import Process, seed_script
from ebbtide.torch._redealt import Layout, Part, Redealt
from ebbtide.torch._storage import Origin, Storage
from ebbtide.torch._takeover import Takeover
from ebbtide.worker import Worker


def seed_if_in_a_job() -> None:
    """At import, since a script may split its data at random before it makes the callback."""
    launch = Launch.from_environment()
    if launch.enrolment:
        seed_script(launch, Checkpoints.of(launch, None), torch.device("cpu"), None)


class RestartedTraining:
    """All ranks call `claim`, `restore`, `deal`, `loading`, `begin`, the steps and `finish`.

    A checkpoint is written just before a step, when all that follows the last one is done.
    """

    loader: Redealt
    _worker: Worker

    def __init__(self, launch: Launch, checkpoints: Checkpoints | None) -> None:
        self._launch = launch
        self._storage = Storage(checkpoints, launch) if checkpoints else None
        self.rank, self.size, self._peers = 0, 1, None
        if dist.is_initialized() and dist.get_world_size() > 1:
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
            # Small talk over NCCL would stall the stream.
            self._peers = dist.new_group(backend="gloo")
        self.saved: dict[str, Any] = {}
        self.origin: Origin | None = None
        self._settings: str | None = None
        # Those of the training that this one carries on from.
        self._other_settings: str | None = None
        self._data: Fingerprint | None = None
        self._device = torch.device("cpu")
        self._first_step = self._saved_step = 0

    @property
    def _takes_over(self) -> bool:
        return self.origin is not None and self.origin.is_named

    def claim(self, settings: dict[str, str]) -> Origin | None:
        """Finds this training's folder, and the checkpoint that it begins from."""
        if (storage := self._storage) is None:
            return None
        answer = None
        if self.rank == 0:
            seed = {"PyTorch's seed": str(_seeds.chosen_seed()).lower()}
            origin = storage.begin_run(settings | seed, None, Process.default_seed)
            answer = storage.place(), origin and (str(origin.path), origin.is_named)
        place, found = self.exchange(answer)[0]
        storage.follow(place)
        self.origin = found and Origin(Path(found[0]), found[1])
        return self.origin

    def restore(self, text: str) -> None:
        """Takes what `save` gave to be kept in the checkpoint."""
        if self._takes_over:
            self._other_settings = json.loads(text).get("settings")
        else:
            self.saved = json.loads(text)

    def note_settings(self, optimizers: Sequence[object], schedulers: Sequence[object]) -> None:
        """The first call counts. It comes before their states are loaded."""
        if self._settings is None:
            self._settings = _plain.to_text(_settings.read(_named(optimizers, schedulers)))

    @contextmanager
    def loading(self, optimizers: Sequence[object], schedulers: Sequence[object]) -> Iterator[None]:
        """The framework loads their states within it, and with them any other training's rate."""
        self.note_settings(optimizers, schedulers)
        if not self._takes_over:
            yield
            return
        old = _plain.from_text(self._other_settings) if self._other_settings else None
        try:
            with Takeover(_named(optimizers, schedulers)).loading(old):
                yield
        except ValueError as error:
            path = self._launch.resume_from
            raise MismatchError(
                f"the checkpoint {path} does not fit this script: {error}"
            ) from None

    def choose_batch(self, asked: int) -> int:
        return int(self.saved.get("global_batch", asked))

    def deal(
        self,
        loader: Any,
        layout: Layout,
        seed: int,
        progress: Callable[[], tuple[int, int]],
        *,
        may_change: bool = False,
    ) -> Redealt:
        """`may_change` says that the script loads other data for each epoch."""
        is_first = self._data is None
        if not is_first:
            self.loader.feed.close()
        earlier = None if is_first else self.loader.order.entropy
        ours = Redealt(loader, layout, seed, progress, self.exchange, self._launch.stop_signal)
        self.loader = ours
        self._data = ours.feed.start()
        mine = {"entropy": ours.order.entropy, "data": self._data, "length": ours.feed.length}
        ranks = self.exchange(mine)
        if any(_differ(ranks[0], other) for other in ranks):
            raise MismatchError(
                f"the workers disagree on the data. {SAME_DATA}. Leave the splitting by rank to "
                "Ebbtide"
            )
        entropy = ranks[0]["entropy"] if earlier is None else earlier
        if self.saved and is_first:
            if not may_change and _differ(self.saved, mine):
                raise MismatchError(
                    f"the checkpoint was made with other data. {SAME_DATA}. To carry on from it "
                    "all the same, set EBBTIDE_RESUME_FROM to its folder"
                )
            entropy = self.saved["entropy"]
            at = self.saved["at"]
            ours.resume_at = Position(**at | {"lengths": tuple(at["lengths"])})
            ours.feed.bookmarks = {n: Bookmark(*mark) for n, mark in self.saved["bookmarks"]}
        ours.order = replace(ours.order, entropy=entropy)
        return ours

    def begin(self, step: int, device: torch.device) -> None:
        """It displaces the framework's handler of the stop signal, which exits without saving."""
        cap_memory(self._launch, device)
        self._worker, self._device = Worker(), device
        self._first_step = self._saved_step = step
        if self.rank == 0:
            log.info("size %d from step %d", self.size, step)
            if not self.loader.order.whole_batches:
                log.info("the global batch is %d at any size", self.loader.layout.global_batch)

    def before_step(self, step: int, total: int, write: Callable[[Path, str], None]) -> None:
        """Saves if that is due, and exits if told to stop. `write` saves in the path it gets."""
        order, part = self.loader.order, self.loader.pending[0]
        self._worker.report(step, total, 0 if order.whole_batches else order.batch(part.at))
        due = self.rank == 0 and self._storage is not None and self._storage.checkpoints.due
        wishes = ["stop"] * self._worker.stop_requested + ["save"] * due
        wishes = [wish for ranks in self.exchange(wishes) for wish in ranks]
        if wishes or step == self._first_step:
            feed = self.loader.feed
            latest, feed.bookmarks = feed.bookmarks, part.bookmarks
            feed.pool_bookmarks(self.exchange)
            feed.bookmarks = latest
        if wishes and step != self._saved_step:
            self._save(step, part, write)
        if "stop" in wishes:
            if self._storage and self.rank == 0:
                log.info("saved step %d in %s", step, self._storage.checkpoints.folder)
            self.close()
            self._worker.exit_stopped()

    def take_part(self) -> Part:
        """Call it before each batch. Its draws repeat neither another rank's nor a pause's."""
        part = self.loader.take()
        place = part.at.step, part.at.epoch, part.at.offset, part.number
        _seeds.seed_all(self._device, self.loader.order.entropy, place, self.rank)
        return part

    def finish(self, step: int, total: int, write: Callable[[Path, str], None]) -> None:
        self._worker.report(step, total)
        if not self.saved.get("finished"):
            self._save(step, None, write)
        self._worker.finish()
        self.note_finished()

    def note_finished(self) -> None:
        if self._data is not None:
            # What follows, such as the next fold's split, is then the same after a restart.
            _seeds.seed_all(self._device, self.loader.order.entropy, "after")
        if self._storage and self.rank == 0:
            self._storage.note(finished=True)

    def close(self) -> None:
        if self._storage:
            self._storage.owner.release()
        if self._data is not None:
            self.loader.feed.close()
            self._data = None

    def exchange(self, mine: Any) -> list[Any]:
        return _transfer.gather(mine, self._peers) if self._peers else [mine]

    def _save(self, step: int, before: Part | None, write: Callable[[Path, str], None]) -> None:
        if (storage := self._storage) is None:
            return
        state = {
            "global_batch": self.loader.layout.global_batch,
            "parts": self.loader.layout.parts,
            "entropy": self.loader.order.entropy,
            "data": self._data,
            "length": self.loader.feed.length,
            "at": asdict(before.at if before else self.loader.resume_at or Position()),
            "bookmarks": list((before or self.loader.feed).bookmarks.items()),
            "finished": before is None,
            "settings": self._settings,
        }
        stamp = Stamp(storage.run, self._launch.generation, step)
        write(storage.checkpoints.partial(stamp), json.dumps(state))
        # Each rank may write a part, and none may exit before the whole is there.
        self.exchange(None)
        if self.rank == 0:
            storage.checkpoints.publish(stamp)
        self.exchange(None)
        storage.checkpoints.restart_clock()
        self._saved_step = step


def _named(optimizers: Sequence[object], schedulers: Sequence[object]) -> list[tuple[str, object]]:
    kinds = {"optimizer": optimizers, "scheduler": schedulers}
    return [(f"{kind} {n}", each) for kind in kinds for n, each in enumerate(kinds[kind])]


def _differ(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return one["length"] != other["length"] or _fingerprint.differ(one["data"], other["data"])
