"""docs/accuracy.md is the record: errors may not grow, and the page may not go stale.

After a change that moves them, `python -m calibration.bundle DATA --keep-fits` rewrites the page.
"""

import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from calibration.serving import accuracy, terms
from calibration.serving.accuracy_page import band_table, error_table, table_in, term_table
from calibration.serving.reference import reference_runs
from calibration.serving.validation import Compared
from planner.catalog.gpus import GPUS
from planner.cost.bundled import bundled_profile, serving

PAGE = (Path(__file__).parents[2] / "docs" / "accuracy.md").read_text()
PROFILES = {name: bundled_profile(gpu) for name, gpu in GPUS.items()}
PERCENT = re.compile(r"[-+]?[\d.]+(?=%)")
BOUNDS = [
    ("h100_sweeps/unsaturated", "tpot_mean_ms", 0.095),
    ("h100_sweeps/unsaturated", "ttft_mean_ms", 0.08),
    ("h100_sweeps/saturated", "throughput_rps", 0.08),
    ("h100_cache_hits/unsaturated", "tpot_mean_ms", 0.03),
    ("h100_cache_hits/unsaturated", "ttft_mean_ms", 0.08),
    ("closed_loop/unsaturated", "tpot_mean_ms", 0.18),
]
runs_in = cache(reference_runs)


@cache
def held_out(data):
    return accuracy.score(runs_in(data), PROFILES, serving().folds)


def assert_documented(name, table):
    """Each computed row is on the page, give or take rounding."""
    rows = {PERCENT.sub("", row): row for row in table_in(PAGE, name).splitlines()}
    for row in table.splitlines():
        stated = PERCENT.findall(rows[PERCENT.sub("", row)])
        for found, figure in zip(PERCENT.findall(row), stated, strict=True):
            assert float(found) == pytest.approx(float(figure), abs=0.2 if "." in figure else 1), (
                row
            )


def test_held_out_errors_and_bands_are_as_documented(reference_data):
    assert_documented("held out", error_table(held_out(reference_data)))
    assert_documented("bands", band_table(held_out(reference_data)))
    assert serving().bands == pytest.approx(accuracy.bands(held_out(reference_data)), abs=0.002)


def test_held_out_errors_do_not_grow(reference_data):
    """Rewriting the page does not move these bounds."""
    found = accuracy.held_out_errors(held_out(reference_data))
    for runs, metric, bound in BOUNDS:
        assert found[f"{runs}/all"][metric] <= bound, (runs, metric)
    for name, stored in serving().held_out_error.items():
        for metric in {"tpot_mean_ms", "throughput_rps"} & stored.keys():
            assert stored[metric] == pytest.approx(found[name][metric], abs=0.005), name


def test_the_bundled_terms_are_as_documented(reference_data):
    runs = [run for run in runs_in(reference_data) if run.table != "closed_loop"]
    bundled = dict.fromkeys(serving().folds, serving().overheads)
    assert_documented("bundled", error_table(accuracy.score(runs, PROFILES, bundled)))
    assert table_in(PAGE, "terms") == term_table(serving())


def test_a_fold_learns_nothing_from_its_own_runs(reference_data, monkeypatch):
    monkeypatch.setattr(terms, "ROUNDS", 1)
    runs = list({run.fold: run for run in reversed(runs_in(reference_data))}.values())[:2]
    slower = {metric: 1.2 * value for metric, value in runs[0].guessed.measured.items()}
    changed = [replace(runs[0], guessed=replace(runs[0].guessed, measured=slower)), runs[1]]
    fit, changed_fit = terms.fitter(runs, PROFILES), terms.fitter(changed, PROFILES)
    assert fit(runs[0].fold) == changed_fit(runs[0].fold)
    assert fit(None) != changed_fit(None)


def test_a_band_keeps_large_errors_and_ignores_the_table_that_it_scores(reference_data):
    def missing_by(share, run):
        predicted = {metric: (1 + share) * value for metric, value in run.recorded.measured.items()}
        return accuracy.Scored(run, *[Compared(run.recorded, predicted)] * 2)

    scored = [
        missing_by(0.9 if run.table == "closed_loop" else 0.1, run)
        for run in runs_in(reference_data)
    ]
    assert accuracy.bands(scored)["experts"] == 0.9
    assert set(accuracy.bands_without("closed_loop", scored).values()) == {0.1}
