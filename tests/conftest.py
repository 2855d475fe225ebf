"""Fixtures of the end-to-end tests. EBBTIDE_BINARY names the program under test."""

import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from harness import dashboard, slurm
from harness.instance import LocalInstance, SlurmInstance
from harness.needs import require

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="session")
def programs():
    """The binary, the package and the scripts, copied to where every user can read them."""
    binary = Path(os.environ.get("EBBTIDE_BINARY", ROOT / "target/debug/ebbtide"))
    assert binary.is_file(), f"{binary} is missing; run `cargo build`, or set EBBTIDE_BINARY"
    with tempfile.TemporaryDirectory(prefix="ebbtide-programs-", dir="/tmp") as name:
        folder = Path(name)
        (folder / "bin").mkdir()
        shutil.copy(binary, folder / "bin/ebbtide")
        for part in ("examples", "python/ebbtide", "tests/scripts"):
            shutil.copytree(ROOT / part, folder / part)
        subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
        yield folder


@pytest.fixture
def make_site(programs):
    """Starts a fresh cluster with the testbed's options, and returns an ordinary user on it."""
    obstacle = slurm.obstacle()
    require(not obstacle, obstacle)
    with ExitStack() as stack:

        def make(**options):
            cluster = stack.enter_context(closing(slurm.Testbed(**options)))
            cluster("up")
            return stack.enter_context(closing(SlurmInstance(cluster, programs)))

        yield make


@pytest.fixture
def site(make_site):
    """Four GPU nodes in one partition. `site.sbatch()` starts Ebbtide."""
    return make_site()


@pytest.fixture
def centre(make_site):
    """Like a university's cluster, without accounting, cgroups or power saving."""
    return make_site(SITE=1)


@pytest.fixture
def local(tmp_path, programs):
    """A user on this machine. `local.start("up")` starts Ebbtide."""
    with closing(LocalInstance(tmp_path, programs)) as instance:
        yield instance


@pytest.fixture
def browser(local, tmp_path_factory):
    """Chromium. It leaves `page.png` in the user's home."""
    with dashboard.start_browser(tmp_path_factory.mktemp("chromium")) as started:
        yield started
        dashboard.save_page(started, local.home / "page.png")
