"""Ebbtide for Python. `Worker` serves a script of any framework, and `Client` submits jobs.

Neither needs PyTorch. `ebbtide.torch`, `ebbtide.lightning` and `ebbtide.transformers` do.
"""

from ebbtide.client import Client, JobStatus
from ebbtide.errors import (
    CheckpointError,
    DeclinedError,
    EbbtideError,
    ManagerAwayError,
    MismatchError,
    RefusedError,
)
from ebbtide.worker import Worker

__all__ = [
    "CheckpointError",
    "Client",
    "DeclinedError",
    "EbbtideError",
    "JobStatus",
    "ManagerAwayError",
    "MismatchError",
    "RefusedError",
    "Worker",
]
