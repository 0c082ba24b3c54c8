"""A dashboard of one's own and a Chromium to drive it, for the benchmark and the tests."""

import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import httpx
from playwright.sync_api import Browser, Page, sync_playwright

PATIENCE_S = 120  # the simulator may have to compile first
SERVECAST = [sys.executable, "-c", "from planner.cli.main import main; main()"]
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]


@contextmanager
def dashboard(*arguments: str, env: Mapping[str, str] | None = None) -> Iterator[str]:
    """Yield the address of `servecast dashboard` on a free port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = subprocess.Popen([*SERVECAST, "dashboard", "--port", str(port), *arguments], env=env)
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + PATIENCE_S
    try:
        while not _answers(url):
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError("The dashboard did not start.")
            time.sleep(0.2)
        yield url
    finally:
        server.kill()
        server.wait()


def _answers(url: str) -> bool:
    try:
        httpx.get(url, trust_env=False)
    except httpx.TransportError:
        return False
    return True


@contextmanager
def chromium() -> Iterator[Browser]:
    if not (path := shutil.which("chromium")):
        raise RuntimeError("There is no chromium on PATH. Install it.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


def visit(browser: Browser, url: str) -> Page:
    """As a new visitor."""
    page = browser.new_page(viewport={"width": 1366, "height": 768})
    page.set_default_timeout(PATIENCE_S * 1000)
    page.goto(url)
    return page


def settle(page: Page) -> None:
    """Wait for the run of the page's script to end."""
    page.wait_for_selector("[data-test-script-state=notRunning]")


def enter(page: Page, label: str, value: object) -> None:
    field = page.locator(f'input[aria-label="{label}"]')
    field.fill(str(value))
    field.press("Enter")
