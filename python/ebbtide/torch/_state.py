"""All that a worker must have to take the next step, and how a group comes to share it."""

from __future__ import annotations

import pickle
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ebbtide._log import log
from ebbtide.errors import MismatchError
from ebbtide.torch import _plain, _transfer
from ebbtide.torch._checkpoints import Checkpoints, Stamp
from ebbtide.torch._group import Group
from ebbtide.torch._order import Order, Position
from ebbtide.torch._tracked import RESERVED_NAME, Tracked, to_host

_FORMAT = 1


class TrainingState:
    def __init__(self, tracked: Tracked, order: Order, checkpoints: Checkpoints | None) -> None:
        self.tracked = tracked
        self.order = order
        self.checkpoints = checkpoints
        self.position = Position()
        # The generation in which this state was last shared, or None for a newcomer's.
        self.generation: int | None = None
        # The script sums gradients over several steps, and is in the middle of that.
        self.gradients_pending = False
        self._run = 0
        # As the script set it up: a step may go on to freeze a layer.
        self._setup = {
            **tracked.describe(),
            "the dataset's length": str(order.samples),
            "global_batch": str(dict(sorted(order.schedule.items()))),
            **{
                name: str(getattr(order, name))
                for name in ("epochs", "shuffle", "seed", "drop_last")
            },
        }

    @property
    def is_held(self) -> bool:
        return self.generation is not None

    def share(self, group: Group, *, suspect: bool) -> None:
        """Brings all members to the state of the one that is furthest, or else of the checkpoint.

        `suspect` says that a failure may have left this worker apart from others at the same step.
        """
        step = self.position.step if self.is_held else -1
        members = _transfer.exchange(
            group, {"step": step, "suspect": suspect, "setup": self._setup}
        )
        steps = [member["step"] for member in members]
        leader = steps.index(max(steps))
        self._check_setups([member["setup"] for member in members], leader, max(steps) >= 0)
        if group.rank == leader and not self.is_held:
            self._begin_run()
        if min(steps) < max(*steps, 0) or any(member["suspect"] for member in members):
            if group.rank != leader:
                self._load(_transfer.receive(group, leader))
            elif group.size > 1:
                _transfer.send(group, self._view())
        self.generation = group.generation

    def save(self) -> None:
        if self.checkpoints and self.is_held:
            self.checkpoints.save(self._stamp(), self._copy())
            log.info("saved step %d in %s", self.position.step, self.checkpoints.folder)

    def save_in_background(self) -> None:
        if self.checkpoints:
            self.checkpoints.save_in_background(self._stamp(), self._copy())

    def checksum(self) -> float:
        """A few weights, summed: enough to see replicas drift apart."""
        trained = [p.detach() for p in self.tracked.parameters() if p.requires_grad]
        ends = trained[:1] + trained[-1:]
        return sum(float(p.flatten()[:1024].abs().sum(dtype=torch.float64)) for p in ends)

    def _check_setups(self, setups: list[dict[str, str]], leader: int, running: bool) -> None:
        # A newcomer that differs, because the script was edited, must not end a running job.
        suspects = [self._setup] if running else setups
        for setup in suspects:
            for what, expected in setups[leader].items():
                if setup.get(what) != expected:
                    raise MismatchError(
                        f"the workers disagree on {what}: rank {leader} has {expected}, and rank "
                        f"{setups.index(setup)} has {setup.get(what)}. Set up the same training on "
                        "every rank, and leave the script and its data alone while the job runs"
                    )

    def _begin_run(self) -> None:
        if not self.checkpoints:
            return
        run = self.checkpoints.next_run()
        if path := self.checkpoints.newest():
            self._resume(path)
        self._run = run

    def _resume(self, path: Path) -> None:
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
            own = state.get(RESERVED_NAME, {})
            if own.get("format") != _FORMAT:
                raise ValueError("this release of Ebbtide did not write it")
            if own["samples"] != self.order.samples:
                raise ValueError(
                    f"its dataset had {own['samples']} samples, not {self.order.samples}"
                )
            self._load(state)
        except (KeyError, RuntimeError, ValueError, pickle.UnpicklingError) as error:
            cause = f"it holds no {error}" if isinstance(error, KeyError) else error
            raise MismatchError(
                f"the checkpoint {path} does not fit this script: {cause}. To train from the "
                "start, choose another folder with --checkpoint-dir"
            ) from None
        log.info("resuming from %s", path)

    def _stamp(self) -> Stamp:
        return Stamp(self._run, self.generation or 0, self.position.step)

    def _view(self) -> dict[str, Any]:
        own = {"format": _FORMAT, "run": self._run, "samples": self.order.samples}
        gradients = [p.grad for p in self.tracked.parameters()] if self.gradients_pending else None
        return self.tracked.view() | {
            RESERVED_NAME: own | asdict(self.position) | {"gradients": gradients}
        }

    def _copy(self) -> dict[str, Any]:
        copy: dict[str, Any] = _plain.simplify(self._view(), to_host)
        return copy

    def _load(self, state: dict[str, Any]) -> None:
        own = state[RESERVED_NAME]
        self.tracked.load(state)
        self.position = Position(**{name: own[name] for name in asdict(self.position)})
        self._run = own["run"]
        self.gradients_pending = own["gradients"] is not None
        for index, parameter in enumerate(self.tracked.parameters()):
            gradient = own["gradients"][index] if self.gradients_pending else None
            parameter.grad = (
                None if gradient is None else torch.empty_like(parameter).copy_(gradient)
            )
