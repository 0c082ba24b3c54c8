"""Replicas behind a router. A replica is advanced only when a routing decision depends on it."""

import numpy as np

from planner.engine.jit import Array, entry, struct
from planner.engine.meter import STEP_ROW, Meter
from planner.engine.replica import Replica, new_replica
from planner.engine.request import NEVER, WAITING
from planner.engine.settings import LEAST_LOADED, Settings


@struct
class Fleet:
    settings: Settings
    requests: Array
    meter: Meter
    replicas: list[Replica]
    loads: Array  # unfinished requests of each replica, true until its horizon
    horizons: Array
    arrived: int
    ended: int

    def run(self) -> bool:
        """Route arrivals in order, then drain. False if out of fuel; call again to go on."""
        while self.arrived < len(self.requests):
            if not self.route(self.arrived):
                return False
            self.arrived += 1
        for number in range(len(self.replicas)):  # noqa: SIM110
            if not self.advance(number, NEVER):
                return False
        return True

    def route(self, index: int) -> bool:
        request, by_load = self.requests[index], self.settings.router == LEAST_LOADED
        # In a closed loop finishes set the arrival times, so they are taken in order.
        while by_load or self.settings.concurrency:
            number = int(np.argmin(self.horizons))
            horizon = self.horizons[number]
            if horizon > request.arrival or horizon >= NEVER:
                break
            if not self.advance(number, horizon if self.settings.concurrency else request.arrival):
                return False
        number = int(np.argmin(self.loads)) if by_load else index % len(self.replicas)
        if request.status != WAITING:  # rejected at the door
            self.end(1, request.arrival)
            return True
        if not self.advance(number, request.arrival):
            return False
        self.replicas[number].add(index)
        self.loads[number] += 1
        self.horizons[number] = self.replicas[number].horizon()
        return True

    def advance(self, number: int, until: int) -> bool:
        replica = self.replicas[number]
        done = replica.advance(until)
        load = replica.scheduler.unfinished()
        self.end(self.loads[number] - load, replica.now)
        self.loads[number] = load
        self.horizons[number] = replica.horizon() if done else replica.now
        return done

    def end(self, count: int, now: int) -> None:
        if self.settings.concurrency:
            first = self.ended + self.settings.concurrency
            for index in range(first, min(first + count, len(self.requests))):
                self.requests[index].arrival = now + self.settings.turnaround
        self.ended += count


@entry
def new_fleet(
    boxed_settings: Array,
    boxed_rates: Array,
    curve: Array,
    requests: Array,
    prefix_ids: Array,
    gaps: Array,
    totals: Array,
) -> Fleet:
    settings, rates = boxed_settings[0], boxed_rates[0]
    meter = Meter(rates, curve, settings.overlap, gaps, totals, np.zeros(16, STEP_ROW), 0, 0)
    replicas = [new_replica(0, settings, requests, prefix_ids, meter)]
    for number in range(1, settings.replicas):
        replicas.append(new_replica(number, settings, requests, prefix_ids, meter))
    loads = np.zeros(settings.replicas, np.int64)
    horizons = np.zeros(settings.replicas, np.int64)
    return Fleet(settings, requests, meter, replicas, loads, horizons, 0, 0)


@entry
def run_slice(fleet: Fleet, fuel: int) -> tuple[bool, int, int, Array]:
    """Run for about `fuel` request-steps. Return: done, requests arrived and ended, step rows."""
    meter = fleet.meter
    meter.fuel = fuel
    done = fleet.run()
    return done, fleet.arrived, fleet.ended, meter.rows[: meter.rows_used]
