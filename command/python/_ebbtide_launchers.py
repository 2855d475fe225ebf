"""Has torchrun and `accelerate launch` start the ranks that Ebbtide gave this worker.

Each launcher reads its own options and config files, and so works out the command and its
environment. Only its last step, the starting of processes, is replaced.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False  # Importing `typing` would slow every start.
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import Any

# Names and values of torchrun's variables for the worker's first rank, and how many ranks it has.
_RANKS = "EBBTIDE_RANKS"


def install() -> None:
    if _RANKS in os.environ:
        sys.meta_path.insert(0, _Patcher())


class _Patcher:
    """Patches a launcher's module when it is imported, since importing it here takes seconds."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        patch = _PATCHES.get(name)
        spec: Any = patch and PathFinder.find_spec(name, path)
        if not (patch and spec):
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: Any) -> None:
            execute(module)
            patch(module)

        spec.loader.exec_module = execute_and_patch
        return spec  # type: ignore[no-any-return]


def _patch_torchrun(module: Any) -> None:
    """This also covers torch.distributed.launch, and accelerate on several GPUs."""
    launch_agent = module.launch_agent

    def launch(config: Any, entrypoint: Any, args: list[str], *more: Any, **named: Any) -> Any:
        if getattr(entrypoint, "__name__", None) == "run_script_path":
            entrypoint = sys.executable
        if not isinstance(entrypoint, str):
            return launch_agent(config, entrypoint, args, *more, **named)
        _run_ranks([entrypoint, *args], {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", **os.environ})
        return {}

    module.launch_agent = launch


def _patch_accelerate(module: Any) -> None:
    """For where accelerate would start one process without torchrun, as it does on CPUs."""
    prepare = module.prepare_simple_launcher_cmd_env

    def launch(args: Any) -> None:
        args.mpirun_hostfile, args.num_machines = None, 1
        _run_ranks(*prepare(args))
        sys.exit(0)

    module.prepare_simple_launcher_cmd_env = launch


_PATCHES = {
    "torch.distributed.launcher.api": _patch_torchrun,
    "accelerate.utils.launch": _patch_accelerate,
}


def _run_ranks(command: Sequence[str], environment: Mapping[str, str]) -> None:
    """Returns if all succeed. Otherwise it exits as the first that failed did."""
    import signal
    import subprocess
    import time

    first = dict(pair.split("=", 1) for pair in os.environ[_RANKS].split())
    offsets = range(int(first.pop("COUNT")))
    # `srun` has started a launcher for each rank.
    if task := os.environ.get("EBBTIDE_TASK"):
        offsets = offsets[int(task) : int(task) + 1]
    ranks: list[subprocess.Popen[bytes]] = []
    signals: list[int] = []

    def pass_on(number: int, _: object) -> None:
        signals.append(number)
        for rank in ranks:
            rank.send_signal(number)

    stop = signal.Signals["SIG" + os.environ.get("EBBTIDE_STOP_SIGNAL", "TERM")]
    for number in {stop, signal.SIGTERM, signal.SIGINT} - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, pass_on)
    for offset in offsets:
        own = {name: str(int(first[name]) + offset) for name in ("RANK", "LOCAL_RANK")}
        own.update(ROLE_RANK=own["RANK"], ROLE_WORLD_SIZE=first["WORLD_SIZE"])
        variables = {**environment, **first, **own}
        del variables[_RANKS]
        argv = [word.replace("${local_rank}", own["LOCAL_RANK"]) for word in command]
        ranks.append(subprocess.Popen(argv, env=variables))
    if signals:
        pass_on(signals[0], None)

    while True:
        codes = [rank.poll() for rank in ranks]
        failure = next((code for code in codes if code), 0)
        # After a stop signal each may take its time to save, however the others have ended.
        if None not in codes or (failure and not signals):
            break
        time.sleep(0.1)
    for rank in ranks:
        rank.kill()
    # A pause must not look like success to the shell that waits.
    if code := failure or (signals and -signals[0]):
        sys.exit(code if code > 0 else 128 - code)
