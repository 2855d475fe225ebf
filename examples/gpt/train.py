"""Trains a small GPT on padded lines. train_ddp.py is plain DDP, and train.py is malleable.

torchrun --standalone --nproc-per-node 2 examples/gpt/train_ddp.py
ebbtide submit --gpus 1..4 -- python examples/gpt/train.py
"""

import math

import torch
from gpt import GPT, count_targets, load_lines, pad, parse_options, schedule

import ebbtide.torch

options = parse_options()
job = ebbtide.torch.init()
torch.manual_seed(0)
lines, validation = load_lines()
model = job.ddp(GPT())
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scheduler = schedule(optimizer, options.steps)
job.track(optimizer, scheduler)
best = math.inf

for batch in job.batches(lines, global_batch=16, steps=options.steps, collate_fn=pad):
    optimizer.zero_grad()
    for text in job.micro_batches(batch, 4):
        job.weigh(count_targets(text))
        model(text).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()

    if (step := job.step + 1) % 10 == 0 and job.is_main:
        with torch.no_grad():
            loss = model(validation).item()
        print(f"step {step}: validation loss {loss:.3f}")
        if loss < best:
            best = loss
            torch.save(model.module.state_dict(), options.output)
