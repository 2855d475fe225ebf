"""The processes of one Ebbtide instance, on whichever host of the testbed they run."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    uid: int
    argv: list
    environment: dict

    def runs(self, command):
        """Whether this is `ebbtide COMMAND`."""
        return Path(self.argv[0]).name == "ebbtide" and command in self.argv[1:]

    def signal(self, number):
        # It may have ended since it was listed, as srun's helper does with srun.
        with suppress(ProcessLookupError):
            os.kill(self.pid, number)


def of_instance(state_dir):
    """Every process that has inherited the instance's EBBTIDE_DIR."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            entries = _strings(folder / "environ")
            environment = dict(entry.partition("=")[::2] for entry in entries)
            if environment.get("EBBTIDE_DIR") == str(state_dir):
                parent = int((folder / "stat").read_text().rpartition(")")[2].split()[1])
                argv = _strings(folder / "cmdline")
                if argv:
                    uid = folder.stat().st_uid
                    found.append(Process(int(folder.name), parent, uid, argv, environment))
    return found


def _strings(path):
    return os.fsdecode(path.read_bytes()).split("\0")[:-1]
