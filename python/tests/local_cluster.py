"""A real manager and agent on this machine, with CPU slots for devices."""

import os
import subprocess
import time
from pathlib import Path

import ebbtide

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("EBBTIDE_BINARY", ROOT / "target/debug/ebbtide")).absolute()
PATIENCE_S = 300


def environment(**more):
    """For a process that imports this checkout's package, and knows of no launcher."""
    launchers = ("EBBTIDE_", "SLURM_", "TORCHELASTIC_", "MASTER_", "RANK", "LOCAL_", "WORLD_SIZE")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(launchers)}
    path = os.pathsep.join(filter(None, [str(ROOT / "python"), os.environ.get("PYTHONPATH")]))
    own = {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    return kept | own | {name: str(value) for name, value in more.items()}


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited in vain for {what}")
        time.sleep(0.05)
    return result


class LocalCluster:
    def __init__(self, folder, slots=4):
        self.folder = folder / "state"
        self.log = folder / "up.log"
        config = folder / "ebbtide.toml"
        config.write_text(f"[agent]\ncpu_slots = {slots}\n")
        with self.log.open("w") as log:
            self.supervisor = subprocess.Popen(
                [BINARY, "up", "--config", config],
                env=environment(EBBTIDE_DIR=self.folder),
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        try:
            wait_for(self._has_a_node, "the manager and its agent")
        except BaseException:
            self.supervisor.terminate()
            raise
        self.client = ebbtide.Client(self.folder, patience=PATIENCE_S)
        return self

    def __exit__(self, *_):
        try:
            for job in self.client.jobs():
                if not job.ended:
                    self.client.cancel(job.id)
        finally:
            self.client.close()
            self.supervisor.terminate()
            self.supervisor.wait(PATIENCE_S)

    def run(self, *arguments, check=True):
        done = subprocess.run(
            [BINARY, *map(str, arguments)],
            env=environment(EBBTIDE_DIR=self.folder),
            capture_output=True,
            text=True,
        )
        assert not check or done.returncode == 0, done.stderr
        return done.stdout

    def submit(self, *command, **options):
        words = [str(word) for word in command]
        return self.client.submit(words, environment=environment(), **options).id

    def _has_a_node(self):
        assert self.supervisor.poll() is None, self.log.read_text()
        return "cpu" in self.run("nodes", "--json", check=False)
