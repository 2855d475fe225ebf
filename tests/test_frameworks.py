"""The Lightning and Trainer examples on Slurm, resized by restarts."""

import re
import subprocess

import pytest

pytestmark = [pytest.mark.slurm, pytest.mark.full]


def shrink_and_grow(site, *command, steps, sizes):
    """Checks that each size carries on from the step at which the one before it stopped."""
    options = [f"--gpus={sizes[0]}", "--resize=restart", "--stop-grace=5m", "--retries=0"]
    job_id = site.submit(*options, "--", site.python, *command, f"--steps={steps}")

    def starts():
        found = re.findall(r"ebbtide: size (\d+) from step (\d+)", site.logs(job_id))
        return sorted((int(step), int(size)) for size, step in found)

    for done, size in enumerate(sizes):
        site.ebbtide("resize", job_id, f"--gpus={size}")
        site.wait_for_job(job_id, f"it began at size {size}", lambda _, n=done: len(starts()) > n)
    job = site.wait_for_success(job_id)
    logs = site.logs(job_id)
    stops = sorted(map(int, re.findall(r"ebbtide: saved step (\d+)", logs)))
    assert starts() == list(zip([0, *stops], sizes, strict=True))
    assert f"finished {steps} steps" in logs
    assert (job["step"], job["total_steps"], job["failures"]) == (steps, steps, 0)
    return logs


def test_the_lightning_example_survives_a_shrink_and_a_growth(site):
    site.sbatch("--gpus-per-node=2", nodes=2)
    example = [site.programs / "examples/digits_lightning.py", "--step-delay=0.3"]
    # Three workers are two on one node and one on the other.
    logs = shrink_and_grow(site, *example, steps=200, sizes=[2, 1, 3])
    assert float(re.search(r"accuracy (\S+)", logs)[1]) > 0.8


def test_the_trainer_example_survives_a_shrink_and_a_growth(site):
    from huggingface_hub import snapshot_download

    # The testbed's nodes reach no network.
    model = site.programs / "distilgpt2"
    needed = ["config.json", "model.safetensors", "tokenizer*.json", "merges.txt", "vocab.json"]
    snapshot_download("distilbert/distilgpt2", local_dir=model, allow_patterns=needed)
    subprocess.run(["chmod", "-R", "a+rX", model], check=True)

    site.sbatch("--gpus-per-node=1", nodes=2)
    example = [site.programs / "examples/finetune_gpt2.py", f"--model={model}", "--length=16"]
    shrink_and_grow(site, *example, steps=30, sizes=[2, 1, 2])
