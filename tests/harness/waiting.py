"""Waiting for a condition, never for a time."""

import os
import time

# Only a test that is failing waits this long, so it can be generous to a loaded machine.
TIMEOUT_S = float(os.environ.get("EBBTIDE_TEST_TIMEOUT_S", "300"))


def wait_for(what, probe, timeout_s=TIMEOUT_S, interval_s=0.2):
    """Returns the first true value that `probe` gives."""
    deadline = time.monotonic() + timeout_s
    while not (value := probe()):
        assert time.monotonic() < deadline, f"waited {timeout_s} s in vain for {what}"
        time.sleep(interval_s)
    return value
