"""Replicas behind a router. A replica is advanced only when a routing decision depends on it."""

import numpy as np

from planner.simulator.indices import Indices, no_indices
from planner.simulator.jit import Array, elective, record_type, struct, wide, zeros
from planner.simulator.ledger import BLOCKERS, Ledger
from planner.simulator.meter import STEP_ROW, Meter
from planner.simulator.replica import Replica, new_replica
from planner.simulator.request import COMPLETED, NEVER, NO_REPLICA, NOBODY, SHED, TIMED_OUT
from planner.simulator.scheduler import new_scheduler
from planner.simulator.settings import LEAST_LOADED, POWER_OF_TWO, RANDOM, ROUND_ROBIN, Settings
from planner.simulator.timeline import Timeline
from planner.simulator.tournament import Tournament, all_zero

# A request's client gives up at this time; for NOBODY, the last replica is lost.
MISHAP = record_type(time=np.int64, request=np.int64)

# The prefix-aware router passes over a replica with more than this, given the least load.
IMBALANCE_FACTOR, IMBALANCE_SLACK = 1.5, 4

OUT_OF_FUEL = -1


@struct
class Fleet:
    settings: Settings
    requests: Array
    meter: Meter
    timeline: Timeline
    replicas: list[Replica]
    live: int
    loads: Tournament  # unfinished requests of each replica, true until its horizon
    horizons: Tournament
    draws: Array  # two random numbers for each request, if the router needs them
    homes: Array  # each request's replica, if anything needs to know
    mishaps: Array  # in order of time
    orphans: Indices  # of the lost replica
    now: int  # time of the latest mishap
    chosen: int  # the replica of the latest request
    arrived: int
    suffered: int
    retried: int
    ended: int

    def run(self) -> bool:
        """Take events in order, then drain. False if out of fuel; call again to go on."""
        while self.retried < self.orphans.size or self.arrived < len(self.requests) or self.due():
            if self.retried < self.orphans.size:
                if not self.route(self.orphans.items[self.retried], False):
                    return False
                self.retried += 1
            elif self.due():
                if not self.suffer():
                    return False
                self.suffered += 1
            else:
                if not self.route(self.arrived, self.arrived % self.settings.samples > 0):
                    return False
                self.arrived += 1
        for number in range(self.live):  # noqa: SIM110
            if not self.advance(number, NEVER):
                return False
        return True

    def due(self) -> bool:
        """Whether a mishap comes before the next arrival."""
        return self.suffered < len(self.mishaps) and (
            self.arrived == len(self.requests)
            or self.mishaps[self.suffered].time <= self.requests[self.arrived].arrival
        )

    def suffer(self) -> bool:
        self.now, index = self.mishaps[self.suffered].time, self.mishaps[self.suffered].request
        if index != NOBODY and self.requests[index].status >= COMPLETED:
            return True
        number = self.live - 1 if index == NOBODY else wide(self.homes[index])
        if not self.advance(number, self.now):
            return False
        if index == NOBODY:
            self.replicas[number].evacuate(self.now, self.orphans)
            self.meter.totals[0].retries = self.orphans.size
            self.note(number, NEVER, NEVER)
            self.live -= 1
        elif self.requests[index].status < COMPLETED:
            self.replicas[number].abort(index, TIMED_OUT)
            self.take_stock(number, True)
        return True

    def route(self, index: int, sibling: bool) -> bool:
        request, by_load = self.requests[index], self.settings.router == LEAST_LOADED
        # In a closed loop finishes set the arrival times, so they are taken in order.
        while True:
            now = max(self.now, request.arrival)
            if not (by_load or self.settings.concurrency):
                break
            number = self.horizons.least()
            horizon = self.horizons.values[number]
            if horizon > now or horizon >= NEVER:
                break
            if not self.advance(number, horizon if self.settings.concurrency else now):
                return False
        if request.status < COMPLETED and not self.live:
            request.status = NO_REPLICA
        if request.status >= COMPLETED:  # rejected at the door
            self.end(1, now)
            return True
        number = self.chosen if sibling else self.choose(index, now)
        if number == OUT_OF_FUEL or not self.advance(number, now):
            return False
        self.chosen, replica = number, self.replicas[number]
        if (
            replica.scheduler.waiting.size >= self.settings.max_queued
            or self.loads.values[number] >= self.settings.max_concurrent
        ):
            request.status = SHED
            self.end(1, now)
            return True
        if len(self.homes):
            self.homes[index] = number
        replica.add(index, now)
        self.note(number, self.loads.values[number] + 1, replica.horizon())
        return True

    def choose(self, index: int, now: int) -> int:
        if self.settings.router == ROUND_ROBIN:
            return index // self.settings.samples % self.live
        if self.settings.router == LEAST_LOADED:
            return self.loads.least()
        return _choose_otherwise(self, index, now)

    def advance(self, number: int, until: int) -> bool:
        done = self.replicas[number].advance(until)
        self.take_stock(number, done)
        return done

    def take_stock(self, number: int, done: bool) -> None:
        replica = self.replicas[number]
        load = replica.scheduler.unfinished()
        self.end(self.loads.values[number] - load, replica.now)
        self.note(number, load, replica.horizon() if done else replica.now)

    def note(self, number: int, load: int, horizon: int) -> None:
        self.loads.set(number, load)
        self.horizons.set(number, horizon)

    def end(self, count: int, now: int) -> None:
        if self.settings.concurrency:
            first = self.ended + self.settings.concurrency
            for index in range(first, min(first + count, len(self.requests))):
                self.requests[index].arrival = now + self.settings.turnaround
        self.ended += count


@elective(0)
def _choose_otherwise(fleet: Fleet, index: int, now: int) -> int:
    if fleet.live == 1:
        return 0
    if fleet.settings.router == RANDOM:
        return wide(fleet.draws[2 * index]) % fleet.live
    if fleet.settings.router == POWER_OF_TWO:
        first = wide(fleet.draws[2 * index]) % fleet.live
        second = (first + 1 + wide(fleet.draws[2 * index + 1]) % (fleet.live - 1)) % fleet.live
        if not (fleet.advance(first, now) and fleet.advance(second, now)):
            return OUT_OF_FUEL
        return second if fleet.loads.values[second] < fleet.loads.values[first] else first

    # Prefix-aware: the longest cached prefix among replicas that are not far busier than others.
    for number in range(fleet.live):
        if not fleet.advance(number, now):
            return OUT_OF_FUEL
    most = fleet.loads.values[fleet.loads.least()] * IMBALANCE_FACTOR + IMBALANCE_SLACK
    chosen, best = 0, (-1, 0)
    for number in range(fleet.live):
        if fleet.loads.values[number] <= most:
            hits, _ = fleet.replicas[number].scheduler.pool.look_up(index)
            if (hits, -fleet.loads.values[number]) > best:
                chosen, best = number, (hits, -fleet.loads.values[number])
    return chosen


def new_fleet(
    boxes: tuple[Array, Array],
    inputs: tuple[Array, Array, Array, Array, Array],
    outputs: tuple[Array, Array, Array, Array, Array, Array, Array],
) -> Fleet:
    settings, rates = boxes[0][0], boxes[1][0]
    requests, curve, prefix_ids, draws, mishaps = inputs
    gaps, totals, homes, bins, accounts, parts, first_parts = outputs
    meter = Meter(rates, curve, settings.overlap, gaps, totals, zeros(16, STEP_ROW), 0, 0)
    timeline = Timeline(bins, requests[0].arrival, 1)
    replicas = []
    for number in range(settings.replicas):
        scheduler = new_scheduler(settings, requests, prefix_ids)
        clocks = zeros(BLOCKERS, np.int64)
        ledger = Ledger(scheduler, meter, timeline, accounts, parts, first_parts, clocks, 0)
        replicas.append(new_replica(number, scheduler, meter, ledger))
    return Fleet(
        settings,
        requests,
        meter,
        timeline,
        replicas,
        live=settings.replicas,
        loads=all_zero(settings.replicas),
        horizons=all_zero(settings.replicas),
        draws=draws,
        homes=homes,
        mishaps=mishaps,
        orphans=no_indices(),
        now=0,
        chosen=0,
        arrived=0,
        suffered=0,
        retried=0,
        ended=0,
    )


def run_slice(fleet: Fleet, fuel: int) -> tuple[bool, int, int, Array, int]:
    """Run for about `fuel` request-steps.

    Return: done, requests arrived and ended, step rows, and the width of the timeline's bins.
    """
    meter = fleet.meter
    meter.fuel = fuel
    done = fleet.run()
    return done, fleet.arrived, fleet.ended, meter.rows[: meter.rows_used], fleet.timeline.width
