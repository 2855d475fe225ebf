"""The signal that asks a worker to save its work and exit."""

import signal
import threading
from types import FrameType

from ebbtide._log import log


class StopNotice:
    """Turns the signal into a flag between `listen` and `close`."""

    def __init__(self, stop_signal: signal.Signals) -> None:
        self.signal = stop_signal
        self.received = False
        self._listening = False
        self._displaced = signal.getsignal(stop_signal)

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

    def _note(self, _number: int, _frame: FrameType | None) -> None:
        self.received = True
