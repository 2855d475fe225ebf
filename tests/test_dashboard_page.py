"""What the dashboard's and the report's pages show in a real browser."""

import json
import re
import signal
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest
from selenium.webdriver import Keys

import ebbtide
from harness import prices
from harness.dashboard import get, link, metrics, rows, visible_text
from harness.waiting import wait_for

SWEEP = "imagenet-resnet50-cosine-warmup-mixup-augmented-sweep-learning-rate-0.001-seed-"
# Keeps the texts that each chart last drew on its canvas.
RECORD_LABELS = """
    const { fillText, clearRect } = CanvasRenderingContext2D.prototype;
    Object.assign(CanvasRenderingContext2D.prototype, {
        clearRect(...all) { this.canvas.texts = []; clearRect.apply(this, all); },
        fillText(...all) { this.canvas.texts?.push(String(all[0])); fillText.apply(this, all); },
    });
"""
# Moves every time in the manager's answers `by` so many seconds.
MOVE_TIMES = """
    Response.prototype.json = async function () {
        const move = (_, it) => (typeof it === "number" && it > 1e9 ? it + by : it);
        return JSON.parse(await this.text(), move);
    };
"""
# The elements that reach past the screen's edge, or past that of the box that scrolls them.
CUT_OFF = """
    return [...document.querySelectorAll(arguments[0])].filter((it) => {
        const { left, right, width } = it.getBoundingClientRect();
        const frame = it.closest(".scroll, .scroller") ?? document.documentElement;
        const edge = Math.min(frame.getBoundingClientRect().right, screen.width);
        return width > 0 && (left < 0 || right > edge + 1);
    }).map((it) => it.textContent);
"""
# WCAG's contrast ratio of each kind of tag, on a card and on the page.
CONTRASTS = """
    const paint = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
    const luminance = (...colours) => {
        for (paint.fillStyle of colours) paint.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...paint.getImageData(0, 0, 1, 1).data].map((it) => it / 255)
            .map((it) => (it <= 0.04045 ? it / 12.92 : ((it + 0.055) / 1.055) ** 2.4));
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    return ["section", "body"].flatMap((under) => arguments[0].map((kind) => {
        const parent = document.querySelector(under);
        const tag = parent.appendChild(document.createElement("span"));
        tag.className = `tag ${kind}`;
        const { color, backgroundColor } = getComputedStyle(tag);
        const ground = luminance(getComputedStyle(parent).backgroundColor, backgroundColor);
        const ratio = luminance(color) / ground;
        tag.remove();
        return Math.max(ratio, 1 / ratio);
    }));
"""


def start(instance, *gpus):
    """A manager with prices from six hours ago on, and an agent for each of `gpus`."""
    instance.configure("[agent]\nreport_interval = '500ms'\n[budget]\nplanned = false\n")
    manager = instance.start("manager")
    agents = [
        instance.start("agent", f"--node=n{n}", f"--simulate={it}") for n, it in enumerate(gpus)
    ]
    instance.wait_for_nodes(len(gpus))
    first = datetime.now(UTC).replace(minute=0, second=0) - timedelta(hours=6)
    (instance.home / "prices.csv").write_text(prices.hourly(first, [40, 55, 90, 70] * 9))
    instance.ebbtide("signal", "add", "prices.csv")
    return manager, *agents


def overview(instance):
    url, token = link(instance)
    return json.loads(get(url, "/overview", token)[1])


def names(browser):
    return [row["Name"] for row in rows(browser, "jobs")]


def before_each_page(browser, script):
    browser.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": f"{{{script}}}"})


def be_a_phone(browser):
    phone = {"width": 390, "height": 844, "deviceScaleFactor": 2, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone | {"screenWidth": 390})


def read_chart(browser, title, *keys):
    """The chart's text after some keys."""
    chart = browser.find_element("css selector", f'.chart[aria-label^="Chart: {title}"]')
    chart.send_keys(*keys)
    return " ".join(chart.text.split())


def test_the_charts_past_outlasts_a_restart_with_a_gap(local, browser):
    manager, agent = start(local, "v100:2")
    job = local.submit("--name=before", "--gpus=2", "--", "sleep", "8")
    local.wait_for_success(job)
    # It stores a sample, which would otherwise follow the job's end only after some seconds.
    local.ebbtide("report")
    local.ebbtide("down")
    manager.wait()
    agent.wait()
    stopped = datetime.now(UTC).timestamp()
    start(local, "v100:2")

    # No page was open before the restart.
    shown = overview(local)
    past = [step for step in shown["timeline"]["in_use"] if step[0] < stopped]
    assert [gpus for _, gpus in past][-3:] == [2, 0, None]
    assert shown["timeline"]["in_use"][len(past)][0] > stopped

    browser.get(link(local)[0].replace("/#", "/?hours=0.25#"))
    wait_for("the job", lambda: names(browser) == ["before"])
    read = []
    # The job ran for about a hundredth of the time shown.
    over = browser.find_element("css selector", ".chart:last-child .u-over")
    for left in range(0, 120, 3):
        place = {"type": "mouseMoved", "x": over.rect["x"] + left, "y": over.rect["y"] + 5}
        browser.execute_cdp_cmd("Input.dispatchMouseEvent", place)
        read.append(browser.find_element("id", "charts").text)
    assert any("size 2" in text and "published" in text for text in read)


@pytest.mark.full
def test_a_dead_nodes_last_watts_are_not_shown_as_measured(local):
    _, _, doomed = start(local, "v100:1", "v100:1")
    url, token = link(local)

    def watts():
        shown = metrics(url, token)
        return shown["ebbtide_measured_watts"], shown["ebbtide_nodes silent"]

    both, _ = watts()
    doomed.kill()
    wait_for("its silence", lambda: watts()[1])
    # One answer reads the watts before the nodes, so it may be from both sides of that moment.
    measured, _ = watts()
    assert measured == pytest.approx(both / 2)
    assert overview(local)["timeline"]["measured_watts"][-2][1] == pytest.approx(both / 2)


def test_the_power_is_zero_and_not_unknown_while_no_node_is_held(local, browser):
    local.start("manager")
    wait_for("the manager", lambda: local.ebbtide("dashboard", check=False).returncode == 0)
    browser.get(link(local)[0])
    tiles = browser.find_element("id", "tiles")
    wait_for("the tiles", lambda: "Jobs" in tiles.text.title())
    assert "power 0 w" in " ".join(tiles.text.lower().split())


def test_all_jobs_are_searched_and_a_reload_keeps_the_choices(local, browser):
    start(local, "v100:1")
    long = local.submit("--name=long", "--", "sleep", "9999")
    with ebbtide.Client(local.state_dir) as client:
        for name in ["Übung [a*b] früh", *(f"sweep-{n}" for n in range(120))]:
            client.cancel(client.submit(["true"], name=name).id)
    local.ebbtide("cancel", long)
    browser.get(link(local)[0])
    wait_for("its end", lambda: [it["State"] for it in rows(browser, "jobs")[:1]] == ["cancelled"])
    assert names(browser)[:2] == ["long", "sweep-119"]

    def search(words, count):
        field = browser.find_element("css selector", "#jobs input")
        field.send_keys(Keys.CONTROL, "a", Keys.NULL, words)
        counted = browser.find_element("css selector", "#jobs .count")
        wait_for(f"{count} for {words}", lambda: counted.text == count)

    search("cancelled FRÜH übung [a*b]", "1")
    assert names(browser) == ["Übung [a*b] früh"]
    search("sweep*1", "none")
    search("CANCELLED sweep", "1\N{EN DASH}16 of 120")
    browser.find_element("css selector", "#jobs .next").click()
    browser.find_element("xpath", "//option[.='6 h']").click()
    wait_for("the next page", lambda: names(browser)[0] == "sweep-103")

    browser.refresh()
    wait_for("the same page", lambda: names(browser)[:1] == ["sweep-103"])
    fields = [browser.find_element("css selector", it) for it in ("#jobs input", "#span")]
    assert [field.get_property("value") for field in fields] == ["CANCELLED sweep", "0.25"]
    assert "token" not in browser.current_url


@pytest.mark.parametrize(
    ("zone", "present", "axis", "deadlines"),
    [
        (
            "America/New_York",
            "2026-10-31T23:30-04:00",
            "00:00|Sun, Nov 1|01:00 EDT|01:00 EST|02:00|03:00|04:00",
            ["Sun 01:30 EDT", "Sun 01:30 EST"],
        ),
        (
            "America/Santiago",
            "2026-09-05T22:30-04:00",
            "23:00|Sat, Sep 5|01:00|Sun, Sep 6|02:00|03:00|04:00|05:00",
            ["Sun 01:30", "Sun 02:30"],
        ),
    ],
    ids=["an hour is repeated", "midnight is skipped"],
)
def test_times_stay_plain_across_midnight_and_a_change_of_clocks(
    local, browser, zone, present, axis, deadlines
):
    start(local, "v100:2")
    for due in ("2h", "3h"):
        local.submit(f"--deadline={due}", "--duration=30m", "--", "sleep", "9999")
    browser.execute_cdp_cmd("Emulation.setTimezoneOverride", {"timezoneId": zone})
    browser.execute_cdp_cmd("Emulation.setLocaleOverride", {"locale": "en-US"})
    # So that the deadlines fall within the minute that is expected.
    submitted = datetime.fromisoformat(local.job(1)["submitted_at"]).timestamp()
    by = datetime.fromisoformat(present).timestamp() + 5 - submitted
    before_each_page(browser, f"const by = {by}; {MOVE_TIMES}{RECORD_LABELS}")
    browser.set_window_size(1000, 1000)
    browser.get(link(local)[0].replace("/#", "/?hours=6#"))
    wait_for("the jobs", lambda: len(names(browser)) == 2)
    assert [row["Deadline"].rpartition(" ")[0] for row in rows(browser, "jobs")] == deadlines
    drawn = "return document.querySelector('.chart:last-child canvas').texts.join('|')"
    assert browser.execute_script(drawn).startswith(f"{axis}|Job")


def test_a_phone_shows_each_job_whole_and_a_failed_one_says_where_to_look(local, browser):
    start(local, "v100:2")
    failing = ["--deadline=5h", "--duration=1m", "--retries=0", "--", "false"]
    failed = local.submit(f"--name={SWEEP}1", *failing)
    local.wait_for_job(failed, "it failed", lambda job: job["state"] == "failed")
    for seed in (2, 3):
        local.submit(f"--name={SWEEP}{seed}", "--gpus=2", "--duration=3h", "--", "sleep", "9999")
    be_a_phone(browser)
    browser.get(link(local)[0])
    wait_for("the jobs", lambda: names(browser) == [f"{SWEEP}{seed}" for seed in (2, 3, 1)])
    row = rows(browser, "jobs")[2]
    assert row["Deadline"].endswith("missed")
    assert row["Reason"].endswith(f"ebbtide logs {failed}")
    assert browser.execute_script(CUT_OFF, "td, .chart, #tiles div, input") == []
    # The lanes have no room for these names, and keep their ends.
    ends = """return [...document.querySelectorAll(".lanes bdi")].map((name) =>
        name.getBoundingClientRect().right - name.parentNode.getBoundingClientRect().right)"""
    assert browser.execute_script(ends) == pytest.approx([0, 0, 0], abs=1)


def test_a_phone_shows_the_reports_saving_and_its_whole_period(local, browser):
    scenario = local.programs / "examples/scenarios/deadlines/scenario.toml"
    local.ebbtide("simulate", scenario, "--compare", "--html=report.html")
    be_a_phone(browser)
    browser.get((local.home / "report.html").as_uri())
    assert "%" in browser.find_element("css selector", ".comparison td:last-child").text
    assert browser.execute_script(CUT_OFF, ".comparison td, figure > svg, svg text, path") == []
    for chart in browser.find_elements("css selector", ".ticks"):
        labels = [it.rect for it in chart.find_elements("tag name", "text") if it.is_displayed()]
        assert len(labels) >= 2
        assert all(a["x"] + a["width"] < b["x"] for a, b in pairwise(labels))


def test_a_frozen_manager_is_noticed_wherever_the_page_is_scrolled(local, browser):
    manager, _ = start(local, "v100:16")
    browser.set_window_size(1200, 500)
    browser.get(link(local)[0])
    wait_for("the GPUs", lambda: len(rows(browser, "gpus")) == 16)
    # Only the page's own notice, not the request's time limit, may end the wait.
    browser.execute_script("AbortSignal.timeout = () => new AbortController().signal")
    browser.execute_script("scrollTo(0, document.body.scrollHeight)")
    manager.send_signal(signal.SIGSTOP)
    notice = browser.find_element("id", "trouble")
    wait_for("the notice", lambda: "does not answer" in notice.text)
    place = "return [scrollY, arguments[0].getBoundingClientRect().top]"
    scrolled, top = browser.execute_script(place, notice)
    assert 0 <= top < 50 < scrolled
    manager.send_signal(signal.SIGCONT)
    wait_for("the notice to go", lambda: not notice.is_displayed())


@pytest.mark.full
def test_a_finished_demo_is_no_error(local, browser):
    demo = local.start("demo", "--day=20s")
    browser.get(wait_for("its link", lambda: re.search(r"http://\S+", local.output()))[0])
    assert demo.wait() == 0
    wait_for("the notice", lambda: "The replay has ended" in visible_text(browser))
    assert "language" in names(browser)
    alarms = browser.find_elements("css selector", ".alarm:not(.calm), .outdated")
    assert [it.text for it in alarms if it.is_displayed()] == []


def test_the_keyboard_reads_the_charts_and_tags_stand_out_in_both_themes(local, browser):
    start(local, "v100:2")
    local.submit("--gpus=2", "--duration=3h", "--", "sleep", "9999")
    browser.get(link(local)[0])
    wait_for("the job", lambda: [row["State"] for row in rows(browser, "jobs")] == ["running"])
    assert "planned 2" in read_chart(browser, "GPUs", Keys.ARROW_RIGHT)
    assert "size 2" in read_chart(browser, "Jobs", Keys.ARROW_RIGHT)
    assert "size 0" in read_chart(browser, "Jobs", Keys.END)

    kinds = ["queued", "running", "succeeded", "paused", "failed"]
    for theme in ("dark", "light"):
        features = [{"name": "prefers-color-scheme", "value": theme}]
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        assert min(browser.execute_script(CONTRASTS, kinds)) >= 4.5, theme
