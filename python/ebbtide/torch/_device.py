"""Prepares this worker's device and network before any process group exists."""

from __future__ import annotations

import fcntl
import os
import socket
import struct
from contextlib import suppress

import torch

from ebbtide._launch import Launch
from ebbtide.errors import EbbtideError

_SIOCGIFADDR = 0x8915


def claim_device(launch: Launch) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if launch.local_rank >= torch.cuda.device_count():
        raise EbbtideError(
            f"LOCAL_RANK is {launch.local_rank}, but only {torch.cuda.device_count()} GPUs are "
            "visible; start fewer workers on this node, or leave CUDA_VISIBLE_DEVICES as it was"
        )
    device = torch.device("cuda", launch.local_rank)
    torch.cuda.set_device(device)
    if launch.gpu_share and launch.gpu_share < 1:
        torch.cuda.set_per_process_memory_fraction(launch.gpu_share, device)
    return device


def prepare_network(launch: Launch) -> None:
    # Left alone, gloo listens wherever the host name points, which is often 127.0.1.1.
    if launch.host and (interface := interface_of(launch.host)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if launch.in_place:
        # PyTorch would end the process when a peer fails, and poll a store that is gone.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        os.environ["TORCH_NCCL_ENABLE_MONITORING"] = "0"
        os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"


def interface_of(host: str) -> str | None:
    """The network interface whose first IPv4 address `host` names, if there is one."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        address = socket.inet_aton(socket.gethostbyname(host))
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                if answer[20:24] == address:
                    return name
    return None
