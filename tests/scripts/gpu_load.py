"""Holds GPU memory and multiplies matrices until `done` exists: gpu_load.py GIB [--capped]"""

import sys
from pathlib import Path

import torch

if "--capped" in sys.argv:
    import ebbtide.torch

    ebbtide.torch.init()

held = torch.empty(int(sys.argv[1]) << 30, dtype=torch.uint8, device="cuda")
matrix = torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda")
(matrix @ matrix).sum().item()
print("working", flush=True)
while not Path("done").exists():
    for _ in range(100):
        matrix @ matrix
    torch.cuda.synchronize()
