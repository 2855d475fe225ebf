"""The package's logger. It writes to stderr, so that `ebbtide logs` tells a job's whole story."""

import logging

log = logging.getLogger("ebbtide")

if not log.handlers:
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("ebbtide: %(message)s"))
    log.addHandler(_handler)
    log.propagate = False
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
