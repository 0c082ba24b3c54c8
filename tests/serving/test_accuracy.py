"""docs/accuracy.md is the record: errors may not grow, and the page may not go stale.

After a change that moves them, `python -m calibration.bundle DATA --keep-fits` rewrites the page.
"""

import os
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from calibration.bundle import stored_folds
from calibration.serving import accuracy, bands, fleet, fleet_accuracy, terms
from calibration.serving.accuracy_page import band_table, error_table, step_table, term_table
from calibration.serving.bands import Miss
from calibration.serving.markdown import table_in
from calibration.serving.reference import reference_runs
from calibration.serving.tails import tail_table
from calibration.steps.reference import composed_errors
from planner.cost.bundled import serving

PAGE = (Path(__file__).parents[2] / "docs" / "accuracy.md").read_text()
FOLDS = stored_folds()
PERCENT = re.compile(r"[-+]?[\d.]+(?=%)")
BOUNDS = [
    ("h100_sweeps/unsaturated", "tpot_mean_ms", 0.095),
    ("h100_sweeps/unsaturated", "ttft_mean_ms", 0.08),
    ("h100_sweeps/saturated", "throughput_rps", 0.08),
    ("h100_cache_hits/unsaturated", "tpot_mean_ms", 0.03),
    ("h100_cache_hits/unsaturated", "ttft_mean_ms", 0.08),
    ("closed_loop/unsaturated", "tpot_mean_ms", 0.18),
]
runs_in, fleet_in = cache(reference_runs), cache(fleet.fleet_runs)


@cache
def held_out(data):
    return accuracy.score(runs_in(data), FOLDS)


def assert_documented(name, table):
    """Each computed row is on the page, give or take rounding."""
    rows = {PERCENT.sub("", row): row for row in table_in(PAGE, name).splitlines()}
    for row in table.splitlines():
        stated = PERCENT.findall(rows[PERCENT.sub("", row)])
        for found, figure in zip(PERCENT.findall(row), stated, strict=True):
            assert float(found) == pytest.approx(float(figure), abs=0.2 if "." in figure else 1), (
                row
            )


def test_held_out_errors_are_as_documented(reference_data):
    assert_documented("held out", error_table(held_out(reference_data)))


def test_held_out_errors_do_not_grow(reference_data):
    """Rewriting the page does not move these bounds."""
    found = accuracy.held_out_errors(held_out(reference_data), serving().bands)
    for runs, metric, bound in BOUNDS:
        assert found[f"{runs}/all"][metric] <= bound, (runs, metric)
    for name in found:
        stored = serving().held_out_error[name]
        for metric in {"tpot_mean_ms", "throughput_rps"} & stored.keys():
            assert stored[metric] == pytest.approx(found[name][metric], abs=0.005), name


def test_the_bundled_terms_are_as_documented(reference_data):
    runs = [run for run in runs_in(reference_data) if run.table != "closed_loop"]
    bundled = dict.fromkeys(FOLDS, serving().engines)
    assert_documented("bundled", error_table(accuracy.score(runs, bundled)))
    assert table_in(PAGE, "terms") == term_table(serving().engines, FOLDS)


def test_a_fold_learns_nothing_from_its_own_runs(reference_data, monkeypatch):
    monkeypatch.setattr(terms, "ROUNDS", 1)
    runs = list({run.fold: run for run in reversed(runs_in(reference_data))}.values())[:2]
    slower = {metric: 1.2 * value for metric, value in runs[0].guessed.measured.items()}
    changed = [replace(runs[0], guessed=replace(runs[0].guessed, measured=slower)), runs[1]]
    fit, changed_fit = terms.fitter(runs), terms.fitter(changed)
    assert fit(runs[0].fold) == changed_fit(runs[0].fold)
    assert fit(None) != changed_fit(None)


def test_a_fleet_fold_learns_nothing_from_its_own_model(reference_data, monkeypatch):
    monkeypatch.setattr(fleet, "STEPS", 1)
    left_out, kept = [r for r in fleet.sample(fleet_in(reference_data), 1) if not r.two_pools][:2]
    assert left_out.model != kept.model
    slower = {metric: 1.3 * value for metric, value in left_out.run.measured.items()}
    changed = replace(left_out, run=replace(left_out.run, measured=slower))
    fit, changed_fit = fleet.fitter([left_out, kept]), fleet.fitter([changed, kept])
    assert fit(terms.START, left_out.model) == changed_fit(terms.START, left_out.model)
    assert fit(terms.START, None) != changed_fit(terms.START, None)


def test_a_sample_of_the_fleet_table_beats_the_peer(reference_data):
    scores = fleet_accuracy.score(fleet.sample(fleet_in(reference_data), 8), FOLDS)
    assert sum(one.ours is not None for one in scores) >= 0.95 * len(scores)
    both = [one for one in scores if one.ours and one.peer and not one.run.two_pools]
    for metric, bound in (("tpot_mean_ms", 0.14), ("ttft_mean_ms", 0.41)):
        ours = fleet_accuracy.mean_error((one.ours for one in both), metric)
        assert ours < min(bound, fleet_accuracy.mean_error((one.peer for one in both), metric))


@pytest.mark.skipif(not os.environ.get("SERVECAST_EVERY_SPLIT"), reason="`make accuracy` runs it")
def test_the_whole_fleet_table_and_the_bands_are_as_documented(reference_data):
    scores = fleet_accuracy.score(fleet_in(reference_data), FOLDS)
    assert_documented("fleet", fleet_accuracy.headline_table(scores))
    misses = [
        *accuracy.misses(held_out(reference_data)),
        *fleet_accuracy.misses(one for one in scores if one.run.nvidia),
    ]
    assert_documented("bands", band_table(misses, {}))
    for kind, width in bands.bands(misses).items():
        assert serving().bands[kind] == pytest.approx(width, abs=0.002)


def test_tails_and_whole_steps_are_as_documented(reference_data):
    assert_documented("tails", tail_table(reference_data))
    assert_documented("steps", step_table(composed_errors(reference_data)))


def test_a_band_keeps_large_errors_and_is_checked_on_other_models():
    others = [Miss("other", "experts", "b", 0.05), Miss("other", "experts", "c", 0.9)] * 5
    misses = [Miss("vllm", "dense", "a", 0.1), *others]
    assert bands.bands(misses) == {"vllm": 0.1, "other": 0.9}
    assert bands.coverage(others, misses) == 0.5
