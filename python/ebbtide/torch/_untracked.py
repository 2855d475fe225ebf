"""Names the variables that the loop changes and nothing carries."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

from ebbtide._log import log
from ebbtide.torch._script import Slot
from ebbtide.torch._values import MAX_TENSORS

_UNSET = object()


class Untracked:
    def __init__(
        self,
        variables: dict[str, Slot],
        carried: Container[tuple[int, object]],
        is_weights: Callable[[Any], bool],
    ) -> None:
        """`carried` has the places within them that are, each as its holder's id and its key."""
        self._carried = carried
        self._is_weights = is_weights
        marks = {name: (slot, self._mark(slot.get())) for name, slot in variables.items()}
        self._watched = {name: pair for name, pair in marks.items() if pair[1] is not None}

    def warn_of_changes(self) -> None:
        watched = self._watched.items()
        if changed := [name for name, (slot, mark) in watched if self._differs(slot.get(), mark)]:
            log.warning(
                "the loop changes %s, which a pause or a new worker sets back. If the result "
                "depends on that, call job.track(%s)",
                ", ".join(changed),
                ", ".join(f"{name}={name}" for name in changed),
            )
            for name in changed:
                del self._watched[name]

    def _differs(self, value: Any, mark: object) -> bool:
        # None is also how a script declares its loss or its batch, and those are no state.
        return self._is_weights(value) if mark is _UNSET else self._mark(value) != mark

    def _mark(self, value: Any) -> object:
        if type(value) in (int, float):
            return repr(value)
        if value is None:
            return _UNSET
        if type(value) is dict and len(value) <= MAX_TENSORS:
            items = (item for key, item in value.items() if (id(value), key) not in self._carried)
            return repr([item if type(item) in (int, float) else None for item in items])
        return len(value) if type(value) in (dict, list, set) else None
