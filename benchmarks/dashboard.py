"""How long the dashboard takes to draw: `python -m benchmarks.dashboard [REFERENCE_DATA]`.

Chromium changes one setting at a time on the Azure hour, each to a value that no cache holds.
A time runs from the key press to the page's last change. Then a new server opens its first page on
each of two logs of a million requests. Exits with status 1 if a goal is missed.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import Browser, Page

from benchmarks.browser import SERVECAST, chromium, dashboard, enter, settle, visit

GOALS_S = {"verdict": 0.5, "whole page": 1.0, "first page": 8.0}
# The arguments of `servecast trace` that make each, and replicas that carry it.
MILLIONS = {
    "Azure hour × 52": ("convert {azure} --copies 52", 32),
    "Chat with prefix hashes": ("generate --rate 100 --duration 10000s", 12),
}
WARM_UP = [("Traffic multiple", 9), ("Traffic multiple", 10)]
CHANGES = [
    *(("Replicas", replicas) for replicas in (2, 4, 5, 8)),
    *(("Traffic multiple", multiple) for multiple in (1, 5, 20)),
    *(("Token budget", tokens) for tokens in (2048, 512)),
    ("TP", 2),
    ("TTFT p99 (ms)", 250),
]
WATCH = """() => {
    const tiles = () => document.querySelector(".tiles")?.textContent;
    addEventListener("keydown", () => {
        window.times = {pressed: performance.now(), before: tiles()};
    }, true);
    new MutationObserver(() => {
        if (!window.times) return;
        times.last = performance.now();
        if (tiles() != times.before) times.verdict ??= times.last;
    }).observe(
        document.querySelector("[data-testid=stMain]"),
        {subtree: true, childList: true, characterData: true, attributeFilter: ["d"]},
    );
}"""


def redraw_s(page: Page, label: str, value: int) -> tuple[float, float]:
    """Seconds until the verdict's figures change, and until everything has."""
    enter(page, label, value)
    page.wait_for_function("window.times?.verdict")
    settle(page)
    page.wait_for_function("performance.now() - times.last > 1500", polling=200)
    times = page.evaluate("times")
    verdict, last = ((times[name] - times["pressed"]) / 1000 for name in ("verdict", "last"))
    return verdict, last


def redraws(browser: Browser, url: str) -> dict[str, tuple[float, float]]:
    page = visit(browser, url)
    page.wait_for_selector(".tiles")
    page.get_by_text("Engine", exact=True).click()
    page.get_by_label("Token budget", exact=True).wait_for()
    settle(page)
    page.evaluate(WATCH)
    for change in WARM_UP:
        redraw_s(page, *change)
    return {f"{label} to {value}": redraw_s(page, label, value) for label, value in CHANGES}


def first_page_s(browser: Browser, url: str) -> float:
    """From asking for the page until its last line, the server having served none before."""
    start = time.monotonic()
    page = visit(browser, url)
    page.get_by_text("Start each replica with").wait_for()
    page.wait_for_selector(".vega-embed svg")
    return time.monotonic() - start


def main(data: Path) -> None:
    azure, first_pages = str(data / "traces" / "azure2023_conv.csv"), {}
    with TemporaryDirectory() as folder, chromium() as browser:
        million, db = f"{folder}/million.csv", ("--db", f"{folder}/empty.db")
        with dashboard(azure, *db) as url:
            times = redraws(browser, url)
        for name, (made, replicas) in MILLIONS.items():
            words = [word.format(azure=azure) for word in made.split()]
            subprocess.run([*SERVECAST, "trace", *words, "--out", million], check=True)
            with dashboard(million, *db) as url:
                first_pages[name] = first_page_s(browser, f"{url}?replicas={replicas}")
    verdict, whole = map(statistics.median, zip(*times.values(), strict=True))
    print(f"{'':<28}{'verdict':>9}{'all':>9}")
    for name, (first, last) in (times | {"Median": (verdict, whole)}).items():
        print(f"{name:<28}{first:>7.2f} s{last:>7.2f} s")
    for name, seconds in first_pages.items():
        print(f"{f'First page: {name}':<37}{seconds:>7.2f} s")
    found = zip(GOALS_S.items(), (verdict, whole, max(first_pages.values())), strict=True)
    if missed := [f"{name} {goal:g} s" for (name, goal), seconds in found if seconds > goal]:
        sys.exit(f"Missed: {', '.join(missed)}.")


if __name__ == "__main__":
    default = os.environ.get("SERVECAST_REFERENCE_DATA", "../shared/data")
    main(Path(sys.argv[1] if len(sys.argv) > 1 else default))
