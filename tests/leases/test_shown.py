"""Leases on the dashboard, in a real browser, and in the metrics."""

from datetime import datetime

import pytest

from harness.dashboard import link, metrics, rows, start_browser
from harness.leases import occupy, pool, slurm_jobs, start_manager, successor, wait_for_lease
from harness.waiting import wait_for

pytestmark = pytest.mark.slurm


def test_the_table_and_the_metrics_follow_a_lease_from_the_queue_to_its_end(centre, tmp_path):
    start_manager(centre, pool() + successor())
    others = occupy(centre, "n1", "n2", minutes=120)
    job = centre.submit("--gpus=2", "--", "sleep", "9999")
    url, token = link(centre)

    def row_once(what, holds, of="v100"):
        def probe():
            return [row for row in rows(browser, "leases") if row["Pool"] == of and holds(row)]

        return wait_for(what, probe)[0]

    def samples_once(what, holds):
        def probe():
            samples = {
                name: it for name, it in metrics(url, token).items() if slurm_id in name.split()
            }
            return holds(samples) and [samples]

        return wait_for(what, probe)[0]

    # The dashboard listens on the loopback of the manager's node.
    network = centre.testbed.network_of(centre.json("dashboard")["host"])
    with network, start_browser(tmp_path) as browser:
        browser.get(url)
        lease = wait_for_lease(
            centre, "an estimate", lambda it: it["pool"] and it["expected_start"]
        )
        [(slurm_id,)] = slurm_jobs(centre, "%A")
        row = row_once("the estimate", lambda row: row["Start"].startswith("≈"))
        assert browser.find_element("id", "leases").is_displayed()
        assert (row["Slurm job"], row["GPUs"], row["State"]) == (slurm_id, "2 v100", "pending")
        assert (row["Reason"], row["Billed"][0].isdigit()) == ("Resources", False)
        row_once("the successor", lambda row: row["Reason"] == "Dependency", of="successor")
        start = f"ebbtide_lease_expected_start_time_seconds {slurm_id}"
        samples = samples_once("the estimate", lambda samples: start in samples)
        assert samples[start] == datetime.fromisoformat(lease["expected_start"]).timestamp()
        assert samples[f"ebbtide_lease {slurm_id} v100 PENDING Resources"] == 1

        centre.testbed.shell(f"scancel {others[0]}")
        # It shows as running once its agent attaches, and has its nodes with Slurm's next listing.
        row = row_once("its start", lambda row: row["Nodes"] == "n1")
        assert (row["State"], row["Billed"][-2:], "≈" in row["Start"]) == ("running", " s", False)
        billed = f"ebbtide_lease_billed_seconds {slurm_id}"
        samples = samples_once("billed time", lambda samples: samples.get(billed))
        assert samples.keys() == {billed, f"ebbtide_lease {slurm_id} v100 RUNNING "}
        assert samples[billed] <= wait_for_lease(centre, "it", lambda it: it["pool"])["billed_s"]

        browser.find_element("css selector", "#leases input").send_keys("v100")
        wait_for("the filter", lambda: [row["Pool"] for row in rows(browser, "leases")] == ["v100"])
        centre.ebbtide("cancel", job)
        row_once("its end", lambda row: row["State"] == "completed")
        samples_once("its metrics to go", lambda samples: not samples)
        assert [it for it in browser.get_log("browser") if it["source"] != "network"] == []
