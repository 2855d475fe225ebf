"""What a test needs of the machine."""

import os

import pytest


def require(condition, otherwise):
    """Skips the test, unless CI is set: there a test that cannot run has failed."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(otherwise)
