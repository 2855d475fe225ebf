"""Trains a small network on scikit-learn's handwritten digits, with a batch that grows.

ebbtide submit --gpus 1..4 -- python examples/digits.py
torchrun --nproc-per-node 2 examples/digits.py
python examples/digits.py

All three end with the same weights, however often the job was resized.
"""

import argparse
import time
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import ebbtide.torch

parser = argparse.ArgumentParser(description="Trains a small network on handwritten digits.")
parser.add_argument("--epochs", type=int, default=12)
parser.add_argument("--step-delay", type=float, default=0, help="seconds, to watch it resize")
parser.add_argument("--output", type=Path, help="a file for the final weights")
options = parser.parse_args()

job = ebbtide.torch.init()

digits = load_digits()
images = torch.tensor(digits.data / 16, dtype=torch.float32)
labels = torch.tensor(digits.target)
training_set = TensorDataset(images[:1500], labels[:1500])
test_images, test_labels = images[1500:].to(job.device), labels[1500:].to(job.device)

torch.manual_seed(0)
model = job.ddp(nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.97)
job.track(optimizer, scheduler)


def scale_learning_rate(old_batch: int, new_batch: int) -> None:
    for group in optimizer.param_groups:
        group["lr"] *= new_batch / old_batch


@torch.no_grad()
def accuracy() -> float:
    return float((model(test_images).argmax(dim=1) == test_labels).float().mean())


for x, y in job.batches(
    training_set,
    global_batch={0: 61, max(options.epochs // 2, 1): 122},
    epochs=options.epochs,
    on_batch_change=scale_learning_rate,
):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x.to(job.device)), y.to(job.device))
    loss.backward()
    optimizer.step()
    time.sleep(options.step_delay)
    if job.ends_epoch:
        scheduler.step()
        if job.is_main:
            print(
                f"epoch {job.epoch}: accuracy {accuracy():.3f}, size {job.world_size}", flush=True
            )

if job.is_main:
    print(f"finished {job.step} steps with accuracy {accuracy():.3f}")
    if options.output:
        torch.save(model.module.state_dict(), options.output)
