"""One pool's replicas. Each advances only when something depends on it."""

from typing import NamedTuple

import numpy as np

from planner.simulator.block_pool import PrefixIds
from planner.simulator.executor import new_executor
from planner.simulator.indices import Indices, no_indices
from planner.simulator.jit import Array, Record, allocating, struct, wide, zeros
from planner.simulator.kv_cache import new_kv_cache
from planner.simulator.ledger import PARTS, STEP_UNDER_WAY, Ledger
from planner.simulator.meter import STEP_ROW, Meter
from planner.simulator.policies import new_policy
from planner.simulator.queue import new_queue
from planner.simulator.replica import Replica
from planner.simulator.request import NEVER
from planner.simulator.scheduler import new_scheduler
from planner.simulator.timeline import Timeline
from planner.simulator.tournament import Tournament, filled


class PoolArrays(NamedTuple):
    """What Python lends a pool for the length of a run. Those that it does not need are empty."""

    settings: Array  # one record of `Settings` and `KvSettings`
    rates: Array  # one record of `Rates` and `Pricing`
    curve: Array
    requests: Array
    tiers: Array
    prefixes: PrefixIds
    draws: Array  # two random numbers for each request
    sliding_states: Array
    replica_of: Array
    gaps: Array
    totals: Array
    bins: Array
    accounts: Array
    parts: Array
    first_parts: Array


@struct
class ReplicaSet:
    settings: Record
    arrays: PoolArrays
    requests: Array
    meter: Meter
    timeline: Timeline
    replicas: list[Replica]
    live: int  # the first so many
    loads: Tournament  # unfinished requests of each replica, true until its horizon
    horizons: Tournament
    ended: Indices  # requests that the fleet has yet to collect
    received: Indices
    chosen: int  # the replica of the latest request

    def advance(self, number: int, until: int) -> bool:
        """False if out of fuel."""
        replica = self.replicas[number]
        done = replica.advance(until)
        self.loads.set(number, replica.scheduler.unfinished())
        self.horizons.set(number, replica.horizon() if done else replica.executor.now)
        return done

    def take_stock(self, number: int) -> None:
        replica = self.replicas[number]
        self.loads.set(number, replica.scheduler.unfinished())
        self.horizons.set(number, replica.horizon())

    def end(self, index: int, status: int) -> None:
        """End a request that is on no replica."""
        self.requests[index].status = status
        self.ended.append(index)

    def abort(self, number: int, index: int, status: int, now: int) -> None:
        self.replicas[number].scheduler.finish(index, status)
        self.replicas[number].wake(now)
        self.take_stock(number)

    def lose_replica(self, now: int, retries: Indices) -> None:
        self.live -= 1
        self.replicas[self.live].evacuate(now, retries)
        self.meter.totals[0].retries += retries.size
        self.loads.set(self.live, wide(NEVER))
        self.horizons.set(self.live, wide(NEVER))


@allocating
def new_replica_set(arrays: PoolArrays) -> ReplicaSet:
    settings, requests = arrays.settings[0], arrays.requests
    rows, ended, received = zeros(16, STEP_ROW), no_indices(), no_indices()
    meter = Meter(
        arrays.rates[0], arrays.curve, settings.overlap, arrays.gaps, arrays.totals, rows, 0, 0
    )
    timeline = Timeline(arrays.bins, requests[0].arrival, 1)
    replicas = []
    for number in range(settings.replicas):
        kv = new_kv_cache(settings, requests, arrays.prefixes, arrays.sliding_states)
        scheduler = new_scheduler(kv, new_queue(settings, requests, arrays.tiers), ended, received)
        ledger = Ledger(
            scheduler,
            meter,
            timeline,
            arrays.accounts,
            arrays.parts,
            arrays.first_parts,
            clocks=zeros(PARTS, np.int64),
            settled=0,
            idle_part=STEP_UNDER_WAY,
            last_prefill_end=0,
        )
        executor = new_executor(number, scheduler, meter, ledger)
        replicas.append(Replica(settings, scheduler, new_policy(scheduler), executor, False, 0, 0))
    loads, horizons = filled(settings.replicas, wide(0)), filled(settings.replicas, wide(NEVER))
    live = settings.replicas
    return ReplicaSet(
        settings,
        arrays,
        requests,
        meter,
        timeline,
        replicas,
        live,
        loads,
        horizons,
        ended,
        received,
        0,
    )
