"""What differs among the releases of PyTorch and NCCL."""

from __future__ import annotations

import os
import re
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ebbtide.errors import EbbtideError

# All members are known to be present by then, so this is only spent on one that has just died.
_CONNECT_TIMEOUT = timedelta(seconds=30)

# Their older names give a warning in PyTorch 2.13 and 2.14.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def release(version: str) -> tuple[int, ...]:
    """NVIDIA's containers have versions such as 2.7.0a0, which would sort before 2.7."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def check() -> None:
    if release(torch.__version__) < (2, 7):
        raise EbbtideError(f"ebbtide.torch needs PyTorch 2.7 or later, not {torch.__version__}")


def check_for_sharding() -> None:
    if release(torch.__version__) < (2, 9):
        raise EbbtideError(f"job.sharded needs PyTorch 2.9 or later, not {torch.__version__}")


def fsdp_parameter_groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def connect_timeout(timeout: timedelta) -> timedelta:
    """Before PyTorch 2.9, gloo's collectives keep the timeout with which it connected."""
    return timeout if release(torch.__version__) < (2, 9) else _CONNECT_TIMEOUT


def set_timeout(timeout: timedelta) -> None:
    # It has its public name from PyTorch 2.14 on.
    setter = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    setter(timeout)


def choose_abortable_nccl() -> None:
    """PyTorch 2.15's default connects inside `init_process_group`, with no group yet to abort."""
    os.environ["TORCH_DIST_USE_NCCL2"] = "0"


def explain_nccl(error: Exception) -> None:
    """Raises for an error that no new group would mend."""
    if "Duplicate GPU detected" in str(error):
        raise EbbtideError(
            "NCCL refuses two workers of a job on one GPU, and up to NCCL 2.29 also on two MIG "
            "slices of one. Give the job whole GPUs, or a single slice"
        ) from error
