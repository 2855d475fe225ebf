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
from ebbtide.torch import _versions

_SIOCGIFADDR = 0x8915
# The CUDA context, its libraries and NCCL's buffers, which PyTorch's allocator does not count.
_UNCOUNTED_BYTES = 1536 << 20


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
    cap_memory(launch, device)
    return device


def cap_memory(launch: Launch, device: torch.device) -> None:
    """On a shared GPU, running out of memory beats being killed for overrunning the booking."""
    if device.type != "cuda" or not launch.gpu_share or launch.gpu_share >= 1:
        return
    total = torch.cuda.get_device_properties(device).total_memory
    fraction = max(launch.gpu_share - _UNCOUNTED_BYTES / total, launch.gpu_share / 2)
    torch.cuda.set_per_process_memory_fraction(fraction, device)


def prepare_network(launch: Launch) -> None:
    # Left alone, gloo listens wherever the host name points, which is often 127.0.1.1.
    if launch.host and (interface := interface_of(launch.host)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if launch.in_place:
        _versions.choose_abortable_nccl()
        # PyTorch would end the process when a peer fails, and poll a store that is gone.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        os.environ["TORCH_NCCL_ENABLE_MONITORING"] = "0"
        os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"
        # After an error it would wait a minute for that dump, and hold up the next group.
        os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "0"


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
