"""Tests on a real GPU, which EBBTIDE_TEST_GPU=1 asks for. They need PyTorch with CUDA."""

import os
import subprocess
from pathlib import Path

WANTED = bool(os.environ.get("EBBTIDE_TEST_GPU"))
# Goes before the command of a worker that has only a CPU slot.
BORROW = [Path(__file__).parents[1] / "scripts/as-own-host"] if WANTED else []


def nvidia_smi(*fields):
    """The fields of the first GPU, as text."""
    query = [f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits", "--id=0"]
    return subprocess.check_output(["nvidia-smi", *query], text=True).strip().split(", ")
