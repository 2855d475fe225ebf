"""The signal that asks a worker to save its work and exit."""

import atexit
import os
import signal
import sys
import threading
from contextlib import suppress
from types import FrameType
from typing import NoReturn

from ebbtide._log import log


class StopNotice:
    """Turns the signal into a flag between `listen` and `close`."""

    def __init__(self, stop_signal: signal.Signals) -> None:
        self.signal = stop_signal
        self.received = False
        self._listening = False
        self._displaced = signal.getsignal(stop_signal)
        self._is_leaving = False
        # Now, so that it runs after the handlers that the script goes on to register.
        atexit.register(self._stop_the_wrapper)

    @property
    def exit_code(self) -> int:
        """As a shell reports a signal, so that nothing mistakes a stopped run for a whole one."""
        return 128 + self.signal

    def listen(self) -> None:
        if self.signal == signal.SIGKILL or self._listening:
            return
        if threading.current_thread() is not threading.main_thread():
            log.warning(
                "only the main thread can catch %s: a stop will lose work", self.signal.name
            )
            return
        self._displaced = signal.signal(self.signal, self._note)
        self._listening = True

    def close(self) -> None:
        if self._listening and threading.current_thread() is threading.main_thread():
            signal.signal(self.signal, self._displaced or signal.SIG_DFL)
            self._listening = False

    def obey(self) -> None:
        """After `close`, gives a signal that was only noted the effect that it would have had."""
        if self.received:
            _flush()
            signal.raise_signal(self.signal)

    def leave(self) -> NoReturn:
        """Exits as if the signal had come, so that a shell around the script goes no further."""
        self._is_leaving = True
        raise SystemExit(self.exit_code)

    def leave_at_once(self) -> NoReturn:
        """For where an exception would be ignored."""
        self._is_leaving = True
        self._stop_the_wrapper()
        os._exit(self.exit_code)

    def _stop_the_wrapper(self) -> None:
        if self._is_leaving:
            _flush()
            # The agent gives each worker's command a process group of its own.
            if os.getpgrp() != os.getpid():
                os.killpg(0, self.signal)

    def _note(self, _number: int, _frame: FrameType | None) -> None:
        self.received = True


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
