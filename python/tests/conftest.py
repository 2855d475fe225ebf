import os
import signal
import sys

import pytest


@pytest.fixture(autouse=True)
def no_seed_of_an_earlier_test():
    """It would pass for this script's choice, which tells one training from another."""
    if seeds := sys.modules.get("ebbtide.torch._seeds"):
        seeds.seed_torch(seeds.torch.device("cpu"), 12345)


@pytest.fixture
def pausing(tmp_path):
    """Runs `train(job, pause)` to its end. In the steps `at`, `pause()` stops it to start anew."""
    import ebbtide.torch

    def run(train, at=(), **settings):
        due = list(at)
        while True:
            job = ebbtide.torch.init(**{"checkpoint_dir": tmp_path, **settings})

            def pause(job=job):
                if due and job.step >= due[0]:
                    due.pop(0)
                    os.kill(os.getpid(), signal.SIGTERM)
                    job._loop._next_vote = 0

            try:
                result = train(job, pause)
            except SystemExit:
                continue
            assert not due
            return result

    return run


@pytest.fixture
def logged(caplog):
    """What the package has logged so far."""
    from ebbtide._log import log

    log.addHandler(caplog.handler)
    yield lambda: "\n".join(record.getMessage() for record in dict.fromkeys(caplog.records))
    log.removeHandler(caplog.handler)
