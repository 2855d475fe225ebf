"""Counts steps with the small client, and stands in for a framework that is not PyTorch."""

import sys
import time
from pathlib import Path

import ebbtide

worker = ebbtide.Worker()
saved = worker.checkpoint_dir / "step"
step = int(saved.read_text()) if saved.exists() else 0
print(f"rank {worker.rank} of {worker.size} begins at {step}, given {sys.argv[1:]}", flush=True)

while not Path("enough").exists():
    time.sleep(0.05)
    step += 1
    worker.report(step, total_steps=1_000_000, batch=8)
    if worker.size == 1 and Path("grow").exists():
        worker.request_resize(2, 2)
    if worker.stop_requested:
        saved.write_text(str(step))
        print(f"saved {step}", flush=True)
        sys.exit(0)
worker.finish()
assert "torch" not in sys.modules
