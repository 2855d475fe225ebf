"""Pools, a manager on a CPU node, and what Slurm knows of the leases."""

import json

from harness.waiting import wait_for

FOLLOW_THE_PRICE = """
[signals]
folder = "signals"
[budget]
planned = false
steps = [{ above = 150, gpus = 0 }]
"""


def pool(name="v100", **keys):
    keys = {
        "name": name,
        "partition": "gpu",
        "gpu_type": "v100",
        "gpus": 2,
        "time_limit": "1h",
        "most_nodes": 2,
        "queue_wait": "10s",
        "linger": "2s",
    } | keys
    return "[[pools]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())


def manager_arguments(minutes=300):
    return ["--partition=cpu", f"--time={minutes}", "--wrap=exec ebbtide up"]


def successor(minutes=300):
    return f"[successor]\nsbatch_args = {json.dumps(manager_arguments(minutes))}\n"


def start_manager(site, config, minutes=300):
    site.configure(config)
    submitted = site.run("sbatch", "--parsable", *manager_arguments(minutes))
    site.allocation = next(word for word in submitted.stdout.split() if word.isdigit())
    site.wait_for_nodes(1)


def slurm_jobs(site, *fields, of="v100"):
    """Each of a pool's Slurm jobs so far, oldest first, as its fields of `squeue --format`."""
    options = ["--me", "--states=all", "--noheader", "--sort=i", f"--format=%j|{'|'.join(fields)}"]
    rows = (line.split("|") for line in site.run("/usr/bin/squeue", *options).stdout.splitlines())
    return [tuple(rest) for name, *rest in rows if name.endswith(f"-{of}")]


def wait_for_states(site, *states, of="v100"):
    expected = [(state,) for state in states]
    wait_for(f"leases {states}", lambda: slurm_jobs(site, "%T", of=of) == expected, interval_s=1)


def wait_for_lease(site, what, holds):
    """The first lease in `status` of which `holds` is true."""

    def probe():
        listed = site.ebbtide("--json", "status", check=False).stdout or '{"leases": []}'
        return next(filter(holds, json.loads(listed)["leases"]), None)

    return wait_for(what, probe, interval_s=0.5)


def wait_for_warning(site, words):
    def probe():
        return next((text for text in site.json("status")["warnings"] if words in text), None)

    return wait_for(f"a warning with {words!r}", probe, interval_s=0.5)


def wait_for_reason(site, job, words):
    wait_for(
        f"a reason with {words!r}",
        lambda: words in site.json("explain", job)["reason"],
        interval_s=0.5,
    )


def occupy(site, *nodes, minutes=60):
    """Has another user's jobs hold these nodes, and returns their ids."""
    options = f"--parsable -p gpu --gres=gpu:2 -t {minutes} --wrap 'sleep 9999'"
    jobs = [site.testbed.shell(f"sbatch -w {node} {options}", "bob").strip() for node in nodes]
    wait_for("the nodes to be busy", lambda: not site.testbed.shell("squeue -h -u bob -t PD"))
    return jobs


def keep_queue_busy(site, jobs, seconds, options=""):
    """Another user's jobs, each of which submits its replacement."""
    script = f"#!/bin/sh\n#SBATCH -p gpu --gres=gpu:2 -t 1 -o /dev/null {options}\n"
    script += f"sleep {seconds}\nsbatch ~/again.sh\n"
    (site.testbed.folder / "home/bob/again.sh").write_text(script)
    site.testbed.shell("sbatch again.sh\n" * jobs, "bob")


def assert_gpu_hours_agree_with_sacct(site):
    """Call it once every lease has ended."""
    wait_for(
        "the leases to be settled",
        lambda: (
            not [
                lease
                for lease in site.json("status")["leases"]
                if lease["pool"] and lease["state"] in ("PENDING", "RUNNING", "COMPLETING")
            ]
        ),
        interval_s=1,
    )

    def billed():
        fields = "--format=State,ElapsedRaw,AllocTRES"
        rows = site.run("sacct", "--allocations", "--noheader", "--parsable2", fields).stdout
        rows = [row.split("|") for row in rows.splitlines() if "gres/gpu=" in row]
        gpus = (int(tres.split("gres/gpu=")[1].split(",")[0]) for *_, tres in rows)
        total = sum(int(row[1]) * count for row, count in zip(rows, gpus, strict=True))
        return all(state != "RUNNING" for state, *_ in rows) and total

    theirs = wait_for("sacct to know the ends", billed, interval_s=1)
    ours = site.json("report")["total"]["gpu_hours"] * 3600
    print(f"GPU seconds: {ours:.1f} in the report, {theirs} in sacct")
    assert abs(ours - theirs) <= 0.05 * theirs


class Saver:
    """A job that notes each start, and each stop at which it could save."""

    def __init__(self, site, *options):
        self.site = site
        script = site.programs / "tests/scripts/saves-when-stopped"
        self.id = site.submit("--resize=restart", *options, "--", script)

    def count(self, what):
        file = self.site.home / what
        return len(file.read_text().split()) if file.exists() else 0

    def wait_until(self, what, times):
        wait_for(f"it had {what} {times} times", lambda: self.count(what) >= times)
