"""What the package raises, beside `TypeError` and `ValueError` for a wrong argument."""


class EbbtideError(Exception):
    """The message names the cause and what to do next."""


class ManagerAwayError(EbbtideError):
    """The manager did not answer. The same call may succeed later."""


class RefusedError(EbbtideError):
    """The manager answered, and said no."""


class MismatchError(EbbtideError):
    """A job's workers disagree with each other, or with its checkpoint."""


class CheckpointError(EbbtideError):
    """No checkpoint can be read or written."""
