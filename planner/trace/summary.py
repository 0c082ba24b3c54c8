"""What a trace holds, in a few figures."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from planner.trace.hashes import reusable_tokens
from planner.trace.lru import HitCurve
from planner.trace.shape import fullest
from planner.trace.trace import NS, Trace


def summarize(trace: Trace) -> dict[str, Any]:
    """The result of `trace inspect --json`. Figures that a trace cannot give are None."""
    span, prefixes = trace.span_s, trace.prefixes
    window = 60 if span >= 600 else 10 if span >= 60 else 1
    return {
        "format": trace.format,
        "time_unit": trace.time_unit,
        "requests": len(trace),
        "prompt_tokens": int(trace.prompt_tokens.sum(dtype=np.int64)),
        "output_tokens": int(trace.output_tokens.sum(dtype=np.int64)),
        "span_s": span,
        "skipped": trace.skipped,
        "requests_per_s": {
            "mean": len(trace) / span if span else None,
            "peak": fullest(trace.arrival_ns, window * NS)[1] / window if span >= window else None,
            "peak_window_s": window,
        },
        "arrival_gap_cv": _variation(np.diff(trace.arrival_ns)) if span else None,
        "prompt_length": _distribution(trace.prompt_tokens),
        "output_length": _distribution(trace.output_tokens),
        "tokens_per_hash": prefixes.tokens_per_hash if prefixes else None,
        "reusable_prefix_tokens": reusable_tokens(prefixes, trace.prompt_tokens)
        if prefixes
        else None,
        "prefix_reuse": trace.prefix_reuse,
        "synthetic": trace.synthetic,
        "synthesized": trace.synthesized,
        "interval_s": trace.metered.intervals.blind_s if trace.metered else None,
        **_sessions(trace),
        "warnings": all_warnings(trace),
    }


def all_warnings(trace: Trace) -> list[str]:
    """With the one that a replay words for itself."""
    return [*([trace.metered.intervals.caveat()] if trace.metered else []), *trace.warnings]


def _sessions(trace: Trace) -> dict[str, Any]:
    sessions = trace.sessions
    if not sessions or not sessions.count:
        absent = ("session_turns", "session_span_s", "think_s", "turns_without_pause")
        return {"sessions": 0, **dict.fromkeys(absent)}
    rows = np.flatnonzero(sessions.id >= 0)
    rows = rows[np.argsort(sessions.id[rows], kind="stable")]
    _, first, turns = np.unique(sessions.id[rows], return_index=True, return_counts=True)
    times, pauses = trace.arrival_ns[rows], sessions.think_ns[sessions.previous >= 0]
    return {
        "sessions": len(turns),
        "session_turns": _distribution(turns),
        "session_span_s": _distribution((times[first + turns - 1] - times[first]) / NS),
        "think_s": _distribution(pauses / NS) if len(pauses) else None,
        "turns_without_pause": sessions.turns_without_pause,
    }


def cache_hit_rates(trace: Trace) -> dict[str, Any] | None:
    """What an LRU cache of each size would hit, for `trace inspect`. Metrics cannot show it."""
    if trace.has_counted_hits or not (curve := HitCurve.of(trace)):
        return None
    sizes = curve.doubling_sizes()
    rates = [curve.hit_rate(size) for size in sizes]
    return {"requests": curve.requests, "cache_tokens": sizes, "hit_rate": rates}


def rate_over_time(trace: Trace, bins: int) -> NDArray[np.float64]:
    """Requests per second in equal parts of a trace that spans some time."""
    since = np.linspace(0, trace.span_s * NS, bins + 1)[1:-1].astype(np.int64)
    edges = np.searchsorted(trace.arrival_ns, trace.arrival_ns[0] + since)
    return np.asarray(np.diff(edges, prepend=0, append=len(trace)) * (bins / trace.span_s))


def _variation(values: NDArray[np.int64]) -> float:
    return float(values.std() / values.mean())


def _distribution(values: NDArray[Any]) -> dict[str, float]:
    p50, p90, p99 = np.percentile(values, (50, 90, 99)).tolist()
    return {
        "mean": float(values.mean()),
        "p50": p50,
        "p90": p90,
        "p99": p99,
        "max": values.max().item(),
    }
