"""The engine's door: build a fleet from arrays, and run it to the end in slices."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from planner.simulator.fleet import Fleet, new_fleet, run_slice
from planner.simulator.interrupts import compiling, interruptible
from planner.simulator.jit import Array, Record, boxed, entry, is_cached, is_loaded
from planner.simulator.ledger import ACCOUNT, PARTS
from planner.simulator.meter import GAP, GAP_BINS, TOTALS
from planner.simulator.request import NEVER
from planner.simulator.settings import LEAST_LOADED, RUNNING_FIRST, Rates, Settings
from planner.simulator.timeline import no_bins

# Some tens of milliseconds. Between slices Python draws progress and hears Ctrl-C.
SLICE_FUEL = 2_000_000
FIRST_SLICE_FUEL = 50_000

_BUILDS = {name: (entry(new_fleet, name), entry(run_slice, name)) for name in ("lean", "full")}


@dataclass(frozen=True)
class Job:
    settings: Settings
    rates: Rates
    curve: Array
    requests: Array
    prefix_ids: Array
    draws: Array
    mishaps: Array
    keep_homes: bool


@dataclass(frozen=True)
class Measured:
    """What a run leaves besides the timestamps that it writes into the requests."""

    gaps: Array  # occupied bins of the histograms of gaps between tokens
    gap_groups: Array  # the group of requests that each of those bins is about
    totals: Record
    step_rows: Array
    homes: Array
    # The rest is filled in only under `Settings.explain`.
    admitted: Array
    parts: Array
    first_parts: Array
    bins: Array  # of the timeline
    bin_edges: Array

    def of_requests(self, rows: Array) -> Self:
        """The same, with what is kept per request taken from these rows."""
        kept = {name: getattr(self, name) for name in ("homes", "admitted", "parts", "first_parts")}
        return replace(self, **{name: array[rows] for name, array in kept.items() if len(array)})


def build_for(policy: int, router: int) -> str:
    return "lean" if policy == RUNNING_FIRST and router <= LEAST_LOADED else "full"


def is_compiled(build: str) -> bool:
    return is_cached(_BUILDS[build][1])


def is_kept() -> bool:
    """Whether there is a folder in which compiled code outlives the process."""
    return bool(_BUILDS["lean"][1].stats.cache_path)  # type: ignore[attr-defined]


@interruptible()
def run(
    job: Job,
    progress: Callable[[float], None] | None = None,
    watch: Callable[[Array], None] | None = None,
) -> Measured:
    """`watch` sees the requests that have arrived after each slice, and may raise to stop."""
    settings, requests = job.settings, job.requests
    groups = int(requests["group"].max()) + 1
    gaps, totals, bins = np.zeros(groups * GAP_BINS, GAP), np.zeros(1, TOTALS), no_bins()
    homes = np.zeros(len(requests) * (job.keep_homes or len(job.mishaps) > 0), np.int32)
    accounts = np.zeros(len(requests) * settings.explain, ACCOUNT)
    accounts["admitted"] = NEVER
    parts, first_parts = (np.zeros((len(accounts), PARTS), np.int64) for _ in range(2))

    build = build_for(settings.policy, settings.router)
    start, proceed = _BUILDS[build]
    # The fleet points into these until the run ends.
    boxes = boxed(settings, lean=build == "lean"), boxed(job.rates)
    inputs = requests, job.curve, job.prefix_ids, job.draws, job.mishaps

    def prepare() -> Fleet:
        fleet = start(boxes, inputs, (gaps, totals, homes, bins, accounts, parts, first_parts))
        proceed(fleet, 0)
        return fleet

    fleet = prepare() if is_loaded(proceed) else compiling(prepare)
    done, fuel = False, min(FIRST_SLICE_FUEL, SLICE_FUEL)
    while not done:
        done, arrived, ended, rows, width = proceed(fleet, fuel)
        fuel = min(fuel + fuel // 2, SLICE_FUEL)
        if progress:
            progress(ended / len(requests))
        if watch and not done:
            watch(requests[:arrived])
    occupied = np.flatnonzero(gaps["tokens"])
    return Measured(
        gaps[occupied],
        occupied // GAP_BINS,
        totals[0],
        rows,
        homes,
        accounts["admitted"],
        parts,
        first_parts,
        bins,
        requests["arrival"][0] + float(width) * np.arange(len(bins) + 1),
    )
