"""A real browser, and reading the dashboard and the metrics."""

import base64
import os
import shutil
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families
from selenium import webdriver

from harness.waiting import TIMEOUT_S

CHROMIUM_FLAGS = [
    "--headless",
    "--window-size=1400,1000",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# In one step, since an update may replace a row between two.
READ_TABLE = """
    const texts = (row) => [...row.cells].map((cell) => cell.textContent);
    const [head, ...rows] = [...document.querySelectorAll(`#${arguments[0]} tr`)].map(texts);
    return rows.map((row) => Object.fromEntries(row.map((text, i) => [head[i], text])));
"""


def start_browser(folder):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("this needs Chromium and its driver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    options.timeouts = {"script": int(TIMEOUT_S * 1000)}
    profile = f"--user-data-dir={folder}"
    for flag in [*CHROMIUM_FLAGS, profile, *(["--no-sandbox"] if os.geteuid() == 0 else [])]:
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


def save_page(browser, path):
    whole = browser.execute_cdp_cmd("Page.getLayoutMetrics", {})["cssContentSize"]
    options = {"captureBeyondViewport": True, "clip": whole | {"scale": 1}}
    shot = browser.execute_cdp_cmd("Page.captureScreenshot", options)
    path.write_bytes(base64.b64decode(shot["data"]))


def rows(browser, table):
    return browser.execute_script(READ_TABLE, table)


def visible_text(browser):
    return browser.execute_script("return document.body.innerText")


def get(url, path, token=None):
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=TIMEOUT_S)) as connection:
        connection.request(
            "GET", path, headers={"Authorization": f"Bearer {token}"} if token else {}
        )
        response = connection.getresponse()
        return response.status, response.read().decode()


@contextmanager
def stand_in(url):
    """Takes the port that a manager has left, refuses every request, and lists their tokens."""
    received = []

    class Refuser(BaseHTTPRequestHandler):
        def do_GET(self):
            received.append(self.headers["Authorization"].removeprefix("Bearer "))
            self.send_response(401)
            self.send_header("Ebbtide-Mark", "0" * 64)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", urlsplit(url).port), Refuser) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield received
        finally:
            server.shutdown()


def link(instance, *options):
    url = instance.json(*options, "dashboard")["url"]
    return url, url.partition("#token=")[2]


def metrics(url, token):
    """Each sample's value, by its name and its labels' values."""
    families = text_string_to_metric_families(get(url, "/metrics", token)[1])
    samples = (sample for family in families for sample in family.samples)
    return {" ".join([it.name, *it.labels.values()]): it.value for it in samples}
