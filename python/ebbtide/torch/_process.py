"""What a worker's process sets up once, whichever trainings it goes on to run."""

from __future__ import annotations

import uuid
from datetime import timedelta
from typing import ClassVar

import torch
import torch.distributed as dist

from ebbtide import _api
from ebbtide._launch import Launch
from ebbtide._reporter import Reporter
from ebbtide._stop import StopNotice
from ebbtide.errors import EbbtideError
from ebbtide.torch import _seeds, _transfer
from ebbtide.torch._checkpoints import Checkpoints
from ebbtide.torch._device import claim_device, prepare_network
from ebbtide.torch._group import Group
from ebbtide.torch._history import History
from ebbtide.torch._membership import Membership, meet_again
from ebbtide.torch._storage import Storage
from ebbtide.torch._workers import ElasticWorkerGroup, FixedWorkerGroup


class Process:
    # What a script that chooses no seed is seeded from. Only the first `init` does that.
    default_seed: ClassVar[str] = ""

    def __init__(
        self,
        launch: Launch,
        checkpoints: Checkpoints | None,
        frozen_after: float,
        timeout: timedelta,
    ) -> None:
        self.device = claim_device(launch)
        prepare_network(launch)
        self.launch = launch
        self.checkpoints = checkpoints
        self.stop = StopNotice(launch.stop_signal)
        self.reporter: Reporter | None = None
        self._frozen_after = frozen_after
        self._timeout = timeout
        self._history: History | None = None
        if me := launch.enrolment:
            self._manager = _api.Training(me.state_dir, me.token)
            self.reporter = Reporter(self._manager, me.worker)
            self._history = History(launch, me)

    def workers(self) -> FixedWorkerGroup | ElasticWorkerGroup:
        """Those of the next training."""
        launch, me, history = self.launch, self.launch.enrolment, self._history
        members = history and history.finished_with()
        if me and history and launch.in_place and not members:
            if dist.is_initialized():
                raise EbbtideError(_OWN_GROUP)
            seed_script(launch, self.checkpoints, self.device, None)
            timeouts = self._timeout, self._frozen_after
            membership = Membership(self._manager, me.worker, self.stop, *timeouts)
            return ElasticWorkerGroup(membership, self.device, self.stop, history)
        if me and history and members and not dist.is_initialized():
            meeting = history.meet()
            group = meet_again(
                self._manager, me.worker, members, meeting, self.device, self._timeout
            )
        else:
            group = Group.fixed(launch.generation, self.device, self._timeout)
        seed_script(launch, self.checkpoints, self.device, group)
        return FixedWorkerGroup(group, self.stop)


def seed_script(
    launch: Launch, checkpoints: Checkpoints | None, device: torch.device, group: Group | None
) -> None:
    """Only once in a process, and only the generators that the script has left unseeded."""
    if Process.default_seed:
        return
    me = launch.enrolment
    inherited = checkpoints and Storage(checkpoints, launch).owner.inherited_seed()
    seed = inherited or (me.job_key if me else uuid.uuid4().hex)
    if group and group.size > 1:
        seed = _transfer.exchange(group, seed)[0]
    Process.default_seed = seed
    # A loop that repeats one command wants other draws each time.
    repeats = History(launch, me).begin(launch.command) if me else 0
    _seeds.seed_the_unseeded(device, seed, launch.command, repeats)


_OWN_GROUP = (
    "the script has made a process group, but an in-place job gets a new one at each resize; "
    "remove init_process_group, or submit with --resize restart"
)
