"""A measured serving run: what was sent to which deployment, and what came of it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from planner.errors import InputError, check_range, unknown
from planner.trace.formats import CANCELLED
from planner.trace.trace import MAX_TOKENS, Trace

LABELS = {
    "ttft_mean_ms": "Mean TTFT",
    "ttft_p50_ms": "p50 TTFT",
    "ttft_p99_ms": "p99 TTFT",
    "tpot_mean_ms": "Mean TPOT",
    "tpot_p50_ms": "p50 TPOT",
    "tpot_p99_ms": "p99 TPOT",
    "e2e_mean_ms": "Mean end-to-end",
    "throughput_rps": "Throughput",
}
METRICS = tuple(LABELS)
ARRIVALS = ("even", "poisson", "closed")
FEWEST_IN_PART = 20
MOST_REQUESTS = 5_000_000
AT_ONCE = 0.1  # a client's longest pause between requests, as a share of their latency


@dataclass(frozen=True)
class Load:
    """What a benchmark client was told to send."""

    arrival: str
    prompt_tokens: int
    output_tokens: int
    length_spread: float = 0.0  # lengths are uniform within this share of nominal
    rate_rps: float | None = None
    concurrency: int | None = None
    duration_s: float | None = None  # only requests that finish by then count
    distinct_prompts: int | None = None
    requests: int | None = None  # in all, where the run ended by count

    def __post_init__(self) -> None:
        if self.arrival not in ARRIVALS:
            raise unknown("arrival", self.arrival, ARRIVALS)
        needed = "concurrency" if self.arrival == "closed" else "rate_rps"
        if not getattr(self, needed):
            raise InputError(f"{self.arrival} arrivals need {needed}.")
        for name in ("prompt_tokens", "output_tokens"):
            check_range(name, getattr(self, name), 1, MAX_TOKENS // 2)
        check_range("length_spread", self.length_spread, 0, 1)
        check_range("rate_rps", self.rate_rps, 1e-4, 1e6)
        check_range("concurrency", self.concurrency, 1, 100_000)
        check_range("duration_s", self.duration_s, 1e-3, 1e6)
        check_range("distinct_prompts", self.distinct_prompts, 1, MOST_REQUESTS)
        check_range("requests", self.requests, 1, MOST_REQUESTS)


@dataclass(frozen=True)
class Sent:
    """The requests that were sent, of which `counted` make up the measured figures."""

    trace: Trace
    counted: Any  # indices
    clients: int | None = None  # of a closed loop, whose arrivals follow the server's speed


@dataclass(frozen=True)
class BenchmarkRun:
    name: str
    settings: Mapping[str, Any]  # those of `Deployment`, as far as they are recorded
    load: Load | Sent
    measured: Mapping[str, float]
    server: str = ""  # runs of one server share its unrecorded settings
    mix: str = ""  # runs of one mix are held out together
    saturated: bool = False
    scored: bool = True
    assumed: tuple[str, ...] = ()  # sentences on what stands in for blanks
    unmodelled: str = ""  # why its description makes no settings


def figures(ttft_ms: Any, e2e_ms: Any, output_tokens: Any, pooled: bool) -> dict[str, float]:
    """A run's latency figures from its requests'. NaN marks a latency that is not known.

    Mean TPOT is over requests, as in `vllm bench serve`, or `pooled` over all their tokens.
    """
    gaps = np.where(output_tokens > 1, output_tokens - 1, np.nan)
    found = {}
    for name, values in (("ttft", ttft_ms), ("tpot", (e2e_ms - ttft_ms) / gaps), ("e2e", e2e_ms)):
        if (known := ~np.isnan(values)).any():
            weights = gaps[known] if name == "tpot" and pooled else None
            found[f"{name}_mean_ms"] = float(np.average(values[known], weights=weights))
            p50, p99 = np.percentile(values[known], (50, 99)).tolist()
            found |= {f"{name}_p50_ms": p50, f"{name}_p99_ms": p99}
    return {name: value for name, value in found.items() if name in METRICS and value > 0}


def runs_of_trace(
    trace: Trace, settings: Mapping[str, Any], parts: int = 1, on_time: bool = False
) -> list[BenchmarkRun]:
    """A log with measured latencies, as one run or as several that follow each other.

    `on_time` says that the arrivals are known not to have followed the server's speed.
    """
    blank = np.full(len(trace), np.nan)
    ttft, e2e = (blank if ms is None else ms for ms in (trace.ttft_ms, trace.e2e_ms))
    timed = np.flatnonzero(~(np.isnan(ttft) & np.isnan(e2e)))
    if not len(timed):
        raise InputError(
            "The log has no measured latencies. Give it ttft_ms and e2e_ms columns, or give a "
            "table of runs with a column such as tpot_mean_ms. Scaling a log drops its latencies."
        )
    runs, clients = [], None if on_time else closed_loop_clients(trace)
    # The requests that a benchmark cut off are not replayed, so its last ones would run too free.
    before_the_end = timed[trace.arrival_ns[timed] + 1e6 * e2e[timed] <= trace.arrival_ns[-1]]
    if CANCELLED in trace.skipped and not on_time and len(before_the_end) > len(timed) / 2:
        timed = before_the_end
    for counted in np.array_split(timed, min(parts, math.ceil(len(timed) / FEWEST_IN_PART))):
        name = f"requests {counted[0] + 1:,} to {counted[-1] + 1:,}"
        measured = figures(ttft[counted], e2e[counted], trace.output_tokens[counted], pooled=False)
        runs.append(BenchmarkRun(name, settings, Sent(trace, counted, clients), measured, mix=name))
    if not all(run.measured for run in runs):
        raise InputError("The log's measured latencies are zero. Check their columns.")
    return runs


def closed_loop_clients(trace: Trace) -> int | None:
    """How many clients sent the log, if each sent a request as soon as its last one ended.

    Replayed at those times, a slightly slower prediction would queue without bound.
    """
    if trace.e2e_ms is None or np.isnan(trace.e2e_ms).any():
        return None
    starts = trace.arrival_ns / 1e6
    ends = np.sort(starts + trace.e2e_ms)
    clients = int((np.arange(1, len(trace) + 1) - np.searchsorted(ends, starts, "right")).max())
    if clients < 1 or len(trace) < max(1.5 * clients, clients + 3):
        return None
    pauses, gaps = starts[clients:] - ends[:-clients], np.diff(starts)
    # Random arrivals fall short of their peak by a share of about 2 / √clients.
    at_once = np.percentile(pauses, 80) < min(AT_ONCE, 0.7 / clients**0.5) * np.median(trace.e2e_ms)
    # At an even rate too, a request starts just after another has ended, but no burst comes first.
    even = np.percentile(np.abs(gaps - gaps.mean()), 80) < 0.5 * gaps.mean()
    even &= gaps[:clients].mean() > 0.8 * gaps.mean()
    return clients if at_once and (clients == 1 or not even) else None
