"""One file gives the same results through `ebbtide submit` as through sbatch."""

import shutil

import pytest

from harness.waiting import wait_for

pytestmark = pytest.mark.slurm

SWEEP = """#!/bin/bash
#SBATCH --job-name=sweep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --time=00:20:00
#SBATCH --array=0-1
#SBATCH --output=logs/%x-%A_%a.out
#SBATCH --mail-type=NONE

rates=(0.1 0.01)
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes=2 --nproc_per_node=1 --rdzv_backend=c10d --rdzv_id="$SLURM_JOB_ID" \\
    --rdzv_endpoint="$head:$((29500 + SLURM_ARRAY_TASK_ID))" \\
    ranks.py "${rates[$SLURM_ARRAY_TASK_ID]}" of "$SLURM_ARRAY_TASK_COUNT"
"""
SUMMARY = "grep -r ^rank logs | sort"


@pytest.fixture
def user(site):
    # The user may see this Python under another path than the one in torchrun's first line.
    site.wrap("torchrun", f'exec {site.python} {site.python.parent}/torchrun "$@"')
    shutil.copy(site.programs / "tests/scripts/ranks.py", site.home)
    (site.home / "sweep.sbatch").write_text(SWEEP)
    site.run("mkdir", "logs")
    return site


def expected(array):
    return "".join(
        f"logs/sweep-{array}_{index}.out:rank {rank}/2 local 0 sum 1 {rate} of 2\n"
        for index, rate in enumerate(["0.1", "0.01"])
        for rank in range(2)
    )


def test_a_sweep_with_torchrun_runs_unchanged_and_a_summary_follows(user):
    user.sbatch("--gpus-per-node=1", nodes=2)
    answer = user.ebbtide("submit", "--retries=0", "sweep.sbatch")
    assert "ignored in sweep.sbatch: --mail-type=NONE" in answer.stderr
    summary = user.submit("--after=sweep", "--", "sh", "-c", SUMMARY)
    user.wait_for_success(summary)
    assert user.logs(summary) == expected(1)


@pytest.mark.full
def test_sbatch_gives_the_same(user):
    array = user.run("sbatch", "--parsable", "sweep.sbatch").stdout.strip()
    wait_for("the array to end", lambda: not user.run("squeue", "-h").stdout, interval_s=1)
    assert user.run("sh", "-c", SUMMARY).stdout == expected(array)
