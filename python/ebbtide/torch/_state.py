"""All that a worker must have to take the next step, and how a group comes to share it."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ebbtide._log import log
from ebbtide.errors import CheckpointError, EbbtideError, MismatchError
from ebbtide.torch import _checkpoints, _fingerprint, _plain, _settings, _transfer, _values
from ebbtide.torch._checkpoints import Stamp
from ebbtide.torch._feed import Feed
from ebbtide.torch._fingerprint import SAME_DATA, Fingerprint
from ebbtide.torch._group import Group
from ebbtide.torch._lanes import Bookmark
from ebbtide.torch._mirror import Mirror
from ebbtide.torch._order import Order, Position
from ebbtide.torch._storage import Origin, Storage
from ebbtide.torch._takeover import Takeover
from ebbtide.torch._tracked import RESERVED_NAME, Tracked, shown, to_host

# Later releases only add entries.
_FORMAT = 1


class TrainingState:
    is_sharded = False

    def __init__(
        self,
        tracked: Tracked,
        feed: Feed,
        data: Fingerprint,
        storage: Storage | None,
        chosen_seed: int | None,
        default_seed: str,
    ) -> None:
        self.tracked = tracked
        self.order = feed.order
        self.storage = storage
        self.mirror = Mirror(tracked)
        self.position = Position()
        # The generation in which this state was last shared, or None for a newcomer's.
        self.generation: int | None = None
        # The script sums gradients over several steps, and is in the middle of that.
        self.gradients_pending = False
        self.finished = False
        # A step has failed halfway and could not be taken back.
        self.is_spoiled = False
        self._feed = feed
        self._data = data
        self._seeds = chosen_seed, default_seed
        # As the script set it up: a step may go on to freeze a layer, or to lower a rate.
        self._setup = {**tracked.describe(), "the dataset's length": str(feed.length)}
        self._settings = _settings.read(tracked.items())
        self._takeover = Takeover(tracked.items()) if storage and storage.resume_from else None

    @property
    def is_held(self) -> bool:
        return self.generation is not None

    @property
    def is_done(self) -> bool:
        return self.finished or self.order.is_done(self.position)

    @property
    def is_save_due(self) -> bool:
        return self.storage is not None and self.storage.checkpoints.due

    def hand_over(self, group: Group, successors: Sequence[int | None]) -> None:
        """The old group's last act. `successors` has each new rank's old one, if it had one."""

    def save_together(self, group: Group) -> None:
        """All ranks call it before they stop. Here `save` does the work."""

    def share(self, group: Group, *, suspect: bool) -> None:
        """Brings all members to the state of the one that is furthest, or else of the checkpoint.

        `suspect` says that a failure may have left this worker apart from others at the same step.
        """
        members = _transfer.exchange(group, self._introduce(suspect))
        steps = [member["step"] for member in members]
        leader = max(range(group.size), key=lambda rank: (steps[rank], members[rank]["held"]))
        if gap := members[leader]["gap"]:
            raise EbbtideError(f"{gap}, so the job must go back to its last checkpoint")
        if not all(member["held"] for member in members):
            self._compare(members, _transfer.exchange(group, self._data), leader, group.rank)
        if group.rank == leader and not self.is_held and (origin := self._find_origin()):
            self._resume(origin)
        if min(steps) < max(*steps, 0) or any(member["suspect"] for member in members):
            if group.rank != leader:
                state, place = _transfer.receive(group, leader)
                self._load(state)
                if self.storage and place:
                    self.storage.follow(place)
            elif group.size > 1:
                _transfer.send(group, [self._view(), self.storage and self.storage.place()])
        self.generation, self.is_spoiled = group.generation, False
        self.mirror.reset(group)

    def save(self) -> None:
        if self.storage and self.is_held and not self._gap():
            self.storage.checkpoints.save(self._stamp(self.storage), self._copy())
            log.info("saved step %d in %s", self.position.step, self.storage.checkpoints.folder)

    def save_in_background(self) -> None:
        if self.storage and not self._gap():
            self.storage.checkpoints.save_in_background(self._stamp(self.storage), self._copy())

    def finish(self, *, is_main: bool) -> None:
        """From here on, a job that is stopped has only the code after the loop to run again."""
        was_finished, self.finished = self.finished, True
        try:
            if not was_finished:
                self._save_finished(is_main=is_main)
            if self.storage and is_main:
                self.storage.note(finished=True)
        except CheckpointError as error:
            log.warning("%s", error)

    def checksum(self) -> float:
        """A few weights, summed: enough to see replicas drift apart. Each step picks others."""
        models = self.tracked.models
        parameters = [p for model in models for p in model.parameters()]
        trained = [p for p in parameters + self.tracked.trained_outside(models) if p.requires_grad]
        if trained and not self.is_done:
            trained = [trained[0], trained[hash((self.position.step,)) % len(trained)], trained[-1]]
        return sum(sum(map(abs, _values.sample(p).tolist())) for p in trained)

    def _save_finished(self, *, is_main: bool) -> None:
        if self.storage and is_main:
            self.storage.checkpoints.save(self._stamp(self.storage), self._copy(), overwrite=True)

    def _introduce(self, suspect: bool) -> dict[str, Any]:
        return {
            "step": self.position.step if self.is_held and not self.is_spoiled else -1,
            "held": self.is_held,
            "suspect": suspect,
            "gap": self._gap(),
            "setup": self._setup,
            "order": self.order.describe(),
            "origins": self.tracked.origins,
        }

    def _gap(self) -> str | None:
        """Why this worker's state is not the whole of the training's."""
        if self.is_spoiled:
            return "a worker was lost in a step that had already updated some weights"
        if lacking := self.mirror.lacking:
            return f"rank 0 was lost, and it alone had changed {', '.join(map(shown, lacking))}"
        return None

    def _compare(self, members: list[Any], data: list[Any], leader: int, own_rank: int) -> None:
        is_running = members[leader]["held"]
        # A newcomer that differs must not end a running job, whose order it simply takes over.
        for rank in [own_rank] if is_running else range(len(members)):
            for part in ["setup"] if is_running else ["setup", "order"]:
                for what, expected in members[leader][part].items():
                    if (found := members[rank][part].get(what)) != expected:
                        raise MismatchError(
                            f"the workers disagree on {what}: rank {leader} has {expected}, and "
                            f"rank {rank} has {found}. Set up the same training on every rank, "
                            "and leave the script and its data alone while the job runs"
                        )
            if _fingerprint.differ(data[leader], data[rank]):
                raise MismatchError(
                    f"the workers disagree on the data: ranks {leader} and {rank} have other "
                    f"samples at the same indices. {SAME_DATA}"
                )
        self.tracked.compare_origins([member["origins"] for member in members])

    def _find_origin(self) -> Origin | None:
        if not self.storage:
            return None
        chosen_seed, default_seed = self._seeds
        settings = self._setup | self.order.describe() | _settings.describe(self._settings)
        settings["PyTorch's seed"] = "none" if chosen_seed is None else str(chosen_seed)
        return self.storage.begin_run(settings, self._data, default_seed)

    def _resume(self, origin: Origin, *, says_so: bool = True) -> None:
        try:
            self._carry_on(self._read(origin.path), origin)
        except torch.OutOfMemoryError:
            raise
        except (KeyError, RuntimeError, ValueError, pickle.UnpicklingError) as error:
            cause = f"it holds no {error}" if isinstance(error, KeyError) else error
            raise MismatchError(
                f"the checkpoint {origin.path} does not fit this script: {cause}. To train "
                "from the start, choose another folder with --checkpoint-dir"
            ) from None
        if says_so:
            end = ", where this training had finished" if self.is_done else ""
            log.info("resuming from %s%s", origin.path, end)

    def _read(self, path: Path) -> dict[str, Any]:
        if path.is_dir():
            raise ValueError("it holds a sharded model, or the Trainer's")
        return _checkpoints.read(path)

    def _carry_on(self, state: dict[str, Any], origin: Origin) -> None:
        own = state.get(RESERVED_NAME, {})
        if own.get("format") != _FORMAT:
            raise ValueError("this release of Ebbtide did not write it")
        if origin.is_named and self._takeover:
            self._take_over(state, self._takeover)
            return
        if own["samples"] != self._feed.length:
            raise ValueError(f"its dataset had {own['samples']} samples, not {self._feed.length}")
        if _fingerprint.differ(own.get("data", self._data), self._data):
            raise ValueError(f"its dataset had other samples at the same indices. {SAME_DATA}")
        self._load(state)

    def _take_over(self, state: dict[str, Any], takeover: Takeover) -> None:
        """Carries on from another training's state, with this script's data and settings."""
        own = state[RESERVED_NAME]
        lanes = own.get("order", {}).get("lanes", 0)
        if lanes != self.order.lanes or (lanes and _fingerprint.differ(own["data"], self._data)):
            # A place in one stream means nothing in another.
            own |= {"offset": 0, "lengths": (), "bookmarks": {}}
        for entry in ("order", "finished"):
            own.pop(entry, None)
        old = own.pop("settings", None)
        for before, now in takeover.renamed(old).items() if old else ():
            old[now] = old.pop(before)
            state[now] = own["found"][now] = own["found"].get(before, state.get(before))
        with takeover.loading(old):
            self._load(state)
        if self.order.steps_left_in_epoch(self.position) == 0:
            self.position = self.order.next_epoch(self.position)

    def _stamp(self, storage: Storage) -> Stamp:
        return Stamp(storage.run, self.generation or 0, self.position.step)

    def _view(self) -> dict[str, Any]:
        state = self.tracked.view()
        gradients = [self._lasting_gradient(p) for p in self.tracked.parameters()]
        state[RESERVED_NAME] |= asdict(self.position) | {
            "format": _FORMAT,
            "run": self.storage.run if self.storage else 0,
            "samples": self._feed.length,
            "bookmarks": {lane: list(mark) for lane, mark in self._feed.bookmarks.items()},
            "gradients": gradients,
            "gradients_pending": self.gradients_pending,
            "order": asdict(self.order),
            "data": self._data,
            "settings": self._settings,
            "finished": self.finished,
        }
        return state

    def _lasting_gradient(self, parameter: torch.Tensor) -> torch.Tensor | None:
        """An optimizer still moves a frozen parameter whose gradient is zero and not None."""
        return parameter.grad if self.gradients_pending or not parameter.requires_grad else None

    def _copy(self) -> dict[str, Any]:
        copy: dict[str, Any] = _plain.simplify(self._view(), to_host)
        return copy

    def _load(self, state: dict[str, Any]) -> None:
        own = state[RESERVED_NAME]
        self.tracked.load(state)
        self.position = Position(**{name: own[name] for name in asdict(Position()) if name in own})
        self._feed.bookmarks = {n: Bookmark(*mark) for n, mark in own.get("bookmarks", {}).items()}
        self.finished = own.get("finished", False)
        self._settings = own.get("settings", self._settings)
        if "order" in own:
            self._adopt(Order(**own["order"]))
        self.gradients_pending = own.get("gradients_pending", own["gradients"] is not None)
        gradients = iter(own["gradients"] or ())
        for parameter in self.tracked.parameters():
            gradient = next(gradients, None)
            parameter.grad = (
                None if gradient is None else torch.empty_like(parameter).copy_(gradient)
            )

    def _adopt(self, order: Order) -> None:
        """A script that resumes by itself may ask for only the epochs that it thinks are left."""
        for what, asked in self.order.describe().items():
            if (kept := order.describe()[what]) != asked:
                log.info("keeping %s=%s, as the training began, and not %s", what, kept, asked)
        self.order = order
