"""Sessions from a log's columns: which turn waits for which, and for how long."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from planner.trace.trace import NS, Ints, Sessions, Trace, earlier_alike


def with_sessions(trace: Trace, ids: Ints, think_s: NDArray[np.float64] | None) -> Trace:
    """Link each turn that has a pause to its session's turn before. Session -1 is none."""
    if (ids < 0).all():
        return trace
    pause = np.full(len(trace), np.nan) if think_s is None else think_s * NS
    previous = np.where((ids >= 0) & (pause >= 0), earlier_alike(ids), -1)
    think_ns = np.rint(np.where(previous >= 0, pause, 0)).astype(np.int64)
    return replace(trace, sessions=Sessions(ids.astype(np.int32), previous, think_ns))
