"""A state folder whose disk fills up."""

import os
import shutil
import subprocess
from contextlib import suppress

import pytest

from harness.needs import require
from harness.waiting import wait_for


@pytest.fixture
def small_disk(local):
    require(os.geteuid() == 0, "mounting a small file system needs root")
    local.state_dir.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=24m,mode=700", "tmpfs", local.state_dir]
    subprocess.run(mount, check=True)
    yield local.state_dir
    subprocess.run(["umount", "--lazy", local.state_dir], check=True)


def test_a_full_disk_refuses_new_work_and_loses_nothing_acknowledged(local, small_disk):
    manager = local.start("up")
    local.wait_for_nodes(1)
    local.ebbtide("restrict", "--gpus=0", "--for=1h")
    kept = local.submit("--", "true")
    with suppress(OSError), (small_disk / "filler").open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))

    assert "is full" in local.ebbtide("submit", "--", "true", check=False).stderr
    # The store has some room of its own, so changes go on until one cannot be committed.
    acknowledged = 1
    while (tried := local.ebbtide("restrict", "--gpus=0", "--for=1h", check=False)).returncode == 0:
        acknowledged += 1
    assert "nothing was changed" in tried.stderr
    assert len(local.json("restrict", "list")) == acknowledged
    assert [(job["id"], job["state"]) for job in local.json("jobs")] == [(kept, "queued")]
    assert "full" in " ".join(local.json("status")["warnings"])

    (small_disk / "filler").unlink()
    wait_for("the store to recover", lambda: not local.json("status")["warnings"])
    assert local.submit("--", "true") == kept + 1
    local.ebbtide("down")
    assert manager.wait() == 0


def test_a_jobs_output_leaves_room_to_cancel_it(local, small_disk):
    local.start("up")
    local.wait_for_nodes(1)
    job = local.submit("--", "sh", "-c", "yes | head -c 40000000; touch written; sleep 999")
    wait_for("the output", (local.home / "written").exists)
    local.ebbtide("cancel", job)
    assert shutil.disk_usage(small_disk).free > 8 << 20
