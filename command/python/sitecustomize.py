"""Python imports this at its start, in every process of a job, through PYTHONPATH.

The files of this folder run in any interpreter that a job may call, so they use nothing but the
standard library, and this one nothing that Python 2 cannot read.
"""

import os
import sys

if sys.version_info >= (3, 8):  # noqa: UP036
    import _ebbtide_launchers
    import _ebbtide_snapshot

    _ebbtide_snapshot.install(os.path.dirname(__file__))
    _ebbtide_launchers.install()

# This module hides the site's or the user's own, which must still run.
_module = sys.modules.pop(__name__)
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
try:
    __import__(__name__)
except ImportError as error:
    if getattr(error, "name", __name__) != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _module)
