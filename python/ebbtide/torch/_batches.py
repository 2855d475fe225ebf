"""The iterator that a script loops over, which tells a `break` from an error.

Python tells an iterator of neither: it only drops it. But a `break` or `return` drops it by an
instruction of its own, while an error does so from the instruction that raised.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Generator, Iterator
from inspect import CO_GENERATOR
from itertools import islice
from types import FrameType
from typing import Any

from ebbtide.errors import EbbtideError
from ebbtide.torch import _script


class Batches(Iterator[Any]):
    def __init__(self, steps: Generator[Any], on_break: Callable[[], None]) -> None:
        self._steps = steps
        self._on_break = on_break
        self._is_closed = False
        self._looping_frame = 0
        # Not the frame itself, whose variables may hold this object.
        self._made_at = {id(frame): frame.f_lasti for frame in _script.frames()}

    def __next__(self) -> Any:
        if self._is_closed:
            raise EbbtideError(
                "`break` has finished this training. Keep to one loop over job.batches, and tell "
                "its phases apart by job.step or job.epoch"
            )
        self._looping_frame = id(_caller())
        return next(self._steps)

    def __iter__(self) -> Iterator[Any]:
        """A variable or a progress bar may keep this alive, so a loop gets an object of its own."""
        return self if self._may_be_looped_over_again() else _Pass(self)

    def __del__(self) -> None:
        self.close_if_at_break()
        self._steps.close()

    def close_if_at_break(self) -> None:
        if (frame := _caller()) is None or id(frame) != self._looping_frame:
            return
        code = frame.f_code.co_code
        names = (dis.opname[code[at]] for at in range(frame.f_lasti, -1, -2))
        now, before = islice((name for name in names if name != "CACHE"), 2)
        # The same instruction drops a call's unused result, and an iterator that has run out.
        if now in ("POP_TOP", "POP_ITER") and not before.startswith(("CALL", "END_FOR")):
            self.close()

    def close(self) -> None:
        """Finishes the training, as `break` does."""
        if getattr(self._steps, "gi_frame", None):
            self._is_closed = True
            self._on_break()
            self._steps.close()

    def _may_be_looped_over_again(self) -> bool:
        """As by an outer loop over epochs, which leaves the inner one at the end of each."""
        for frame in _script.frames():
            made_at = self._made_at.get(id(frame), -1)
            for jump in dis.get_instructions(frame.f_code):
                if jump.opcode in dis.hasjrel + dis.hasjabs and "INTERRUPT" not in jump.opname:
                    # A loop that has begun jumps back to where it is now, or to a prefix of that.
                    is_around = jump.argval + 2 < frame.f_lasti < jump.offset
                    if is_around and not jump.argval <= made_at < jump.offset:
                        return True
        return False


class _Pass(Iterator[Any]):
    def __init__(self, batches: Batches) -> None:
        self._batches = batches

    def __next__(self) -> Any:
        return next(self._batches)

    def __del__(self) -> None:
        self._batches.close_if_at_break()


def _caller() -> FrameType | None:
    """The frame whose loop this is. A generator in between is a wrapper, such as tqdm."""
    frame: FrameType | None = sys._getframe()
    while frame and (frame.f_code.co_filename == __file__ or frame.f_code.co_flags & CO_GENERATOR):
        frame = frame.f_back
    return frame
