"""The Slurm cluster of `tests/testbed`."""

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "testbed"
NEEDED = ("slurmctld", "slurmd", "sbatch", "munged", "tini", "ip", "slurmdbd", "mariadbd")


def obstacle():
    """Why the testbed cannot run here, if it cannot."""
    if os.geteuid() != 0:
        return "the Slurm testbed needs root"
    missing = [program for program in NEEDED if not shutil.which(program)]
    return missing and f"the Slurm testbed needs {', '.join(missing)}"


class Testbed:
    __test__ = False

    def __init__(self, **options):
        """`options` are the variables that the script's header lists."""
        self.options = {name: str(value) for name, value in options.items()}
        # Not under pytest's folder: that is private, and too long for Slurm's sockets.
        self.folder = Path(tempfile.mkdtemp(prefix="ebbtide-slurm-", dir="/tmp"))
        self.home = self.folder / "home/alice"
        self.python = self._reachable_python()

    def __call__(self, verb, *arguments):
        """One of the script's verbs, as in `testbed("crash", "n3")`."""
        subprocess.run(
            [SCRIPT, verb, self.folder, *arguments], env=os.environ | self.options, check=True
        )

    def as_user(self, argv, user="alice"):
        """The command line that runs `argv` on the login host, as an ordinary user."""
        return [SCRIPT, "as", self.folder, user, *argv]

    def shell(self, script, user=None):
        """Runs a script on the login host, by default as root, and returns its output."""
        argv = ["sh", "-ec", script]
        line = self.as_user(argv, user) if user else [SCRIPT, "login", self.folder, *argv]
        return subprocess.run(line, stdout=subprocess.PIPE, text=True, check=True).stdout

    @contextmanager
    def network_of(self, host):
        """Puts this thread, and the processes that it starts, in a host's network namespace."""
        setns = ctypes.CDLL(None).setns
        path = subprocess.check_output([SCRIPT, "netns", self.folder, host], text=True).strip()
        with Path("/proc/thread-self/ns/net").open() as own, Path(path).open() as theirs:
            assert setns(theirs.fileno(), 0) == 0
            try:
                yield
            finally:
                setns(own.fileno(), 0)

    def give_to_user(self, path):
        owner = self.home.stat()
        os.chown(path, owner.st_uid, owner.st_gid)

    def close(self):
        self("down")
        shutil.rmtree(self.folder, ignore_errors=True)

    def _reachable_python(self):
        """The running Python, mounted elsewhere on the hosts if the user cannot get to it."""
        prefix = Path(sys.prefix)
        if all(folder.stat().st_mode & 0o001 for folder in prefix.parents):
            return Path(sys.executable)
        mount_point = self.folder / "python"
        mount_point.mkdir()
        source = str(prefix).replace(" ", r"\040")
        (self.folder / "python.fstab").write_text(f"{source} {mount_point} none bind\n")
        return mount_point / Path(sys.executable).relative_to(prefix)
