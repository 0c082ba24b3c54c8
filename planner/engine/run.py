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
FIRST_SLICE_FUEL = 50_000


@dataclass(frozen=True)
class Measured:
    """What a run leaves besides the timestamps that it writes into the requests."""

    gaps: Array  # occupied bins of the histograms of gaps between tokens
    gap_groups: Array  # the group of requests that each of those bins is about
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
    watch: Callable[[Array], None] | None = None,
) -> Measured:
    """`watch` sees the requests that have arrived after each slice, and may raise to stop."""
    groups = int(requests["group"].max()) + 1
    gaps, totals = np.zeros(groups * GAP_BINS, GAP), np.zeros(1, TOTALS)
    boxes = boxed(settings), boxed(rates)  # the fleet points into these until the run ends
    fleet = new_fleet(*boxes, curve, requests, prefix_ids, gaps, totals)
    done, fuel = False, min(FIRST_SLICE_FUEL, SLICE_FUEL)
    while not done:
        done, arrived, ended, rows = run_slice(fleet, fuel)
        fuel = min(fuel + fuel // 2, SLICE_FUEL)
        if progress:
            progress(ended / len(requests))
        if watch and not done:
            watch(requests[:arrived])
    occupied = np.flatnonzero(gaps["tokens"])
    return Measured(gaps[occupied], occupied // GAP_BINS, totals[0], rows)
