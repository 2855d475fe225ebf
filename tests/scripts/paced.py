"""Runs a training script at the pace that a test sets: paced.py PACE_FILE SCRIPT [ARGUMENT...]

The file holds the seconds that a step takes on one worker, and the workers share that time as GPUs
would. So a job lasts while the test needs it, and ends soon after the file is gone.
"""

import runpy
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

pace = Path(sys.argv[1])


def wait(*_):
    with suppress(FileNotFoundError):
        time.sleep(float(pace.read_text()) / dist.get_world_size())


register_optimizer_step_post_hook(wait)
sys.argv = sys.argv[2:]
sys.path[0] = str(Path(sys.argv[0]).parent)
runpy.run_path(sys.argv[0], run_name="__main__")
