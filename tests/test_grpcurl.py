"""The API, called by a client that knows only what reflection tells it."""

import re
import shutil
from pathlib import Path

from harness.needs import require

API_PAGE = Path(__file__).parents[1] / "docs/api.md"


def test_grpcurl_lists_the_api_and_resizes_a_job_as_the_docs_say(local):
    grpcurl = shutil.which("grpcurl")
    require(grpcurl, "this needs grpcurl")
    local.environment["PATH"] += f":{Path(grpcurl).parent}"
    local.configure("[agent]\ncpu_slots = 4\n")
    local.start("up")
    local.wait_for_nodes(1)
    job = local.submit("--gpus=1", "--resize=restart", "--", "sleep", "1000")
    commands = re.search(r"```sh\n(.*?grpcurl.*?)```", API_PAGE.read_text(), re.DOTALL)[1]
    listed = local.run("bash", "-ec", commands).stdout.split()
    assert {"ebbtide.v1.Agents", "ebbtide.v1.Control", "ebbtide.v1.Training"} <= set(listed)
    local.wait_for_job(job, "it grew", lambda job: job["size"] >= 2)
