"""The latencies that a log or metrics measured: beside a replay's, and against an SLO."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from planner.deployment.slo import Objective
from planner.metrics.buckets import OUTSIDE, BucketFigures, Buckets, figures_of, split_into_buckets
from planner.metrics.results import MeasuredLatency, MeasuredSlo
from planner.metrics.samples import samples
from planner.metrics.verdict import finite
from planner.replay import Replay
from planner.simulator.jit import Array
from planner.trace.intervals import Histogram, whole
from planner.trace.trace import Trace

FEWEST = 20  # measured requests


def logged_ms(trace: Trace) -> dict[str, Array]:
    ttft, e2e = trace.ttft_ms, trace.e2e_ms
    if ttft is not None and e2e is not None:
        gaps = np.where(trace.output_tokens > 1, trace.output_tokens - 1, np.nan)
        return {"ttft": ttft, "tpot": (e2e - ttft) / gaps, "e2e": e2e}
    return {metric: ms for metric, ms in (("ttft", ttft), ("e2e", e2e)) if ms is not None}


def histograms(trace: Trace) -> dict[str, Histogram]:
    """Of the intervals that the trace still holds. A scaled trace has none."""
    if not trace.metered or trace.interval is None:
        return {}
    intervals, (first, last) = trace.metered.intervals, trace.interval[[0, -1]]
    is_whole = len(trace) == round(intervals.requests.sum())
    rows = slice(first, None if is_whole else last + 1)
    return {metric: found.rows(rows) for metric, found in intervals.latency_ms.items()}


def compared(result: Replay) -> Iterator[MeasuredLatency]:
    """A log's medians, which a client's stalls do not move; or the means, which metrics sum."""
    for metric, logged in logged_ms(result.trace).items():
        predicted = result.latency_ms(metric)
        if (both := np.isfinite(logged + predicted) & (logged > 0)).sum() >= FEWEST:
            was, would = (float(np.median(ms[both])) for ms in (logged, predicted))
            yield {"metric": metric, "statistic": "p50", "measured_ms": was, "predicted_ms": would}
    for metric, found in histograms(result.trace).items():
        # Engines differ in whether a verify step's tokens are one gap or several.
        unlike = metric == "itl" and result.deployment.num_speculative_tokens
        if found.counts.sum() >= FEWEST and found.sums.sum() > 0 and not unlike:
            was = float(found.sums.sum() / found.counts.sum())
            if mean := samples(result, metric).served().statistic(None):
                yield {
                    "metric": metric,
                    "statistic": "mean",
                    "measured_ms": was,
                    "predicted_ms": mean,
                }


def judge_measured(trace: Trace, objective: Objective) -> MeasuredSlo:
    row: MeasuredSlo = {"slo": str(objective), "verdict": "not measured"}
    metrics, logged, binned = dict(objective.limits_ms), logged_ms(trace), histograms(trace)
    if metrics.keys() <= logged.keys():
        return _of_log(trace, objective, logged) or row
    if not metrics.keys() & binned.keys() or objective.scope or not trace.metered:
        return row
    step_s = trace.metered.intervals.step_s
    if not objective.attainment:
        return _of_histogram(binned[objective.metric], objective, step_s) or row

    def verdicts(percentile: float) -> set[str]:
        each = (
            Objective((limit,), percentile, window_s=objective.window_s)
            for limit in metrics.items()
        )
        return {judge_measured(trace, alone)["verdict"] for alone in each}

    # Histograms do not say whether the requests that miss one limit are those that miss another.
    assert objective.percentile is not None
    if "missed" in verdicts(objective.percentile):
        return row | {"verdict": "missed"}
    met = verdicts(100 - (100 - objective.percentile) / len(metrics)) == {"met"}
    return row | {"verdict": "met" if met else "unclear"}


def _of_log(trace: Trace, objective: Objective, logged: dict[str, Array]) -> MeasuredSlo | None:
    buckets, values = (
        split_into_buckets(trace, objective, trace.arrival_ns),
        logged[objective.metric],
    )
    if objective.attainment:  # one token has no TPOT, and meets any limit on it
        values = np.max(
            [
                np.where((metric == "tpot") & (trace.output_tokens == 1), 0, logged[metric]) / limit
                for metric, limit in objective.limits_ms
            ],
            axis=0,
        )
    if not (kept := ~np.isnan(values) & (buckets.of_request != OUTSIDE)).any():
        return None
    with np.errstate(invalid="ignore"):  # a window in which nothing was measured
        found = figures_of(
            buckets, values[kept], np.ones(kept.sum(), int), buckets.of_request[kept]
        )
    return _row(buckets, found, found)


def _of_histogram(found: Histogram, objective: Objective, step_s: float) -> MeasuredSlo | None:
    """Judged twice: with every value at the bottom of its bin, and at the top."""
    counts, width = whole(found.counts), objective.window_s or np.inf
    window = (np.arange(len(counts)) * step_s / width + 1e-9).astype(np.int64)
    used, window = np.unique(window, return_inverse=True)
    buckets = Buckets(objective, window, used * (objective.window_s or 0), np.full(len(used), ""))
    low, high = np.nextafter(found.low, np.inf), found.high
    interval, bins = np.nonzero(counts)
    low, high = low[bins], high[bins]
    if objective.percentile is None and not np.isnan(found.sums).any():
        low = high = found.sums[interval] / counts.sum(axis=1)[interval]
    if not len(interval):
        return None
    least, most = (
        figures_of(buckets, values, counts[interval, bins], window[interval])
        for values in (low, high)
    )
    if step_s > width:  # a short window may be worse than the interval around it
        most = replace(most, value=np.full(len(used), np.inf), use=np.full(len(used), np.inf))
    return _row(buckets, least, most)


def _row(buckets: Buckets, least: BucketFigures, most: BucketFigures) -> MeasuredSlo:
    objective, worst = buckets.objective, int(np.lexsort((most.use, least.use))[-1])
    row: MeasuredSlo = {
        "slo": str(objective),
        "verdict": "missed" if least.use.max() > 1 else "met" if most.use.max() <= 1 else "unclear",
    }
    if objective.attainment:
        row["attained"] = float(np.nanmin(least.value))
    else:
        row["range_ms"] = [round(float(least.value.max()), 6), finite(float(most.value.max()))]
    if objective.window_s:
        row["start_s"] = float(buckets.start_s[worst])
    return row
