import resource

import pytest
import torch

from ebbtide import CheckpointError
from ebbtide.torch._checkpoints import Checkpoints, Stamp


@pytest.fixture
def checkpoints(tmp_path):
    return Checkpoints(tmp_path / "new" / "folder", interval=600, kept=2)


def save(checkpoints, *stamp):
    checkpoints.save(Stamp(*stamp), {"stamp": stamp, "weights": torch.ones(5000)})


def newest(checkpoints):
    return torch.load(checkpoints.newest())["stamp"]


def names(checkpoints):
    return sorted(path.name for path in checkpoints.folder.iterdir())


def test_only_the_newest_are_kept_and_other_files_are_left_alone(checkpoints):
    (checkpoints.folder / "best.pt").touch()
    checkpoints.partial(Stamp(1, 1, 3)).touch()
    for step in (8, 9, 10):
        save(checkpoints, 1, 1, step)
    kept = ["best.pt", "run1-generation1-step10.pt", "run1-generation1-step9.pt"]
    assert names(checkpoints) == kept


def test_a_stale_generation_neither_overwrites_nor_outranks_its_successor(checkpoints):
    save(checkpoints, 1, 5, 100)
    for step in (100, 101, 900):
        save(checkpoints, 1, 4, step)
    assert newest(checkpoints) == (1, 5, 100)


def test_a_new_job_outranks_the_one_whose_folder_it_took_over(checkpoints):
    save(checkpoints, checkpoints.next_run(), 9, 100)
    save(checkpoints, checkpoints.next_run(), 1, 101)
    assert newest(checkpoints) == (2, 1, 101)


def flip_a_bit(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.parametrize("damage", [flip_a_bit, lambda data: data[:-50], lambda data: b""])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(checkpoints, damage):
    save(checkpoints, 1, 1, 10)
    save(checkpoints, 1, 1, 20)
    path = checkpoints.newest()
    path.write_bytes(damage(path.read_bytes()))
    assert newest(checkpoints) == (1, 1, 10)
    save(checkpoints, checkpoints.next_run(), 1, 11)
    assert "run1-generation1-step10.pt" in names(checkpoints)


def test_training_does_not_silently_start_over_when_all_are_damaged(checkpoints):
    save(checkpoints, 1, 1, 10)
    checkpoints.newest().write_bytes(b"junk")
    for _ in range(2):
        with pytest.raises(CheckpointError, match=r"every checkpoint .* is damaged"):
            checkpoints.newest()


def test_a_write_that_fails_halfway_leaves_the_folder_as_it_was(checkpoints):
    save(checkpoints, 1, 1, 10)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=r"File too large.*--checkpoint-dir"):
            save(checkpoints, 1, 1, 20)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert names(checkpoints) == ["run1-generation1-step10.pt"]


def test_a_folder_that_cannot_be_made_is_refused_before_any_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match="cannot write a checkpoint"):
        Checkpoints(tmp_path / "file" / "folder", interval=600, kept=2)
