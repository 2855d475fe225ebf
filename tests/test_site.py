"""Several accounts under one limit, on this machine, with simulated GPUs."""

import os
import tempfile
import time
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness.needs import require
from harness.site import BUSY_WATTS, IDLE_WATTS, Account, Site, never_more_than, workers
from harness.waiting import wait_for


def month_in(minutes):
    return (datetime.now(UTC) + timedelta(minutes=minutes)).month


@pytest.fixture
def make_accounts(programs):
    """Returns a site whose service runs, and that many accounts that have yet to join."""
    require(os.geteuid() == 0, "acting as several users needs root")
    # A site's report covers one month.
    wait_for("a month with time left", lambda: month_in(0) == month_in(5), timeout_s=360)
    with ExitStack() as stack:
        parent = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        parent.chmod(0o1777)

        def make(count):
            staff, *accounts = (
                stack.enter_context(closing(Account(parent, programs, number)))
                for number in range(count + 1)
            )
            site = Site(staff, parent / "centre")
            site.service = staff.start("site", "serve", site.folder, "--metrics=site.prom")
            return site, accounts

        yield make


def test_a_loan_is_no_ground_for_a_promise_and_no_account_can_harm_another(make_accounts):
    site, (alice, bob, carol) = make_accounts(3)
    site.restrict("gpus = 4")
    site.drop("site.toml", f"[weights]\n{bob.name} = 1\n")

    def sizes():
        return [workers(site.folder.parent)[it.uid] for it in (alice, bob)]

    with never_more_than(4, lambda: sum(sizes())):
        alice.join(site.folder)
        alice.wait_for_nodes(1)
        alice.train("--name=secret-name")
        wait_for("a loan of the absent account's share", lambda: sizes() == [4, 0])
        short = ["--gpus=4", "--duration=2m", "--deadline=8m"]
        assert "deadline" in alice.train(*short, check=False).stderr
        assert len(alice.json("jobs")) == 1

        bob.join(site.folder)
        bob.wait_for_nodes(1)
        bob.train()
        wait_for("the loan to come back", lambda: sizes() == [2, 2])

        for hidden in ("instances", "shares", "record", "meter"):
            assert "denied" in carol.run("ls", site.folder / hidden, check=False).stderr
        files = [path for path in site.folder.rglob("*.json*") if path.is_file()]
        assert not [path for path in files if "secret-name" in path.read_text()]
        [genuine] = [it for it in files if it.name == "report.json" and it.stat().st_uid == bob.uid]
        own = site.folder / "instances" / ("c" * 64)
        carol.run("mkdir", own)
        for make, refusal in [
            (["mkfifo"], "it is not a plain file"),
            (["ln", "-s", genuine], "it is a link"),
            (["truncate", "--size=1T"], "it is larger than"),
            (["cp", "/etc/os-release"], "it is malformed"),
        ]:
            carol.run("rm", "-f", own / "report.json")
            carol.run(*make, own / "report.json")
            site.wait_for_warning(f"a report from {carol.name} is refused: {refusal}")
        site.wait_for("draw", "gpus", {alice.name: 2, bob.name: 2})
        site.wait_for("demand", "gpus", {alice.name: 4, bob.name: 4})

    def shed():
        families = text_string_to_metric_families((site.staff.home / "site.prom").read_text())
        samples = next(it.samples for it in families if it.name == "ebbtide_site_shed")
        wanted = {"account": bob.name, "minutes": "1", "kind": "gpus"}
        return [it.value for it in samples if it.labels == wanted]

    wait_for("the metrics", lambda: shed() == [2])

    site.service.kill()
    site.restrict("gpus = 2")
    wait_for("a cut without the service", lambda: sizes() == [1, 1])
    site.staff.start("site", "serve", site.folder)
    bob.ebbtide("down")
    wait_for("the share of one that has ended", lambda: sizes() == [2, 0])

    bob.manager.wait()
    own = bob.json("report")
    [stated] = [it for it in site.report()["accounts"] if it["account"] == bob.name]
    assert stated["total"]["kwh"] == pytest.approx(own["total"]["kwh"])
    assert stated["node_hours"] == pytest.approx(own["node_hours"]["held"])
    first, cut = site.report()["restrictions"]
    assert (first["limit"], first["peak"], first["seconds_above"], cut["limit"]) == (4, 4, 0, 2)
    assert bob.name in site.staff.ebbtide("site", "report", site.folder, "--html=page.html").stdout
    assert "<svg" in (site.staff.home / "page.html").read_text()


def test_the_rest_of_the_centre_is_taken_off_a_limit_on_whole_nodes(make_accounts):
    site, [alice] = make_accounts(1)
    site.drop("defaults.toml", "[gpus.v100]\nhost_watts = 1000\n")
    site.restrict("site_power = '10kW'")
    alice.join(site.folder)
    alice.wait_for_nodes(1)
    alice.train()
    site.wait_for("draw", "site_power", {alice.name: 1000 + 4 * BUSY_WATTS})

    # Times are read to the second, and no reading may begin before the job did.
    now = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=1)
    rows = [f"{(now + timedelta(seconds=it)).isoformat()},10.2\n" for it in range(1, 3)]
    # Any sooner, and the job would shrink for the first reading within the time of the second.
    wait_for("the readings' end", lambda: datetime.now(UTC) > now + timedelta(seconds=2))
    site.drop("meter/main.csv", "time,kW\n" + "".join(rows))
    site.wait_for("draw", "site_power", {alice.name: 1000 + 2 * BUSY_WATTS + 2 * IDLE_WATTS})
    assert site.status()["other_watts"] == pytest.approx(10_200 - 1000 - 4 * BUSY_WATTS, abs=1)
    report = site.report()
    assert report["meter"]["kwh"] == pytest.approx(10.2 * 2 / 3600)
    assert "The meter was above the 10000 W of limit.toml in 2 s of readings." in report["notes"]

    other = site.status()["other_watts"]
    (site.folder / "meter/main.csv").unlink()
    site.wait_for_warning(f"meter/ has no readings, so the other load stays {other} W")


@pytest.mark.full
def test_twenty_accounts_meet_a_sudden_cut_and_use_what_is_left(make_accounts):
    site, accounts = make_accounts(20)

    def watts():
        busy = workers(site.folder.parent).total()
        return 4 * len(accounts) * IDLE_WATTS + busy * (BUSY_WATTS - IDLE_WATTS)

    for account in accounts:
        account.join(site.folder)
    for account in accounts:
        account.wait_for_nodes(1)
        account.train()
    site.wait_for("draw", "power", {account.name: 4 * BUSY_WATTS for account in accounts})

    limit = int(watts() * 0.6)
    site.restrict(f"power = '{limit}W'")
    cut = time.monotonic()
    wait_for("the draw to fall", lambda: watts() <= limit)
    met = time.monotonic()

    def is_used():
        draw = watts()
        assert draw <= limit
        return draw >= 0.9 * limit

    wait_for("the limit to be used", is_used)
    used = time.monotonic()
    wait_for("a minute to pass", lambda: is_used() and time.monotonic() > cut + 60)
    print(f"{limit} W were met after {met - cut:.1f} s and 90% used after {used - cut:.1f} s")
    print(f"after {time.monotonic() - cut:.0f} s, {watts() / limit:.1%} were in use")
    assert all(account.json("jobs")[0]["failures"] == 0 for account in accounts)
    [proof] = site.report()["restrictions"]
    assert (proof["limit"], proof["draw"][-1][1]) == (limit, watts())
    # The record may begin with a sample from before the jobs started.
    rose = next(at for at, draw in proof["draw"] if draw > limit)
    before = (datetime.fromisoformat(rose) - datetime.fromisoformat(proof["start"])).total_seconds()
    assert before + proof["seconds_above"] == pytest.approx(proof["seconds_to_comply"])
    print(site.staff.ebbtide("site", "report", site.folder).stdout)
