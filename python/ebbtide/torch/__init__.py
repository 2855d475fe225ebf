"""Makes a PyTorch script malleable. docs/training.md is the guide.

job = ebbtide.torch.init()
model = job.ddp(model)
job.track(optimizer, scheduler)
for x, y in job.batches(dataset, global_batch=256, epochs=90):
    ...
"""

from ebbtide.torch.job import Job, init
from ebbtide.torch.model import ResizableModel

__all__ = ["Job", "ResizableModel", "init"]
