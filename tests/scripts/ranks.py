"""Each rank adds its number to a sum, and prints where it stands."""

import os
import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank())
dist.all_reduce(total)
place = f"{dist.get_rank()}/{dist.get_world_size()} local {os.environ['LOCAL_RANK']}"
# One write, so that ranks that share a pipe do not mix their lines.
sys.stdout.write(f"rank {place} sum {total.item()} {' '.join(sys.argv[1:])}\n")
dist.destroy_process_group()
