"""The served dashboard, in a real browser."""

import os
import re
import shlex
import shutil
import socket
import zipfile
from contextlib import suppress
from urllib.parse import urlsplit

import httpx
import pytest
from playwright.sync_api import TimeoutError, expect

from benchmarks.browser import chromium, dashboard, enter, settle, visit
from planner.report.wording import ms
from tests.app import samples

PUBLIC = "https://capacity.example/servecast"
HELD = {"TP": "--tp", "Max sequences": "--max-num-seqs", "Token budget": "--max-num-batched"}


@pytest.fixture(scope="module")
def proxy():
    """Whatever the server tried to fetch would knock here."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


@pytest.fixture(scope="module")
def url(tmp_path_factory, proxy):
    address = "http://{}:{}".format(*proxy.getsockname())
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    env |= {"http_proxy": address, "https_proxy": address}
    db = tmp_path_factory.mktemp("dashboard") / "servecast.db"
    with dashboard("--db", str(db), "--public-url", PUBLIC, env=env) as root:
        yield f"{root}/servecast"


@pytest.fixture
def browser():
    if not shutil.which("chromium"):
        required = os.environ.get("SERVECAST_REQUIRE_ALL_TESTS")
        (pytest.fail if required else pytest.skip)("there is no chromium on PATH")
    with chromium() as found:
        yield found


def open_page(page, name):
    page.get_by_role("link", name=name, exact=True).first.click()


def choose(box, label):
    """A redraw or an animation may close the list, which is then opened again."""
    for _ in range(10):
        box.fill("")
        box.fill(label)
        with suppress(TimeoutError):
            return box.page.get_by_role("option", name=label, exact=True).click(timeout=3000)
    pytest.fail(f"{label} is not offered")


def command(page, start):
    settle(page)
    shown = page.locator("code", has_text=f"servecast {start}").last.text_content()
    return shlex.split(shown.replace("\\\n", ""))[1:]


def test_from_an_upload_to_a_report(browser, url, servecast, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, asked, faults = visit(browser, "about:blank"), [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.goto(f"{url}/traces?max-num-seqs=256&max-num-batched-tokens=2048")
    page.get_by_text("This trace is synthetic").wait_for()
    page.locator("input[type=file]").set_input_files(samples.request_log(tmp_path / "log.csv"))
    page.get_by_text("1 no output tokens").first.wait_for()

    open_page(page, "What-if")
    page.get_by_text("3 × H100 SXM meets the SLO").wait_for()
    expect(page.get_by_role("combobox", name="Trace")).to_have_value(re.compile("log.csv"))
    enter(page, "Traffic multiple", 6)
    page.get_by_text("3 × H100 SXM misses the SLO").wait_for()
    predicted = servecast(*command(page, "replay"), "--json", status=3).json
    figures = page.locator(".tiles b").all_text_contents()
    assert figures[:2] == [ms(predicted[f"{metric}_ms"]["p99"]) for metric in ("ttft", "tpot")]
    page.wait_for_function("document.querySelectorAll('.vega-embed svg.marks').length == 10")
    assert "rate-scale=6" in page.url
    visit(browser, page.url).get_by_text("'log.csv' is not here").wait_for()

    open_page(page, "Size")
    command(page, "plan")
    expect(page.get_by_role("combobox", name="Model")).to_have_value("llama-3.1-8b")
    expect(page.locator('input[aria-label="Traffic multiple"]')).to_have_value("6")
    page.get_by_text("Other GPUs, prices").click()
    held = page.get_by_role("combobox", name="Hold as in What-if")
    for label, flag in HELD.items():  # for a short search
        choose(held, label)
        page.locator("code", has_text=flag).wait_for()
        settle(page)
    held.blur()
    page.get_by_role("button", name="Run the search").click()
    page.get_by_text("The rest of the report").wait_for()
    servecast(*command(page, "plan"), "--report", "expected.html")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download report").click()
    report, expected = (
        path.read_text() for path in (download.value.path(), tmp_path / "expected.html")
    )
    assert words(report) == words(expected)
    with page.expect_download() as download:
        page.get_by_role("button", name="Manifests").click()
    assert "kubernetes.yaml" in zipfile.ZipFile(download.value.path()).namelist()

    assert not faults
    assert {urlsplit(u).netloc for u in asked if u.startswith("http")} == {urlsplit(url).netloc}


def words(report):
    """Without the date, or the names that charts give their parts."""
    return re.sub(r"<[^>]+>|\d{4}-\d\d-\d\d", "\n", report).split()


def handshake(url, host, origin):
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
    headers = upgrade | {"Sec-WebSocket-Key": "A" * 22 + "==", "Host": host, "Origin": origin}
    address = f"{url}/_stcore/stream"
    with httpx.stream("GET", address, headers=headers, trust_env=False, timeout=60) as response:
        return response.status_code


def test_only_its_own_pages_may_connect_and_others_make_it_fetch_nothing(url, proxy):
    own = urlsplit(url).netloc
    assert handshake(url, own, f"http://{own}") == 101
    assert handshake(url, "capacity.example", "https://capacity.example") == 101
    assert handshake(url, own, "https://other.example") == 403
    assert handshake(url, "other.example", "http://other.example") == 403
    with pytest.raises(BlockingIOError):
        proxy.accept()


def test_it_binds_loopback_and_sends_no_statistics(servecast, monkeypatch):
    given = {}
    monkeypatch.setattr("planner.cli.dashboard._serve", given.update)
    monkeypatch.setenv("SERVECAST_DASHBOARD", "{}")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    servecast("dashboard", "--port", port)
    assert given["server.address"] == "127.0.0.1"
    assert given["browser.gatherUsageStats"] is False
