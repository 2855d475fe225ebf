"""An Ebbtide instance, driven through its command line as a user drives it."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from harness import processes
from harness.waiting import TIMEOUT_S, wait_for

ENDED = ("succeeded", "failed", "cancelled")


class Instance:
    """The commands. A subclass says where they run and how the instance starts."""

    def __init__(self, home, programs):
        self.home = home
        self.programs = programs
        self.state_dir = home / "state"
        self.environment = {
            "EBBTIDE_DIR": str(self.state_dir),
            "HOME": str(home),
            "PATH": f"{programs / 'bin'}:/usr/local/bin:/usr/bin:/bin",
            "PYTHONPATH": str(programs / "python"),
        }

    def command_line(self, argv):
        return argv

    def run(self, *argv, check=True):
        """Runs any program in the home folder."""
        variables = [f"{name}={value}" for name, value in self.environment.items()]
        done = subprocess.run(
            self.command_line(["env", *variables, *map(str, argv)]),
            cwd=self.home,
            env={"PATH": f"{os.defpath}:/usr/sbin:/sbin"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
        )
        assert not check or done.returncode == 0, f"{argv} failed: {done.stderr}"
        return done

    def ebbtide(self, *arguments, check=True):
        return self.run("ebbtide", *arguments, check=check)

    def json(self, *arguments):
        return json.loads(self.ebbtide("--json", *arguments).stdout)

    def configure(self, text):
        (self.home / "ebbtide.toml").write_text(text)

    def submit(self, *arguments):
        return self.json("submit", *arguments)["id"]

    def job(self, job_id):
        return next(job for job in self.json("jobs") if job["id"] == job_id)

    def logs(self, job_id):
        return self.ebbtide("logs", job_id).stdout

    def wait_for_job(self, job_id, what, holds):
        """Returns the job once `holds` is true of it, and fails at once if it has ended before."""

        def probe():
            job = self.job(job_id)
            if holds(job):
                return job
            assert job["state"] not in ENDED, f"job {job_id} ended before {what}: {job}"
            return None

        try:
            return wait_for(what, probe, interval_s=0.5)
        except AssertionError:
            print(self.ebbtide("explain", job_id, check=False).stdout)
            raise

    def wait_for_success(self, job_id):
        return self.wait_for_job(job_id, "it succeeded", lambda job: job["state"] == "succeeded")

    def wait_for_nodes(self, count):
        """Also waits for a manager."""

        def probe():
            listed = self.ebbtide("--json", "nodes", check=False).stdout or "[]"
            nodes = [node for node in json.loads(listed) if node["state"] == "up"]
            return len(nodes) == count and nodes

        return wait_for(f"{count} nodes", probe)

    def processes(self):
        return processes.of_instance(self.state_dir)

    def find(self, command, node=None):
        """The one `ebbtide COMMAND` that runs, on `node` if that is given."""

        def probe():
            found = [process for process in self.processes() if process.runs(command)]
            found = [p for p in found if node in (None, p.environment.get("SLURMD_NODENAME"))]
            return len(found) == 1 and found[0]

        return wait_for(f"`ebbtide {command}`", probe)

    def workers(self):
        """The first process of each worker."""
        everyone = self.processes()
        shims = {process.pid for process in everyone if process.runs("shim")}
        return [process for process in everyone if process.parent in shims]

    def wait_until_nothing_runs(self):
        wait_for("every process to end", lambda: not self.processes())

    def output(self):
        """What the supervisor, the manager and the agents have logged."""
        return "".join(path.read_text() for path in sorted(self.home.glob("*.out")))

    def close(self):
        """Kills what is left, and prints the logs, which pytest shows if the test has failed."""
        for process in self.processes():
            process.signal(signal.SIGKILL)
        print(self.output())
        for log in sorted([*self.state_dir.rglob("*.log"), *self.state_dir.glob("leases/*")]):
            print(f"--- {log.relative_to(self.state_dir)}\n{log.read_text()[-2000:]}")


class LocalInstance(Instance):
    """On this machine, without Slurm."""

    def __init__(self, home, programs):
        super().__init__(home, programs)
        self.python = sys.executable
        self._started = []
        if libraries := os.environ.get("LD_LIBRARY_PATH"):
            self.environment["LD_LIBRARY_PATH"] = libraries

    def start(self, *arguments, visible_gpus=""):
        """Starts `ebbtide ARGUMENTS` in the background."""
        with Path(self.home, "ebbtide.out").open("a") as log:
            process = subprocess.Popen(
                self.command_line(["ebbtide", *map(str, arguments)]),
                cwd=self.home,
                env={**self.environment, "CUDA_VISIBLE_DEVICES": visible_gpus},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._started.append(process)
        return process

    def close(self):
        super().close()
        for process in self._started:
            process.wait()


class SlurmInstance(Instance):
    """On the testbed, as an ordinary user."""

    def __init__(self, testbed, programs, user="alice"):
        super().__init__(testbed.home.with_name(user), programs)
        self.user = user
        self.testbed = testbed
        self.python = testbed.python
        self.allocation = None
        self.environment["PATH"] = f"{testbed.folder / 'bin'}:{self.environment['PATH']}"

    def wrap(self, tool, script):
        """Puts a shell script in the place of a Slurm command, which it can call as `$real`."""
        wrapper = self.testbed.folder / "bin" / tool
        wrapper.write_text(f"#!/bin/sh\nreal=/usr/bin/{tool}\n{script}\n")
        wrapper.chmod(0o755)

    def command_line(self, argv):
        return self.testbed.as_user(argv, self.user)

    def sbatch(self, *options, nodes=4):
        """Holds nodes with examples/ebbtide.sbatch, and waits for its agents.

        The first two nodes have V100s and the others A100s. The manager runs on n1.
        """
        script = self.programs / "examples/ebbtide.sbatch"
        held = [f"--nodes={nodes}", f"--nodelist=n[1-{nodes}]", "--gpus-per-node=2", "-c4"]
        self.allocation = self.run("sbatch", "--parsable", *held, *options, script).stdout.strip()
        return self.wait_for_nodes(nodes)

    def wait_for_allocation_to_end(self, lasting=("PENDING", "RUNNING")):
        """Returns Slurm's word for how it ended."""

        def probe():
            job = ["--noheader", "--states=all", "--format=%T", f"--jobs={self.allocation}"]
            state = self.run("squeue", *job).stdout.strip()
            return state not in lasting and state

        return wait_for("the allocation to end", probe, interval_s=0.5)
