"""The tables of docs/accuracy.md that are computed."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product

import pandas as pd

from calibration.serving import fleet, terms
from calibration.serving.accuracy import Scored
from calibration.serving.bands import Miss, bands, coverage, width
from calibration.serving.fleet import Terms
from calibration.serving.markdown import table
from calibration.serving.runs import LABELS, Load
from calibration.serving.terms import START
from calibration.serving.validation import errors
from planner.cost.bundled import ENGINES

TPOT, TTFT = "tpot_mean_ms", "ttft_mean_ms"
_KINDS = {
    "dense": "dense, 16-bit",
    "quantized": "dense, quantized",
    "experts": "experts",
    "fleet": "data-parallel ranks, or two pools",
}
_BANDS = {
    "vllm": "vLLM",
    "other": "Other engines",
    "nvidia": "An NVIDIA GPU, from its datasheet",
    "amd": "An AMD GPU, from its datasheet",
}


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
    return table(("Runs", "Metric", "Count", "As recorded", "Bias", "With guesses"), rows, 2)


def band_table(misses: Sequence[Miss], of_datasheets: Mapping[str, Sequence[Miss]]) -> str:
    rows = []
    for (name, band), kind in product(bands(misses).items(), _KINDS):
        if own := [miss for miss in misses if (miss.band, miss.kind) == (name, kind)]:
            counts = len(own), len({miss.model for miss in own})
            figures = f"±{band:.1%}", f"{coverage(own, misses):.0%}"
            rows.append((f"{_BANDS[name]}: {_KINDS[kind]}", *counts, *figures))
    for kind, runs in of_datasheets.items():
        models = len({miss.model for miss in runs})
        rows.append((_BANDS[kind], len(runs), models, f"±{width(runs):.1%}", "–"))
    return table(("Deployment", "Runs", "Models", "Band", "Inside, held out"), rows, 1)


def term_table(engines: Terms, folds: Mapping[str, Terms]) -> str:
    """Each fitted term, with its range over the folds that fit it."""
    rows = []
    for name, sharing in (*((name, ENGINES[:1]) for name in terms.FITTED), *fleet.FITTED):
        in_fleet = (name, sharing) in fleet.FITTED
        fitted = [
            getattr(own[sharing[0]], name)
            for own in folds.values()
            if (len(own) == len(ENGINES)) == in_fleet
        ]
        figures = getattr(START, name), getattr(engines[sharing[0]], name), min(fitted), max(fitted)
        rows.append((f"`{name}`", ", ".join(sharing), *(f"{figure:.3g}" for figure in figures)))
    header = ("Term", "Engines", "Start", "Bundled", "Least in a fold", "Most in a fold")
    return table(header, rows, 2)


def step_table(errors: pd.DataFrame) -> str:
    """Of `composed_errors`: the median signed error of each phase."""
    by_phase = errors.pivot_table("bias", ["model", "tp", "dp"], "phase", sort=False)
    rows = [(*key, *(f"{bias:+.0%}" for bias in row)) for key, row in by_phase.iterrows()]
    return table(("Model", "TP", "DP", *by_phase.columns.str.capitalize()), rows, 1)
