"""How long a what-if takes to redraw: `python -m benchmarks.dashboard [REFERENCE_DATA]`.

Chromium changes one setting at a time on the Azure hour, each to a value that no cache holds.
A time runs from the key press to the page's last change. Exits with status 1 if the median is
over its goal.
"""

import os
import statistics
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import Page

from benchmarks.browser import chromium, dashboard, enter, settle, visit

GOAL_S = 1.0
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


def main(data: Path) -> None:
    trace = data / "traces" / "azure2023_conv.csv"
    with (
        TemporaryDirectory() as folder,
        dashboard(str(trace), "--db", f"{folder}/empty.db") as url,
        chromium() as browser,
    ):
        page = visit(browser, url)
        page.wait_for_selector(".tiles")
        settle(page)
        page.evaluate(WATCH)
        for change in WARM_UP:
            redraw_s(page, *change)
        times = {f"{label} to {value}": redraw_s(page, label, value) for label, value in CHANGES}
    verdict, whole = map(statistics.median, zip(*times.values(), strict=True))
    print(f"{'':<28}{'verdict':>9}{'all':>9}")
    for name, (first, last) in (times | {"Median": (verdict, whole)}).items():
        print(f"{name:<28}{first:>7.2f} s{last:>7.2f} s")
    if whole > GOAL_S:
        sys.exit(f"The median is over {GOAL_S:g} s.")


if __name__ == "__main__":
    default = os.environ.get("SERVECAST_REFERENCE_DATA", "../shared/data")
    main(Path(sys.argv[1] if len(sys.argv) > 1 else default))
