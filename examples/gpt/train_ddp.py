"""Trains a small GPT on padded lines. train_ddp.py is plain DDP, and train.py is malleable.

torchrun --standalone --nproc-per-node 2 examples/gpt/train_ddp.py
ebbtide submit --gpus 1..4 -- python examples/gpt/train.py
"""

import itertools
import math
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist
from gpt import GPT, count_targets, load_lines, pad, parse_options, schedule
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

options = parse_options()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
torch.manual_seed(0)
lines, validation = load_lines()
model = DistributedDataParallel(GPT().to(device), [device] if device.type == "cuda" else None)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scheduler = schedule(optimizer, options.steps)
best = math.inf

sampler: DistributedSampler[int] = DistributedSampler(lines)
loader = DataLoader(lines, 16 // dist.get_world_size(), sampler=sampler, collate_fn=pad)


def batches() -> Iterator[torch.Tensor]:
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield from loader


for step, batch in enumerate(itertools.islice(batches(), options.steps), 1):
    optimizer.zero_grad()
    targets = torch.tensor(count_targets(batch), device=device)
    dist.all_reduce(targets)
    for text in batch.split(4):
        (model(text) * count_targets(text) * dist.get_world_size() / targets).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()

    if step % 10 == 0 and dist.get_rank() == 0:
        with torch.no_grad():
            loss = model(validation).item()
        print(f"step {step}: validation loss {loss:.3f}")
        if loss < best:
            best = loss
            torch.save(model.module.state_dict(), options.output)
dist.destroy_process_group()
