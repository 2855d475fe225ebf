"""Wraps a library's functions for a while, where it offers no hook."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

_ABSENT = object()


class Patches:
    """As a context manager it undoes them at the end."""

    def __init__(self) -> None:
        self._made: list[tuple[object, str, object]] = []

    def __bool__(self) -> bool:
        return bool(self._made)

    def __enter__(self) -> Patches:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def set(self, owner: object, name: str, value: object) -> None:
        self._made.append((owner, name, vars(owner).get(name, _ABSENT)))
        setattr(owner, name, value)

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the original function before the call's own arguments."""
        self.set(owner, name, partial(wrapper, getattr(owner, name)))

    def undo(self) -> None:
        while self._made:
            owner, name, before = self._made.pop()
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)
