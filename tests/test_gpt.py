"""The GPT examples, in float64, against runs that were never resized."""

import difflib
from pathlib import Path

import pytest

from harness.training import Example

ARGUMENTS = ["--steps=200", "--float64"]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


@pytest.fixture
def cluster(local):
    local.configure("[agent]\ncpu_slots = 3\n")
    local.start("up")
    local.wait_for_nodes(1)
    return local


def test_at_most_ten_lines_make_the_plain_script_malleable():
    folder = Path(__file__).parents[1] / "examples/gpt"
    plain, ours = ((folder / name).read_text().split("\n") for name in ("train_ddp.py", "train.py"))
    added = [line for line in difflib.ndiff(plain, ours) if line[0] == "+" and line[2:]]
    assert 0 < len(added) <= 10


@pytest.mark.full
def test_padded_sequences_end_as_under_plain_ddp_through_3_2_0_and_3_workers(cluster):
    options = ["--gpus=3..3", "--resize=in-place", "--stop-grace=5m"]
    gpt = Example(cluster, ["examples/gpt/train.py", *ARGUMENTS], *options, name="gpt", step_s=2)
    gpt.wait_to_train_on(3)
    gpt.resize(2)
    gpt.pause()
    gpt.resize(3)
    plain = (*TORCHRUN, "examples/gpt/train_ddp.py", *ARGUMENTS)
    assert gpt.finish(1e-8, like=plain)["failures"] == 0
