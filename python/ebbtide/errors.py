"""What the package raises, beside `TypeError` and `ValueError` for a wrong argument."""

from datetime import datetime


class EbbtideError(Exception):
    """The message names the cause and what to do next."""


class ManagerAwayError(EbbtideError):
    """The manager did not answer. The same call may succeed later."""


class RefusedError(EbbtideError):
    """The manager answered, and said no."""


class DeclinedError(RefusedError):
    """A job's deadline cannot be promised. `earliest_promise` is one that could be, if any."""

    def __init__(self, earliest_promise: datetime | None) -> None:
        super().__init__(earliest_promise)
        self.earliest_promise = earliest_promise

    def __str__(self) -> str:
        earliest = f"; {self.earliest_promise} could be" if self.earliest_promise else ""
        return (
            f"the deadline cannot be promised{earliest}. Give a later one or more GPUs, or pass "
            "run_if_late=True"
        )


class MismatchError(EbbtideError):
    """A job's workers disagree with each other, or with its checkpoint."""


class CheckpointError(EbbtideError):
    """No checkpoint can be read or written."""
