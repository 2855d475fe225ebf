"""Measures how long a stream that saves its position takes to resume, early and late.

    python python/benchmarks/streams.py

It exits with 1 if resuming at step 100,000 takes over half as long again as at step 100.
"""

from __future__ import annotations

import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median

import torch
from torch.utils.data import IterableDataset

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import ebbtide.torch

STEPS = (100, 100_000)
ROUNDS = 21


class Counting(IterableDataset[int]):
    def __init__(self) -> None:
        self.count = 0

    def __iter__(self) -> Iterator[int]:
        while True:
            self.count += 1
            yield self.count

    def state_dict(self) -> int:
        return self.count

    def load_state_dict(self, count: int) -> None:
        self.count = count


def run(folder: Path, until: int) -> float:
    """Returns the seconds from `batches` to the first batch. It stops at step `until`, or soon."""
    job = ebbtide.torch.init(checkpoint_dir=folder)
    torch.manual_seed(0)
    job.ddp(torch.nn.Linear(1, 1))
    began, seconds = time.perf_counter(), 0.0
    with suppress(SystemExit):
        for batch in job.batches(Counting(), global_batch=32, steps=10**9):
            seconds = seconds or time.perf_counter() - began
            assert batch[0] == 32 * job.step + 1
            if job.step >= until:
                os.kill(os.getpid(), signal.SIGTERM)
    return seconds


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folders = [Path(name, str(step)) for step in STEPS]
        for folder, step in zip(folders, STEPS, strict=True):
            run(folder, step)
        rounds = [[run(folder, 0) for folder in folders] for _ in range(ROUNDS)]
    early, late = map(median, zip(*rounds, strict=True))
    print(
        f"Resuming takes {early * 1e3:.1f} ms near step 100, and {late * 1e3:.1f} ms near 100,000."
    )
    return int(late > 1.5 * early)


if __name__ == "__main__":
    sys.exit(main())
