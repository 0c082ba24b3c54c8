"""Cutting and scaling a trace."""

from dataclasses import replace

import numpy as np

from planner.errors import check_range
from planner.trace.trace import NS, Trace


def scale_rate(trace: Trace, k: float) -> Trace:
    """Divide arrival times by `k`."""
    check_range("--rate-scale", k, 1e-6, 1e9)
    if k == 1:
        return trace
    return replace(trace, arrival_ns=np.rint(trace.arrival_ns / k).astype(np.int64))


def busiest(trace: Trace, seconds: float) -> Trace:
    """The window of that length with the most requests, starting at time zero."""
    arrival = trace.arrival_ns
    ends = np.searchsorted(arrival, arrival + round(seconds * NS))
    start = int(np.argmax(ends - np.arange(len(trace))))
    part = trace.take(np.arange(start, ends[start]))
    return replace(part, arrival_ns=part.arrival_ns - part.arrival_ns[0])
