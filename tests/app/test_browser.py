"""The served dashboard, in a real browser: the question stays the same wherever one goes.

One server and one browser serve every test, and each test follows one visitor through many steps.
"""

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

from benchmarks.browser import PATIENCE_S, chromium, dashboard, enter, settle
from planner.report.wording import ms
from tests.app import samples

PUBLIC = "https://capacity.example/servecast"
HELD = "hold=tp=1&hold=max-num-seqs=256&hold=max-num-batched-tokens=2048"  # for a short search
# Without a GPU, animations and charts cost more than all else. Two steps turn the charts on.
STILL = """const still = new CSSStyleSheet();
still.replaceSync(`* { animation: none !important; transition: none !important }
    body:not(.charts) .stElementContainer:has(.stVegaLiteChart) { display: none }`);
document.adoptedStyleSheets = [still];"""

expect.set_options(timeout=PATIENCE_S * 1000)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("dashboard")


@pytest.fixture(scope="module")
def proxy():
    """Whatever the server tried to fetch would knock here."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


@pytest.fixture(scope="module")
def url(folder, proxy):
    address = "http://{}:{}".format(*proxy.getsockname())
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    env |= {"http_proxy": address, "https_proxy": address}
    log, db = samples.request_log(folder / "offered.csv"), folder / "servecast.db"
    with dashboard(str(log), "--db", str(db), "--public-url", PUBLIC, env=env) as root:
        yield f"{root}/servecast"


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        required = os.environ.get("SERVECAST_REQUIRE_ALL_TESTS")
        (pytest.fail if required else pytest.skip)("there is no chromium on PATH")
    with chromium() as found:
        # Tabs are separate visitors all the same, and share the scripts that one has compiled.
        context = found.new_context(viewport={"width": 1100, "height": 700})
        context.set_default_timeout(PATIENCE_S * 1000)
        context.add_init_script(STILL)
        yield context


@pytest.fixture
def tab(browser, url):
    """Opens a link as a new visitor. No page may fail, or load anything from another host."""
    pages, asked, faults = [], [], []

    def opened(link):
        pages.append(page := browser.new_page())
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(link if link.startswith("http") else f"{url}/{link}")
        return page

    yield opened
    for page in pages:
        page.close()
    assert not faults
    assert {urlsplit(u).netloc for u in asked if u.startswith("http")} == {urlsplit(url).netloc}


def see(page, text):
    page.get_by_text(text).first.wait_for()
    settle(page)


def press(page, name, index=0):
    page.get_by_role("button", name=name, exact=True).nth(index).click()


def open_page(page, name):
    page.get_by_role("link", name=name, exact=True).first.click()


def upload(page, path, name=None):
    file = {"name": name or path.name, "mimeType": "text/plain", "buffer": path.read_bytes()}
    page.locator("input[type=file]").first.set_input_files(file)


def choose(page, box, label):
    """A redraw or an animation may close the list, which is then opened again."""
    box = page.get_by_role("combobox", name=box, exact=True)
    for _ in range(10):
        box.fill("")
        box.fill(label)
        with suppress(TimeoutError):
            page.get_by_role("option", name=label, exact=True).click(timeout=3000)
            return box.blur()
    pytest.fail(f"{label} is not offered")


def command(page, start, holding=""):
    shown = page.locator("code", has_text=f"servecast {start}").filter(has_text=holding).last
    shown.wait_for()
    settle(page)
    return shlex.split(shown.text_content().replace("\\\n", ""))[1:]


def tile(page, name):
    return page.locator(".tiles > div", has_text=name).locator("b").first.text_content()


def downloaded(page, button):
    with page.expect_download() as download:
        press(page, button)
    return download.value.path()


def test_a_search_keeps_its_question_in_what_if_a_reload_and_a_saved_plan(tab, servecast, tmp_path):
    page = tab(f"size?gpu=a100&rate-scale=3&headroom=10%25&{HELD}")
    command(page, "plan")
    enter(page, "Price ($/h)", 1.3)
    command(page, "plan", "a100=1.3")
    choose(page, "Compare with", "B200 SXM")
    other = page.get_by_label("Price of B200 SXM ($/h)", exact=True)
    expect(other).to_have_attribute("placeholder", "6, an example")
    assert not any("b200=" in word for word in command(page, "plan", "gpu=b200"))
    enter(page, "Price of B200 SXM ($/h)", 4)
    asked = command(page, "plan", "b200=4")
    press(page, "Run the search")
    see(page, "The rest of the report")
    made = servecast(*asked, "--json", "--report", tmp_path / "report.html").json
    prices, fleets = {"a100": 1.3, "b200": 4}, made["candidates"]
    assert all(
        f["cost_per_month"] == pytest.approx(730 * f["gpus"] * prices[f["gpu"]]) for f in fleets
    )
    report = downloaded(page, "Download report").read_text()
    assert words(report) == words((tmp_path / "report.html").read_text())
    assert "kubernetes.yaml" in zipfile.ZipFile(downloaded(page, "Manifests")).namelist()

    index, rival = next((i, f) for i, f in enumerate(fleets) if f["gpu"] == "b200")
    press(page, "What-if", index)
    see(page, "Chosen by the search, and not held on the Size page: GPU")
    assert tile(page, "Cost a month") == f"${730 * 4 * rival['gpus']:,}"
    open_page(page, "Size")
    assert command(page, "plan") == asked
    page.reload()
    see(page, "The rest of the report")
    assert command(page, "plan") == asked
    assert not page.get_by_text("The settings have changed").count()

    enter(page, "Name", "ours")
    press(page, "Save plan")
    see(page, "Saved as plan ours")
    press(page, "Save plan")
    see(page, "A plan named ours exists")

    page = tab("saved_plans?price=9&step-cost=base_ms=1")
    index, loser = next((i, f) for i, f in enumerate(fleets) if not f["met"])
    press(page, "What-if", index)
    see(page, f"{loser['gpus']} × {loser['gpu_label']} misses the SLO")
    assert tile(page, "ttft.p99") == ms(loser["slo"][0]["value_ms"])
    assert tile(page, "Cost a month") == f"${loser['cost_per_month']:,.0f}"
    page.evaluate("document.body.classList.add('charts')")
    page.wait_for_function("document.querySelectorAll('.vega-embed svg.marks').length == 9")
    page.set_viewport_size({"width": 390, "height": 800})
    fits = "[...document.querySelectorAll('.scroll')].every(t => t.scrollWidth <= t.clientWidth)"
    page.wait_for_function(fits)


def test_a_trace_is_known_by_its_content(tab, tmp_path):
    mine, newer = (samples.request_log(tmp_path / f"{n}.csv", seed=n) for n in (1, 2))
    owner = tab("traces")
    see(owner, "Busiest 10 s")
    upload(owner, mine, "log.csv")
    see(owner, "log.csv (your upload)")
    press(owner, "Busiest 10 s")
    owner.evaluate("document.body.classList.add('charts')")
    see(owner, "with the chosen stretch marked")
    link = owner.url.replace("/traces", "")
    owner.close()

    page = tab(link)
    see(page, "'log.csv' is not here")
    upload(page, mine, "renamed.csv")
    see(page, "renamed.csv, its busiest 10s")
    press(page, "Pin as baseline")
    see(page, "nothing has changed yet")
    open_page(page, "Traces")
    see(page, "Whole log")
    upload(page, newer, "renamed.csv")
    see(page, "renamed.csv (2) (your upload)")
    open_page(page, "What-if")
    see(page, "grey: Trace renamed.csv → renamed.csv (2).")
    choose(page, "GPU", "B200 SXM")
    see(page, re.compile(r"GPU h100 → b200.*Token budget 8192 → 16384 \(by default\)"))


def test_a_profile_is_known_by_its_content(tab, tmp_path):
    page = tab("calibration?gpu=h200")
    see(page, "Profile h200")
    for name, speed in (("first", 1), ("second", 0.5)):
        upload(page, samples.harness_file(tmp_path / f"{name}.jsonl", speed=speed))
        see(page, f"Profile {name}.profile.json")
    press(page, "Use in What-if")
    see(page, "Step costs second.profile.json")
    figure = tile(page, "tpot.p99")

    open_page(page, "Calibration")
    see(page, "What-if and Size use it now")
    press(page, "Save for everyone")
    see(page, "Stored second.jsonl as the profile h100-llama-3.1-8b-tp1-run1")
    choose(page, "Profile", "first.profile.json (your upload)")
    see(page, "It is not in use")
    press(page, "Save for everyone")
    see(page, "Stored first.jsonl as the profile h100-llama-3.1-8b-tp1-run2")
    page.goto(page.url.replace("/calibration", ""))
    see(page, "Step costs h100-llama-3.1-8b-tp1-run1")
    assert tile(page, "tpot.p99") == figure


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
    monkeypatch.setattr("planner.cli.dashboard._serve", lambda options, _: given.update(options))
    monkeypatch.setenv("SERVECAST_DASHBOARD", "{}")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    servecast("dashboard", "--port", port)
    assert given["server.address"] == "127.0.0.1"
    assert given["browser.gatherUsageStats"] is False
