"""Trains a little, takes all the GPU memory that PyTorch allows, and waits for `done`."""

import time
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

import ebbtide.torch

job = ebbtide.torch.init()
# The libraries that these load hold memory that PyTorch does not count.
model = job.ddp(nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(288, 4)))
for images in job.batches(torch.randn(8, 3, 8, 8), global_batch=8, epochs=3):
    model(images).sum().backward()

held = []
with suppress(torch.OutOfMemoryError):
    while True:
        held.append(torch.empty(32 << 20, dtype=torch.uint8, device=job.device))
print("working", flush=True)
while not Path("done").exists():
    time.sleep(0.1)
