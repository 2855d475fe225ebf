"""The dashboard in a real browser, and the metrics."""

import json
import socket
from urllib.parse import urlsplit

import pytest

from harness.dashboard import get, link, metrics, rows, stand_in, visible_text
from harness.waiting import wait_for


@pytest.fixture
def cluster(local):
    local.configure("[agent]\ncpu_slots = 4\n")
    local.start("up")
    local.wait_for_nodes(1)
    return local


def wait_for_manager(instance):
    wait_for("the manager", lambda: instance.ebbtide("status", check=False).returncode == 0)


def test_the_page_needs_a_token_shows_names_as_text_and_follows_a_resize(cluster, browser):
    name = "<script>window.broken = true</script>"
    job = cluster.submit(f"--name={name}", "--gpus=1", "--resize=restart", "--", "sleep", "1000")
    url, token = link(cluster)

    def shows_size(size):
        return any(row["Size"].startswith(f"{size} of") for row in rows(browser, "jobs"))

    browser.get(url.partition("#")[0])
    wait_for("a refusal", lambda: "needs a read-only token" in visible_text(browser))
    assert rows(browser, "jobs") == []

    browser.get(url)
    wait_for("the job to run", lambda: shows_size(1))
    assert rows(browser, "jobs")[0]["Name"] == name
    assert browser.execute_script("return [document.scripts.length, window.broken]") == [2, None]
    assert token not in browser.current_url
    # A CPU slot has no readings.
    slots = rows(browser, "gpus")
    assert [(slot["Utilisation"], slot["Power"][0]) for slot in slots] == [("unknown", "≈")] * 4

    browser.execute_script("window.neverReloaded = true")
    cluster.ebbtide("resize", job, "--gpus=3")
    wait_for("the resize to appear", lambda: shows_size(3))
    cluster.ebbtide("restrict", "--power=1W", "--from=1h", "--for=1h")
    wait_for("a warning", lambda: browser.find_element("id", "warnings").is_displayed())
    wait_for("its line", lambda: "restriction" in browser.find_element("id", "charts").text)
    assert browser.execute_script("return window.neverReloaded")
    # The refusal is logged too, but no error of a script or of the security policy may be.
    assert [entry for entry in browser.get_log("browser") if entry["source"] != "network"] == []

    cluster.ebbtide("token", "revoke", "dashboard")
    wait_for("a refusal", lambda: "needs a read-only token" in visible_text(browser))
    assert name not in visible_text(browser)


def test_only_a_viewers_token_opens_the_data_and_a_link_holds_no_other(cluster):
    url, token = link(cluster)
    admin = (cluster.state_dir / "admin.token").read_text().strip()
    assert urlsplit(url).hostname == "127.0.0.1"
    for path in ("/overview", "/metrics"):
        answers = [get(url, path, tried)[0] for tried in (None, "wrong", admin, token)]
        assert answers == [401, 401, 403, 200]
    assert token not in cluster.output()

    cluster.ebbtide("token", "issue", "guest", "--role=viewer", "--out=guest.token")
    _, guest = link(cluster, "--token-file=guest.token")
    own = (cluster.home / "guest.token").read_text().strip()
    assert guest != own
    (cluster.home / "link.token").write_text(guest)
    assert "wrong" in cluster.ebbtide("--token-file=link.token", "status", check=False).stderr

    def accepted():
        return [it for it in (token, renewed, guest, own) if get(url, "/metrics", it)[0] == 200]

    cluster.ebbtide("token", "revoke", "dashboard")
    _, renewed = link(cluster)
    assert accepted() == [renewed, guest, own]
    cluster.ebbtide("token", "revoke", "guest")
    assert accepted() == [renewed]


@pytest.mark.parametrize("ending", ["down", "crash"])
def test_a_page_outlasts_its_manager_and_gives_the_ports_next_user_nothing(local, browser, ending):
    manager = local.start("manager")
    wait_for_manager(local)
    local.ebbtide("token", "issue", "guest", "--role=viewer", "--out=guest.token")
    url, token = link(local)
    # A link that was put together by hand holds a lasting token.
    browser.get(url.replace(token, (local.home / "guest.token").read_text().strip()))
    stored = "return Object.values({...sessionStorage, ...localStorage})"
    guest = link(local, "--token-file=guest.token")[1]
    wait_for("the page to change its token", lambda: browser.execute_script(stored) == [guest])

    local.ebbtide("down") if ending == "down" else manager.kill()
    manager.wait()
    with stand_in(url) as received:
        wait_for("the page to call twice", lambda: len(received) >= 2)
    assert set(received) == {guest}

    local.start("manager")
    wait_for_manager(local)
    assert urlsplit(link(local)[0]).netloc == urlsplit(url).netloc
    for path in ("/overview", "/metrics", "/tokens"):
        assert [get(url, path, tried)[0] for tried in (guest, token)] == [401, 401]
    local.ebbtide("restrict", "--gpus=3", "--for=1h")
    wait_for("the page to recover", lambda: "restricted to 3" in visible_text(browser))
    assert not browser.find_element("id", "trouble").is_displayed()


def test_the_metrics_parse_and_leave_out_what_is_unknown(cluster):
    cluster.ebbtide("restrict", "--gpus=3", "--for=1h")
    cluster.submit("--gpus=2", "--", "sleep", "1000")
    url, token = link(cluster)

    def scrape():
        values = metrics(url, token)
        return values["ebbtide_jobs running"] == 1 and values

    shown = wait_for("a running job in the metrics", scrape)
    assert (shown["ebbtide_gpus"], shown["ebbtide_gpus_in_use"]) == (4, 2)
    assert shown["ebbtide_limit_gpus"] == 3
    assert shown["ebbtide_events_total job_submitted"] == shown["ebbtide_nodes up"] == 1
    assert not {"ebbtide_measured_watts", "ebbtide_limit_watts"} & shown.keys()


def test_each_jobs_energy_is_what_the_report_says(cluster):
    jobs = [cluster.submit(f"--gpus={size}", "--", "sleep", "6") for size in (1, 3)]
    for job in jobs:
        cluster.wait_for_success(job)
    url, token = link(cluster)

    def agree():
        reported = {job["id"]: job["kwh"] for job in cluster.json("report")["jobs"]}
        shown = json.loads(get(url, "/overview", token)[1])["jobs"]["rows"]
        shown = {row["id"]: row["spending"]["kwh"] for row in shown}
        return all(shown.values()) and shown == pytest.approx(reported)

    wait_for("the dashboard and the report to agree", agree)


def test_a_taken_port_is_a_warning_and_jobs_run_all_the_same(local):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        local.configure(f"[dashboard]\nlisten = '127.0.0.1:{taken.getsockname()[1]}'\n")
        local.start("up")
        local.wait_for_nodes(1)
        local.wait_for_success(local.submit("--", "true"))
        assert "dashboard.listen" in local.ebbtide("dashboard", check=False).stderr
        assert any("dashboard.listen" in warning for warning in local.json("status")["warnings"])
