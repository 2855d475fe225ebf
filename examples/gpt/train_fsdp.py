"""Trains a small GPT with FSDP2 on an endless stream of tokens, and is resized in place.

ebbtide submit --gpus 1..4 -- python examples/gpt/train_fsdp.py
"""

from collections.abc import Iterator

import torch
from gpt import CONTEXT, GPT, documents, parse_options, schedule
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import IterableDataset

import ebbtide.torch


class Tokens(IterableDataset[torch.Tensor]):
    """Packs documents into sequences. With its state, a new worker need not read from the start."""

    def __init__(self, texts: list[bytes]) -> None:
        self.texts = texts
        self.number, self.left = 0, b""

    def __iter__(self) -> Iterator[torch.Tensor]:
        while True:
            while len(self.left) < CONTEXT:
                self.left += self.texts[self.number % len(self.texts)] + b"\0"
                self.number += 1
            sequence, self.left = self.left[:CONTEXT], self.left[CONTEXT:]
            yield torch.tensor(list(sequence))

    def state_dict(self) -> tuple[int, bytes]:
        return self.number, self.left

    def load_state_dict(self, state: tuple[int, bytes]) -> None:
        self.number, self.left = state


def build(mesh: DeviceMesh) -> tuple[GPT, torch.optim.AdamW]:
    with torch.device("meta"):
        model = GPT()
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    model.to_empty(device=mesh.device_type)
    model.initialise()
    return model, torch.optim.AdamW(model.parameters(), lr=3e-3)


options = parse_options()
job = ebbtide.torch.init()
torch.manual_seed(0)
held_out, *texts = documents()
model, optimizer = job.sharded(build)
scheduler = schedule(optimizer, options.steps)
job.track(scheduler)

for batch in job.batches(Tokens(texts), global_batch=16, steps=options.steps):
    optimizer.zero_grad()
    for text in job.micro_batches(batch, 5):
        loss = model(text)
        loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    if job.step % 50 == 0 and job.is_main:
        print(f"step {job.step}: loss {loss.item():.3f} on {job.world_size} workers")

# Every worker takes part in both, since each has a part of the model.
with torch.no_grad():
    loss = model(torch.tensor([list(held_out[:CONTEXT])]))
weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
if job.is_main:
    print(f"validation loss {loss.item():.3f}")
    torch.save(weights, options.output)
