"""The engine's door: build a fleet from arrays, and run it to the end in slices."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from planner.engine.fleet import new_fleet, run_slice
from planner.engine.jit import Array, Record, boxed, is_cached
from planner.engine.meter import GAP, GAP_BINS, TOTALS
from planner.engine.settings import Rates, Settings

# Some tens of milliseconds. Between slices Python draws progress and hears Ctrl-C.
SLICE_FUEL = 2_000_000


@dataclass(frozen=True)
class Measured:
    """What a run leaves besides the timestamps that it writes into the requests."""

    gaps: Array  # the occupied bins of the histogram of gaps between tokens, shortest first
    totals: Record
    step_rows: Array


def is_compiled() -> bool:
    return is_cached(run_slice)


def run(
    settings: Settings,
    rates: Rates,
    curve: Array,
    requests: Array,
    prefix_ids: Array,
    progress: Callable[[float], None] | None = None,
) -> Measured:
    gaps, totals = np.zeros(GAP_BINS, GAP), np.zeros(1, TOTALS)
    boxes = boxed(settings), boxed(rates)  # the fleet points into these until the run ends
    fleet = new_fleet(*boxes, curve, requests, prefix_ids, gaps, totals)
    done = False
    while not done:
        done, ended, rows = run_slice(fleet, SLICE_FUEL)
        if progress:
            progress(ended / len(requests))
    return Measured(gaps[gaps["tokens"] > 0], totals[0], rows)
