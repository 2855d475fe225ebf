"""Waiting for a condition, never for a time."""

import os
import time

# Only a test that is failing waits this long, so it can be generous to a loaded machine.
PATIENCE_S = float(os.environ.get("EBBTIDE_TEST_PATIENCE_S", "300"))


def wait_for(what, probe, patience_s=PATIENCE_S, interval_s=0.2):
    """Returns the first true value that `probe` gives."""
    deadline = time.monotonic() + patience_s
    while not (value := probe()):
        assert time.monotonic() < deadline, f"waited {patience_s} s in vain for {what}"
        time.sleep(interval_s)
    return value
