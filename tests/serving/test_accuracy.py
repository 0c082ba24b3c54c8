"""docs/accuracy.md is the record: errors may not grow, and the page may not go stale."""

import re
from functools import cache
from pathlib import Path

import pytest

from calibration.serving.table import read_runs
from calibration.serving.validation import compare, errors, infer_scheduling, report
from planner.cost.bundled import serving
from planner.cost.select import Costs

PAGE = (Path(__file__).parents[2] / "docs" / "accuracy.md").read_text()
METRICS = {
    "TPOT": "tpot_mean_ms",
    "End-to-end": "e2e_mean_ms",
    "Mean TTFT": "ttft_mean_ms",
    "p99 TTFT": "ttft_p99_ms",
    "Throughput": "throughput_rps",
}
ROW = re.compile(r"^\| `(\w+)`,? ?([^|]*)\| ([\w -]+) \| ([\d.]+)% \| (?:([\d.]+)%|–) \|", re.M)


@cache
def compared(path, all_async):
    runs = read_runs(path, {"async_scheduling": True} if all_async else {})
    return compare([run for run in infer_scheduling(runs, Costs().of)[0] if run.scored], Costs().of)


def explained(run):
    return run.load.concurrency < 512 and "8B-Instruct-FP8" not in run.server


def test_the_table_is_found():
    assert len(ROW.findall(PAGE)) >= 8


@pytest.mark.parametrize(("table", "rows", "metric", "shipped", "held_out"), ROW.findall(PAGE))
def test_errors_are_as_documented(table, rows, metric, shipped, held_out, reference_data):
    group = "saturated" if rows.startswith("saturated") else "unsaturated"
    chosen = [
        one
        for one in compared(reference_data / "serving" / f"{table}.csv", "all async" in rows)
        if one.group == group and ("without" not in rows or explained(one.run))
    ]
    assert 100 * errors(chosen)[METRICS[metric]]["error"] == pytest.approx(float(shipped), abs=0.2)
    if held_out:
        recorded = serving().held_out_error[f"{table}/{group}/all"][METRICS[metric]]
        assert 100 * recorded == pytest.approx(float(held_out), abs=0.051)


@pytest.mark.parametrize("table", ["h100_sweeps", "h100_cache_hits", "closed_loop"])
def test_the_band_holds_four_runs_in_five(table, reference_data):
    runs = compared(reference_data / "serving" / f"{table}.csv", False)
    assert report(runs, Costs().of, [])["inside_band"] >= 0.8
    assert serving().held_out_error[f"{table}/unsaturated/all"]["inside_band"] >= 0.8
