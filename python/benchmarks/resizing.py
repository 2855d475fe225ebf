"""Measures what a resize costs, and what being resizable costs between resizes.

    cargo build && python python/benchmarks/resizing.py

It starts a manager of its own with three CPU slots, and exits with 1 if a target is missed. A pause
is the time from the last step at the old size to the first at the new, less one ordinary step.
With EBBTIDE_TEST_GPU=1 all workers share the first GPU, and communicate through NCCL.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "python"))

import ebbtide  # noqa: E402

BINARY = os.environ.get("EBBTIDE_BINARY", ROOT / "target/debug/ebbtide")
WORKLOAD = str(Path(__file__).resolve().with_name("workload.py"))
ON_GPU = [str(ROOT / "tests/scripts/as-own-host")] if os.environ.get("EBBTIDE_TEST_GPU") else []
WORKER = [*ON_GPU, sys.executable, WORKLOAD]
SHARDED_WORKER = [*WORKER[:-1], str(Path(WORKLOAD).with_name("sharded_workload.py"))]
ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(ROOT / "python"),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
}
# Widths of the network at which weights and momentum come to 0.6 MiB and to 100 MiB.
SMALL, LARGE = 256, 3583
# The sharded network has 8 layers, and 100 MiB of weights. AdamW's state is twice that again.
SHARDED = 1811
LAYER_BYTES = 4 * SHARDED * (SHARDED + 1)
SHARDED_BYTES = 3 * 8 * LAYER_BYTES
SETTLED_STEPS = 12

CHECKS = ("pauses", "steps", "sharded-pauses", "sharded-steps", "sharded-memory")

Resize = Callable[[int], object]
Method = Callable[[Path], AbstractContextManager[Resize]]


class Step(NamedTuple):
    time: float
    number: int
    size: int


@dataclass
class Costs:
    growing: list[float] = field(default_factory=list)
    shrinking: list[float] = field(default_factory=list)
    steps_lost: int = 0

    @property
    def pause(self) -> float:
        return middle(self.growing + self.shrinking)

    def add(self, steps: list[Step]) -> None:
        for index, (last, first) in enumerate(pairwise(steps), 1):
            self.steps_lost += last.number + 1 - first.number
            if last.size != first.size:
                after = steps[index : index + SETTLED_STEPS]
                ordinary = median(b.time - a.time for a, b in pairwise(after))
                pauses = self.growing if first.size > last.size else self.shrinking
                pauses.append(first.time - last.time - ordinary)


def middle(pauses: list[float]) -> float:
    return median(pauses) if pauses else math.nan


def wait_for(what: str, holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + float(os.environ.get("EBBTIDE_TEST_TIMEOUT_S", 150))
    while not holds():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited in vain for {what}")
        time.sleep(0.2)


def read_steps(folder: Path) -> list[Step]:
    path = folder / "steps"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [Step(float(at), int(number), int(size)) for at, number, size in map(str.split, lines)]


def has_settled(folder: Path, size: int) -> bool:
    return [step.size for step in read_steps(folder)[-SETTLED_STEPS:]] == [size] * SETTLED_STEPS


@contextmanager
def manager(folder: Path) -> Iterator[ebbtide.Client]:
    (folder / "ebbtide.toml").write_text("[agent]\ncpu_slots = 3\n")
    state = folder / "state"
    with (folder / "up.log").open("w") as log:
        command = [str(Path(BINARY).absolute()), "up", f"--dir={state}"]
        up = subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, stdout=log, stderr=log)
    try:
        nodes = [BINARY, "nodes", f"--dir={state}"]
        wait_for("the manager", lambda: b"cpu" in subprocess.run(nodes, capture_output=True).stdout)
        with ebbtide.Client(state) as client:
            yield client
    finally:
        up.terminate()
        up.wait()


@contextmanager
def under_ebbtide(
    client: ebbtide.Client,
    mode: Literal["in-place", "restart"],
    worker: list[str],
    width: int,
    folder: Path,
    **variables: str,
) -> Iterator[Resize]:
    command = [*worker, str(folder), str(width)]
    job = client.submit(command, gpus=2, resize=mode, environment=ENVIRONMENT | variables)
    try:
        yield lambda size: client.resize(job.id, size, size)
    finally:
        client.cancel(job.id)
        wait_for("the workers to end", lambda: not is_running(folder))


def is_running(folder: Path) -> bool:
    listing = subprocess.run(["ps", "-eww", "-o", "args"], capture_output=True, text=True)
    return f" {folder} " in listing.stdout


@contextmanager
def under_torchrun(folder: Path) -> Iterator[Resize]:
    """One agent for each worker, with its waits cut to a second. By default it dies on growing."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    agents: list[subprocess.Popen[bytes]] = []

    def resize(size: int) -> None:
        while len(agents) < size:
            waits = "last_call_timeout=1,keep_alive_interval=1"
            command = [
                *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2:3"),
                *("--nproc-per-node=1", "--max-restarts=100", "--monitor-interval=0.1"),
                *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=bench"),
                *(f"--rdzv-conf={waits},is_host={not agents}", "--local-addr=127.0.0.1"),
                *("--no-python", *WORKER, "torchrun", str(folder), str(SMALL)),
            ]
            environment = ENVIRONMENT | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
            with (folder / "torchrun.log").open("a") as log:
                agents.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        while len(agents) > size:
            agents[-1].terminate()
            agents.pop().wait()

    try:
        resize(2)
        yield resize
    finally:
        resize(0)


def compare_pauses(client: ebbtide.Client, folder: Path, rounds: int) -> bool:
    worker = [*WORKER, "ebbtide"]
    methods: dict[str, Method] = {
        "in place": partial(under_ebbtide, client, "in-place", worker, SMALL),
        "checkpoint and restart": partial(under_ebbtide, client, "restart", worker, SMALL),
        "torchrun elastic": under_torchrun,
        "in place, 100 MiB": partial(under_ebbtide, client, "in-place", worker, LARGE),
    }
    ours, *others, _ = measure_pauses(methods, folder, rounds)
    return is_shorter(ours, others, target=20)


def compare_sharded_pauses(client: ebbtide.Client, folder: Path, rounds: int) -> bool:
    ours, plain = [*SHARDED_WORKER, "ebbtide"], [*SHARDED_WORKER, "restart"]
    methods: dict[str, Method] = {
        "sharded, in place": partial(under_ebbtide, client, "in-place", ours, SHARDED),
        "sharded, restart": partial(under_ebbtide, client, "restart", plain, SHARDED),
    }
    in_place, *others = measure_pauses(methods, folder, rounds)
    return is_shorter(in_place, others, target=10)


def check_sharded_memory(client: ebbtide.Client, folder: Path) -> bool:
    scratch = Path(tempfile.mkdtemp(dir=folder))
    # Otherwise malloc keeps what a step has freed, and a resize could hide in that.
    honest = {"MALLOC_MMAP_THRESHOLD_": "65536"}
    worker = [*SHARDED_WORKER, "memory"]
    with under_ebbtide(client, "in-place", worker, SHARDED, scratch, **honest) as resize:
        go_through((2, 3, 2, 1), resize, scratch)
    rises: dict[tuple[int, int], int] = {}
    for line in (scratch / "memory").read_text().splitlines():
        old, new, rise = map(int, line.split())
        rises[old, new] = max(rise, rises.get((old, new), 0))
    met = []
    for (old, new), rise in rises.items():
        peak, limit = (
            SHARDED_BYTES / old + more for more in (rise, SHARDED_BYTES / new + LAYER_BYTES)
        )
        print(
            f"From {old} to {new}: {peak / 2**20:.0f} MiB in a worker. Target: {limit / 2**20:.0f}."
        )
        met.append(peak <= limit)
    return len(met) == 3 and all(met)


def go_through(sizes: tuple[int, ...], resize: Resize, folder: Path) -> None:
    for size in sizes:
        resize(size)
        wait_for(f"size {size}", partial(has_settled, folder, size))


def measure_pauses(methods: dict[str, Method], folder: Path, rounds: int) -> list[Costs]:
    costs = {name: Costs() for name in methods}
    for number in range(rounds):
        for name, method in methods.items():
            print(f"round {number + 1} of {rounds}: {name}", file=sys.stderr)
            scratch = Path(tempfile.mkdtemp(dir=folder))
            try:
                with method(scratch) as resize:
                    go_through((2, 3, 2), resize, scratch)
                    costs[name].add(read_steps(scratch))
            except TimeoutError as error:
                # On a busy machine torchrun's agents miss their heartbeats and restart for ever.
                print(f"{name}: round {number + 1} is left out: {error}")

    print(f"{'median pause, in s':24}{'2 to 3':>8}{'3 to 2':>8}{'both':>8}  steps lost")
    for name, cost in costs.items():
        pauses = (middle(cost.growing), middle(cost.shrinking), cost.pause)
        print(f"{name:24}{''.join(f'{pause:8.3f}' for pause in pauses)}{cost.steps_lost:12}")
    return list(costs.values())


def is_shorter(ours: Costs, others: list[Costs], target: int) -> bool:
    ratio = min(other.pause for other in others) / ours.pause
    print(f"The in-place pause is {ratio:.0f} times shorter than the next best. Target: {target}.")
    return all(other.pause >= target * ours.pause for other in others) and ours.steps_lost == 0


def compare_steps(
    client: ebbtide.Client, folder: Path, worker: list[str], numbers: list[int], target: float
) -> bool:
    """`numbers` are the width, the batch and the blocks."""
    command = [*worker, "overhead", str(folder), *map(str, numbers)]
    job = client.submit(command, gpus=2, resize="in-place", retries=0, environment=ENVIRONMENT)
    if client.wait(job.id).state != "succeeded":
        sys.exit(client.logs(job.id))
    times = json.loads((folder / "overhead.json").read_text())
    ours, plain, background = times["ebbtide"], times["plain"], times["background"]
    extra = median(a / b for a, b in zip(ours, plain, strict=True)) - 1
    print(
        f"A step takes {median(ours) * 1e3:.2f} ms, and a plain one {median(plain) * 1e3:.2f}. "
        f"Median of {len(ours)} pairs of blocks: {extra:+.2%}; "
        f"in all: {sum(ours) / sum(plain) - 1:+.2%}. "
        f"Background threads: {background:.2%} of a core. Target: {target:.0%}."
    )
    return bool(extra + background <= target)


def main() -> int:
    parser = argparse.ArgumentParser(description="Measures what resizing costs.")
    parser.add_argument("--only", choices=CHECKS, action="append")
    parser.add_argument("--rounds", type=int, default=3, help="of a growth and a shrink")
    parser.add_argument("--blocks", type=int, default=100, help="of steps of each kind")
    parser.add_argument("--width", type=int, default=512, help="of the network whose step is timed")
    parser.add_argument("--batch", type=int, default=1000, help="tune it for a step of 20 ms")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, manager(Path(name)) as client:
        place = client, Path(name)
        width, batch, blocks = options.width, options.batch, options.blocks
        checks = (
            partial(compare_pauses, *place, options.rounds),
            partial(compare_steps, *place, WORKER, [width, batch, blocks], 0.02),
            partial(compare_sharded_pauses, *place, options.rounds),
            partial(compare_steps, *place, SHARDED_WORKER, [width // 2, batch // 4, blocks], 0.03),
            partial(check_sharded_memory, *place),
        )
        wanted = options.only or CHECKS
        met = [check() for name, check in zip(CHECKS, checks, strict=True) if name in wanted]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
