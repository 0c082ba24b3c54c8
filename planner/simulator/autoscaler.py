"""Grows and shrinks the main pool. A replica is starting, serving, draining or gone.

As in a Kubernetes ReplicaSet, those that are not ready are removed first, and then the newest. One
that drains takes no more requests, and advances like any other until it has none.
"""

import numpy as np

from planner.simulator.events import READY, SCALE, Event, EventHeap
from planner.simulator.hpa import MILLI, Hpa, new_hpa
from planner.simulator.indices import Indices, no_indices
from planner.simulator.jit import (
    Array,
    Record,
    allocating,
    doubled,
    outlined,
    record_type,
    struct,
    wide,
    zeros,
)
from planner.simulator.replica_set import ReplicaSet
from planner.simulator.request import NEVER
from planner.simulator.settings import KV_USE, WAITING_REQUESTS

MOST_TICKS = 20_000_000
TICK_FUEL = 10

# One replica, by its number. What did not happen is at NEVER.
LIFE = record_type(asked=np.int64, ready=np.int64, removed=np.int64)


@struct
class Autoscaler:
    rule: Record
    hpa: Hpa
    pool: ReplicaSet
    heap: EventHeap
    lives: Array
    created: int  # of those
    active: Indices  # oldest first: the pool's live replicas, then those that are starting
    ticks: int

    @outlined
    def tick(self, now: int, ended: int) -> bool:
        """Look at the metric, and act. False if out of fuel, having only advanced replicas."""
        pool = self.pool
        if pool.meter.fuel <= 0 or not self.catch_up(now):
            return False
        pool.meter.fuel -= TICK_FUEL + pool.live
        size = self.hpa.decide(self.total(), pool.live, now)
        while self.active.size < size:
            self.ask(now)
        if self.active.size > size:
            self.shrink(size, now)
        self.ticks += 1
        if ended + pool.ended.size < len(pool.requests) and self.ticks < MOST_TICKS:
            self.heap.push(Event(now + self.rule.interval, SCALE, 0, 0))
        return True

    def catch_up(self, now: int) -> bool:
        """A count of requests is true until a replica's horizon. Queues and caches are not."""
        pool = self.pool
        while pool.horizons.lowest() <= now:
            if not pool.advance(pool.horizons.least(), now):
                return False
        for slot in range(pool.live if self.rule.metric in (WAITING_REQUESTS, KV_USE) else 0):
            if not pool.advance(slot, now):
                return False
        return True

    def total(self) -> int:
        total = wide(0)
        for slot in range(self.pool.live):
            total += self.measure(slot)
        return total

    def measure(self, slot: int) -> int:
        replica, settings, count = self.pool.replicas[slot], self.pool.settings, wide(0)
        for place in range(settings.ranks):
            scheduler = replica.ranks[place].scheduler
            if self.rule.metric == KV_USE:
                count += replica.caught_up(place).kv.pool.used()
            elif self.rule.metric == WAITING_REQUESTS:
                count += scheduler.unfinished() - scheduler.running.size
            else:
                count += scheduler.unfinished()
        whole = wide(settings.blocks * settings.ranks) if self.rule.metric == KV_USE else wide(1)
        return count * MILLI // whole

    def ask(self, now: int) -> None:
        self.heap.push(Event(now + self.rule.startup, READY, self.created, self.created))
        self.register(now, wide(NEVER))

    @allocating
    def register(self, asked: int, ready: int) -> None:
        if self.created == len(self.lives):
            self.lives = doubled(self.lives)
        life = self.lives[self.created]
        life.asked, life.ready, life.removed = asked, ready, NEVER
        self.active.append(self.created)
        self.created += 1

    def shrink(self, size: int, now: int) -> None:
        while self.active.size > size:
            self.lives[self.active.pop(self.active.size - 1)].removed = now
        if size < self.pool.live:
            self.pool.drain_from(size)

    @outlined
    def ready(self, number: int, now: int) -> None:
        if self.lives[number].removed == NEVER:
            self.lives[number].ready = now
            self.pool.serve(number)

    @outlined
    def replace_lost(self, now: int) -> None:
        """At once, as a ReplicaSet does: the HPA's count has not changed."""
        self.lives[self.active.pop(self.pool.live)].removed = now
        self.ask(now)


@allocating
def new_autoscaler(rule: Record, pool: ReplicaSet, heap: EventHeap) -> Autoscaler:
    """Without a rule it never acts."""
    hpa = new_hpa(rule, pool.live)
    scaler = Autoscaler(rule, hpa, pool, heap, zeros(4, LIFE), 0, no_indices(), 0)
    if rule.interval:
        for _ in range(pool.live):
            scaler.register(wide(rule.origin), wide(rule.origin))
        heap.push(Event(rule.origin + rule.interval, SCALE, 0, 0))
    return scaler
