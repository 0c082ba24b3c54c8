"""The tables of docs/accuracy.md that are computed."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict

from calibration.serving.accuracy import Scored, bands, bands_without, coverage
from calibration.serving.reference import TABLES
from calibration.serving.runs import LABELS, Load
from calibration.serving.terms import START
from calibration.serving.validation import errors
from planner.cost.bundled import Serving

TPOT, TTFT = "tpot_mean_ms", "ttft_mean_ms"


def _sweep(one: Scored, group: str = "unsaturated") -> bool:
    return one.run.table == "h100_sweeps" and one.recorded.group == group


def _plausible(one: Scored) -> bool:
    """Not one of the closed loops whose recorded settings cannot produce their figures."""
    run = one.run.recorded
    assert isinstance(run.load, Load)
    return (run.load.concurrency or 0) < 512 and "8B-Instruct-FP8" not in run.server


_ROWS: list[tuple[str, Callable[[Scored], bool], tuple[str, ...]]] = [
    ("Sweeps", _sweep, (TPOT, "e2e_mean_ms", TTFT, "ttft_p99_ms")),
    ("Sweeps, Llama", lambda one: _sweep(one) and "llama" in one.run.fold, (TPOT, TTFT)),
    ("Sweeps, Qwen", lambda one: _sweep(one) and "qwen" in one.run.fold, (TPOT, TTFT)),
    ("Sweeps, saturated", lambda one: _sweep(one, "saturated"), ("throughput_rps",)),
    ("Cache hits", lambda one: one.run.table == "h100_cache_hits", (TPOT, TTFT)),
    ("Closed loops", lambda one: one.run.table == "closed_loop", (TPOT,)),
    (
        "Closed loops, plausible",
        lambda one: one.run.table == "closed_loop" and _plausible(one),
        (TPOT,),
    ),
]


def error_table(scored: Sequence[Scored]) -> str:
    rows = []
    for label, wanted, metrics in _ROWS:
        runs = list(filter(wanted, scored))
        recorded, guessed = errors(r.recorded for r in runs), errors(r.guessed for r in runs)
        guesses = any(one.guessed is not one.recorded for one in runs)
        for metric in filter(recorded.__contains__, metrics):
            error, bias = f"{recorded[metric]['error']:.1%}", f"{recorded[metric]['bias']:+.1%}"
            with_guesses = f"{guessed[metric]['error']:.1%}" if guesses else "–"
            rows.append((label, LABELS[metric], len(runs), error, bias, with_guesses))
    return _table(("Runs", "Metric", "Count", "As recorded", "Bias", "With guesses"), rows, 2)


def band_table(held_out: Sequence[Scored]) -> str:
    """The bands that ship, then each table's coverage by bands that the others set."""
    rows = [("All three: the bundled bands", *_percents(bands(held_out)), "–", "–")]
    for table in TABLES:
        band = bands_without(table, held_out)
        runs = [one for one in held_out if one.run.table == table]
        inside = (f"{coverage(runs, band, guessed):.0%}" for guessed in (False, True))
        rows.append((f"All but `{table}`", *_percents(band), *inside))
    kinds = ("16-bit dense", "Quantized", "Experts")
    return _table(("Set on", *kinds, "Inside, as recorded", "Inside, with guesses"), rows, 1)


def term_table(serving: Serving) -> str:
    rows = []
    for name, start in asdict(START).items():
        folds = [getattr(terms, name) for terms in serving.folds.values()]
        figures = start, getattr(serving.overheads, name), min(folds), max(folds)
        rows.append((f"`{name}`", *(f"{figure:.3g}" for figure in figures)))
    return _table(("Term", "Start", "Bundled", "Least in a fold", "Most in a fold"), rows, 1)


def table_in(page: str, name: str) -> str:
    found = _after_marker(name).search(page)
    assert found, f"The page has no table named {name}."
    return found[0]


def with_tables(page: str, tables: Mapping[str, str]) -> str:
    for name, table in tables.items():
        page = _after_marker(name).sub(table, page)
    return page


def _after_marker(name: str) -> re.Pattern[str]:
    return re.compile(rf"(?<=<!-- computed: {name} -->\n)(?:\|.*\n)+")


def _percents(band: Mapping[str, float]) -> list[str]:
    return [f"±{width:.1%}" for width in band.values()]


def _table(header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int) -> str:
    rule = ["---"] * text_columns + ["--:"] * (len(header) - text_columns)
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in (header, rule, *rows))
