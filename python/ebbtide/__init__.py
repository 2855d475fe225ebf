"""Ebbtide for Python. None of this needs PyTorch; `ebbtide.torch` does."""

from ebbtide.errors import EbbtideError, ManagerAwayError, MismatchError, RefusedError

__all__ = ["EbbtideError", "ManagerAwayError", "MismatchError", "RefusedError"]
