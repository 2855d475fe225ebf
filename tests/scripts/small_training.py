"""Trains 21 weights in float64 and prints them. It crawls from step 30 on while `slow` exists."""

import json
import time
from pathlib import Path

import torch

import ebbtide.torch

torch.set_default_dtype(torch.float64)
x = torch.arange(150.0).reshape(50, 3).sin()
data = list(zip(x, x.prod(1, keepdim=True), strict=True))
layers = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
torch.nn.utils.vector_to_parameters(torch.arange(21.0).cos(), layers.parameters())

job = ebbtide.torch.init()
model = job.ddp(layers)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.99)
job.track(optimizer, scheduler)

for inputs, targets in job.batches(data, global_batch=8, epochs=40):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(inputs), targets).backward()
    optimizer.step()
    scheduler.step()
    if job.step >= 30 and Path(__file__).with_name("slow").exists():
        time.sleep(1)

if job.is_main:
    weights = torch.nn.utils.parameters_to_vector(model.parameters())
    print("weights:", json.dumps(weights.tolist()))
