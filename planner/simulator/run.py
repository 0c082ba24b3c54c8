"""The simulator's door: build a fleet from arrays, and run it to the end in slices."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from planner.cost.work import Rates
from planner.errors import InputError
from planner.simulator.autoscaler import LIFE, MOST_TICKS
from planner.simulator.clients import Releases
from planner.simulator.fleet import Fleet, Kept, new_fleet, run_slice
from planner.simulator.interrupts import compiling, interruptible
from planner.simulator.jit import Array, Record, boxed, entry, is_cached, is_loaded
from planner.simulator.kv_settings import KvSettings, kv_states
from planner.simulator.ledger import ACCOUNT, PARTS
from planner.simulator.meter import GAP, GAP_BINS, TOTALS
from planner.simulator.replica_set import PoolArrays
from planner.simulator.request import NEVER, NOBODY
from planner.simulator.settings import FleetSettings, Pricing, Scaling, Settings
from planner.simulator.texts import PrefixIds
from planner.simulator.timeline import no_bins

# Some tens of milliseconds. Between slices Python draws progress and hears Ctrl-C.
SLICE_FUEL = 2_000_000
FIRST_SLICE_FUEL = 50_000

_start, _proceed = entry(new_fleet), entry(run_slice)


@dataclass(frozen=True)
class PoolJob:
    settings: Settings
    kv: KvSettings
    rates: Rates  # in nanoseconds
    pricing: Pricing
    curve: Array
    shared: Array
    requests: Array
    limits: Array
    tiers: Array
    queue_ranks: Array
    prefixes: PrefixIds
    draws: Array
    sessions: Array


@dataclass(frozen=True)
class Job:
    settings: FleetSettings
    main: PoolJob
    prefill: PoolJob | None
    transfers: Array  # with a prefill pool, the time that each request's KV takes on its link
    releases: Releases
    scaling: Scaling


@dataclass(frozen=True)
class Measured:
    """What a run leaves of one pool, besides the timestamps that it writes into the requests."""

    gaps: Array  # occupied bins of the histograms of gaps between tokens
    gap_groups: Array  # the group of requests that each of those bins is about
    totals: Record
    step_rows: Array
    loaded: Array  # with offloading, the tokens that each request took from host memory
    # The rest is filled in only under `Settings.explain`.
    admitted: Array
    parts: Array
    first_parts: Array
    bins: Array  # of the timeline
    bin_edges: Array
    # Only with an autoscaler.
    lives: Array = field(default_factory=lambda: np.zeros(0, LIFE))
    replica_of: Array = None  # each request's number there, or NOBODY

    def of_requests(self, rows: Array) -> Self:
        """The same, with what is kept per request taken from these rows."""
        names = ("loaded", "admitted", "parts", "first_parts")
        kept = {name: getattr(self, name) for name in names}
        return replace(self, **{name: array[rows] for name, array in kept.items() if len(array)})


@dataclass(frozen=True)
class SoFar:
    """A run between two of its slices."""

    requests: Array  # those that have arrived; in a closed loop all, the unsent without tokens
    sent: Array  # when each was: until it ends, a decode pool's row says when it came there
    totals: tuple[Record, ...]  # of the main pool, and of any prefill pool


def is_compiled() -> bool:
    return is_cached(_proceed)


def is_kept() -> bool:
    """Whether there is a folder in which compiled code outlives the process."""
    return bool(_proceed.stats.cache_path)  # type: ignore[attr-defined]


@interruptible()
def run(
    job: Job,
    progress: Callable[[float], None] | None = None,
    watch: Callable[[SoFar], None] | None = None,
) -> tuple[Measured, Measured | None, int]:
    """Return what the main pool and the prefill pool measured, and the links' busy time.

    `watch` is called after each slice but the last, and may raise to stop.
    """
    # The fleet points into these until the run ends.
    settings, main = boxed(job.settings, job.scaling), _arrays(job.main, job)
    first = _arrays(job.prefill, job) if job.prefill else main

    def prepare() -> Fleet:
        fleet = _start(settings, main, first, job.transfers, job.releases)
        _proceed(fleet, 0)
        return fleet

    fleet = prepare() if is_loaded(_proceed) else compiling(prepare)
    done, fuel, requests = False, min(FIRST_SLICE_FUEL, SLICE_FUEL), main.requests
    totals = (main.totals[0], first.totals[0]) if job.prefill else (main.totals[0],)
    while not done:
        done, arrived, ended, link_time, kept, kept_first, (lives, ticks) = _proceed(fleet, fuel)
        fuel = min(fuel + fuel // 8, SLICE_FUEL)
        if ticks == MOST_TICKS:
            raise InputError(f"The autoscaler would look {ticks:,} times. Lengthen its interval.")
        if progress:
            progress(ended / len(requests))
        if watch and not done:
            watch(SoFar(requests[:arrived], first.requests["arrival"][:arrived], totals))
    measured = _measured(main, kept)
    if len(lives):
        measured = replace(
            measured, lives=lives, replica_of=main.rank_of // job.main.settings.ranks
        )
    return measured, _measured(first, kept_first) if job.prefill else None, link_time


def _arrays(pool: PoolJob, job: Job) -> PoolArrays:
    count, groups = len(pool.requests), int(pool.requests["group"].max()) + 1
    tracked = job.settings.timeout or job.prefill or job.scaling.interval
    accounts = np.zeros(count if pool.settings.explain else 0, ACCOUNT)
    accounts["admitted"] = NEVER
    return PoolArrays(
        boxed(pool.settings, pool.kv),
        boxed(pool.rates, pool.pricing),
        pool.curve,
        pool.shared,
        pool.requests,
        pool.limits,
        pool.tiers,
        pool.queue_ranks,
        pool.prefixes,
        pool.draws,
        pool.sessions,
        rank_of_session=np.full(pool.sessions.max(initial=NOBODY) + 1, NOBODY, np.int32),
        kv_states=kv_states(pool.kv, count),
        rank_of=np.full(count if tracked else 0, NOBODY, np.int32),
        gaps=np.zeros(groups * GAP_BINS, GAP),
        totals=np.zeros(1, TOTALS),
        bins=no_bins(),
        accounts=accounts,
        parts=np.zeros((len(accounts), PARTS), np.int64),
        first_parts=np.zeros((len(accounts), PARTS), np.int64),
    )


def _measured(arrays: PoolArrays, kept: Kept) -> Measured:
    occupied, (step_rows, width) = np.flatnonzero(arrays.gaps["tokens"]), kept
    return Measured(
        arrays.gaps[occupied],
        occupied // GAP_BINS,
        arrays.totals[0],
        step_rows,
        arrays.kv_states.offload["loaded"],
        arrays.accounts["admitted"],
        arrays.parts,
        arrays.first_parts,
        arrays.bins,
        arrays.requests["arrival"][0] + float(width) * np.arange(len(arrays.bins) + 1),
    )
