"""Releases of PyTorch and NCCL other than the installed ones, by their versions and errors."""

import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ebbtide.torch
from ebbtide import EbbtideError
from ebbtide.torch import _group, _versions


@pytest.mark.parametrize(
    ("version", "connects_within"),
    [("2.7.0a0+79aa17489c.nv25.04", 1800), ("2.8.0+cu128", 1800), ("2.9.1", 30), ("2.16.0", 30)],
)
def test_a_release_that_cannot_change_its_timeout_connects_with_the_long_one(
    version, connects_within, monkeypatch
):
    monkeypatch.setattr(torch, "__version__", version)
    _versions.check()
    assert _versions.connect_timeout(timedelta(seconds=1800)).seconds == connects_within


def test_an_older_release_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.6.0a0")
    with pytest.raises(EbbtideError, match=r"2\.7 or later, not 2\.6\.0a0"):
        ebbtide.torch.init()


@pytest.fixture
def group(monkeypatch):
    """It takes itself for one on a GPU. A test stands in for NCCL's first collective."""
    ebbtide.torch.init()
    monkeypatch.setattr(_group, "_STUCK_AFTER_S", 0.01)
    monkeypatch.setattr(torch, "zeros", lambda *_, **__: None)
    return _group.Group(1, torch.device("cuda", 0), replaceable=True)


def test_two_slices_of_one_gpu_are_not_taken_for_a_lost_peer(group, monkeypatch):
    def refuse(_):
        raise dist.DistBackendError("Duplicate GPU detected : rank 0 and rank 1 both on 1b000")

    monkeypatch.setattr(dist, "all_reduce", refuse)
    with pytest.raises(EbbtideError, match="two MIG slices"):
        group.connect_devices(pytest.fail)


def test_a_connection_that_outlasts_its_abort_is_noticed(group, monkeypatch):
    noticed = threading.Event()

    def hang(_):
        group.broken = True
        noticed.wait(60)

    monkeypatch.setattr(dist, "all_reduce", hang)
    group.connect_devices(noticed.set)
    assert noticed.is_set()
