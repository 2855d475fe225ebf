"""Passes on what only rank 0 changes, such as the best score, since rank 0 can leave."""

from __future__ import annotations

import zlib
from typing import Any

from torch.optim import Optimizer

from ebbtide.torch import _transfer, _values
from ebbtide.torch._group import Group
from ebbtide.torch._tracked import Tracked, state_of

# Larger state waits until the group is about to change.
_MAX_BYTES_AT_EACH_VOTE = 1 << 20


class Mirror:
    def __init__(self, tracked: Tracked) -> None:
        self._tracked = tracked
        self._signatures: dict[str, _values.Signature] = {}
        self._changed: list[str] = []
        self._first_tallies: dict[str, str] = {}
        # What rank 0 has changed and has yet to pass on. All workers hold the same list.
        self.owed: list[str] = []
        self._is_main = True

    @property
    def lacking(self) -> list[str]:
        return [] if self._is_main else self.owed

    def reset(self, group: Group) -> None:
        """All workers have just come to hold the same state."""
        self._is_main, self.owed = group.rank == 0, []
        self._first_tallies = self._tallies()
        self.look()

    def look(self) -> int:
        """A checksum of what has changed since the last look. Raises if that is not plain data."""
        things = self._things()
        before = self._signatures
        self._signatures = {
            name: _values.signature(thing.state_dict(), thorough=False)
            for name, thing in things.items()
        }
        self._changed = sorted(n for n, now in self._signatures.items() if now != before.get(n))
        for name in self._changed:
            if isinstance(things[name], _values.Value):
                state_of(name, things[name])
        for name, thing in self._tracked.items():
            if isinstance(thing, _values.Tally):
                state_of(name, thing)
        return zlib.crc32(repr(self._changed).encode())

    def pass_on(self, group: Group, *, everything: bool) -> None:
        """What each worker changes for itself, such as a running loss, stays its own."""
        things, mine = self._things(), self._changed
        if everything:
            # No sooner: a worker that has had nothing to count so far must not get rank 0's count.
            tallies = self._tallies()
            things |= {name: thing for name, thing in self._tracked.items() if name in tallies}
            mine = mine + [
                name for name, now in tallies.items() if now != self._first_tallies[name]
            ]
        members = _transfer.exchange(group, [mine, list(things)])
        (changed, _), *others = members
        alone = [n for n in changed if any(n in has and n not in did for did, has in others)]
        self.owed = sorted({*self.owed, *alone})
        if not self.owed:
            return
        if group.rank == 0:
            states = {name: state_of(name, things[name]) for name in self.owed}
            due = {
                name: state
                for name, state in states.items()
                if everything or _values.size_of(state) <= _MAX_BYTES_AT_EACH_VOTE
            }
            _transfer.send(group, [due, self._tracked.notes()])
        else:
            due, notes = _transfer.receive(group, 0)
            self._tracked.load_some({n: due[n] for n in due.keys() - mine}, notes)
            self.look()
        self.owed = [name for name in self.owed if name not in due]

    def _tallies(self) -> dict[str, str]:
        return {
            name: _values.signature(thing.state_dict(), thorough=False).values
            for name, thing in self._tracked.items()
            if isinstance(thing, _values.Tally)
        }

    def _things(self) -> dict[str, Any]:
        models = self._tracked.models
        return {
            name: thing
            for name, thing in self._tracked.items()
            if not isinstance(thing, Optimizer | _values.Tally)
            and not any(thing is model for model in models)
        }
