"""One pool's replicas. Each advances only when something depends on it.

Methods take a replica's place in the list, which is its number unless an autoscaler has moved it.
"""

from typing import NamedTuple

import numpy as np

from planner.cost.work import NO_WORK
from planner.simulator.executor import new_executor
from planner.simulator.indices import Indices, no_indices
from planner.simulator.jit import Array, Record, allocating, struct, wide, zeros
from planner.simulator.kv_cache import new_kv_cache
from planner.simulator.kv_settings import KvStates
from planner.simulator.ledger import PARTS, STEP_UNDER_WAY, Ledger
from planner.simulator.meter import STEP_ROW, Meter
from planner.simulator.queue import new_queue
from planner.simulator.rank import new_rank
from planner.simulator.replica import Replica, new_replica
from planner.simulator.request import NEVER, NOBODY
from planner.simulator.scheduler import new_scheduler
from planner.simulator.sent_prefixes import SentPrefixes, new_sent_prefixes
from planner.simulator.settings import REMEMBERS_PROMPTS
from planner.simulator.texts import PrefixIds
from planner.simulator.timeline import Timeline
from planner.simulator.tournament import Tournament, filled, widened


class PoolArrays(NamedTuple):
    """What Python lends a pool for the length of a run. Those that it does not need are empty."""

    settings: Array  # one record of `Settings` and `KvSettings`
    rates: Array  # one record of `Rates` and `Pricing`
    curve: Array
    shared: Array
    requests: Array
    limits: Array
    tiers: Array
    queue_ranks: Array
    prefixes: PrefixIds
    draws: Array  # two random numbers for each request
    sessions: Array  # each request's, or NOBODY
    rank_of_session: Array
    kv_states: KvStates
    rank_of: Array  # each request's, numbered through the pool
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
    slots: Indices  # where each is in that list, by its number
    live: int  # the first so many take requests; the others are draining or gone
    loads: Tournament  # unfinished requests of each live one, true until its horizon
    horizons: Tournament
    ended: Indices  # requests that the fleet has yet to collect
    received: Indices
    chosen: tuple[int, int]  # the replica and rank of the latest request
    sent: list[SentPrefixes]  # to each rank, if the router remembers
    routed: int  # requests that the router has made a note of
    reached: int  # the ranks from this one on never had a request, so they have nothing cached

    def advance(self, number: int, until: int) -> bool:
        """False if out of fuel."""
        replica = self.replicas[number]
        done = replica.advance(until)
        self.loads.set(number, replica.unfinished() if number < self.live else NEVER)
        self.horizons.set(number, replica.horizon() if done else replica.executor.now)
        return done

    def take_stock(self, number: int) -> None:
        replica = self.replicas[number]
        self.loads.set(number, replica.unfinished() if number < self.live else NEVER)
        self.horizons.set(number, replica.horizon())

    def end(self, index: int, status: int) -> None:
        """End a request that is on no replica."""
        self.requests[index].status = status
        self.ended.append(index)

    def where(self, index: int) -> tuple[int, int]:
        """A request's replica, and its rank there. The first is NOBODY until it has one."""
        rank, ranks = wide(self.arrays.rank_of[index]), wide(self.settings.ranks)
        return NOBODY if rank < 0 else wide(self.slots.items[rank // ranks]), rank % ranks

    def abort(self, index: int, status: int, now: int) -> None:
        number, place = self.where(index)
        self.replicas[number].caught_up(place).finish(index, status)
        self.replicas[number].wake(now)
        self.take_stock(number)

    def drain_from(self, first: int) -> None:
        """Send no more requests to the live replicas from this one on."""
        for number in range(first, self.live):
            self.loads.set(number, wide(NEVER))
        self.live, known = first, self.arrays.rank_of_session
        for session in range(len(known)):
            if known[session] >= first * self.settings.ranks:
                known[session] = NOBODY

    @allocating
    def serve(self, number: int) -> None:
        """Add a live replica with empty caches, of which the router remembers nothing."""
        arrays, slot, ranks = self.arrays, self.live, self.settings.ranks
        cold = _cold_replica(arrays, self.meter, self.timeline, self.ended, self.received, number)
        vacant = slot
        while vacant < len(self.replicas) and self.replicas[vacant].unfinished():
            vacant += 1
        if vacant == len(self.replicas):
            self.replicas.append(cold)
        if vacant == len(self.loads.values):
            self.loads, self.horizons = widened(self.loads), widened(self.horizons)
        if vacant != slot:  # one is still draining there
            self.replicas[vacant] = self.replicas[slot]
            self.slots.items[self.replicas[slot].executor.number // ranks] = vacant
            self.horizons.set(vacant, wide(self.horizons.values[slot]))
        while self.slots.size <= number:
            self.slots.append(slot)
        self.replicas[slot] = cold
        self.live += 1
        self.take_stock(slot)
        for rank in range(slot * ranks, self.live * ranks if len(self.sent) else 0):
            blank = new_sent_prefixes(self.settings, self.requests, arrays.prefixes)
            if rank == len(self.sent):
                self.sent.append(blank)
            self.sent[rank] = blank

    def lose_replica(self, now: int, retries: Indices) -> None:
        self.drain_from(self.live - 1)
        replica = self.replicas[self.live]
        for place in range(self.settings.ranks):
            replica.caught_up(place)
            replica.ranks[place].evacuate(now, retries)
        self.meter.totals[0].retries += retries.size
        self.horizons.set(self.live, wide(NEVER))


@allocating
def _cold_replica(
    arrays: PoolArrays,
    meter: Meter,
    timeline: Timeline,
    ended: Indices,
    received: Indices,
    number: int,
) -> Replica:
    settings, requests = arrays.settings[0], arrays.requests
    ranks = []
    for rank in range(number * settings.ranks, (number + 1) * settings.ranks):
        kv = new_kv_cache(settings, requests, arrays.prefixes, arrays.kv_states)
        waiting = new_queue(settings, requests, arrays.tiers, arrays.queue_ranks)
        scheduler = new_scheduler(kv, waiting, arrays.limits, ended, received)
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
            decodes=NO_WORK,
        )
        ranks.append(new_rank(new_executor(rank, scheduler, meter, ledger)))
    return new_replica(ranks)


@allocating
def new_replica_set(arrays: PoolArrays) -> ReplicaSet:
    settings, requests = arrays.settings[0], arrays.requests
    rows, ended, received = zeros(16, STEP_ROW), no_indices(), no_indices()
    meter = Meter(
        arrays.rates[0],
        arrays.curve,
        arrays.shared,
        settings.ranks,
        settings.overlap,
        arrays.gaps,
        arrays.totals,
        rows,
        rows_used=0,
        fuel=0,
    )
    timeline = Timeline(arrays.bins, requests[0].arrival, 1)
    replicas, slots = [], no_indices()
    for number in range(settings.replicas):
        replicas.append(_cold_replica(arrays, meter, timeline, ended, received, number))
        slots.append(number)
    loads, horizons = filled(settings.replicas, wide(0)), filled(settings.replicas, wide(NEVER))
    live, sent = settings.replicas, []
    for _ in range(live * settings.ranks if settings.router in REMEMBERS_PROMPTS else 0):
        sent.append(new_sent_prefixes(settings, requests, arrays.prefixes))
    return ReplicaSet(
        settings,
        arrays,
        requests,
        meter,
        timeline,
        replicas,
        slots,
        live,
        loads,
        horizons,
        ended,
        received,
        (0, 0),
        sent,
        routed=0,
        reached=0,
    )
