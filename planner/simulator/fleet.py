"""The event loop over a main pool and an optional prefill pool.

An open loop's arrivals stream from the sorted requests, and their timeouts follow in the same
order. A heap holds what the run creates, and all of a closed loop's arrivals. Replicas are lazy:
only where they can create events, in a closed loop or with two pools, is each advanced to its
horizon before any later event.

With two pools, a prefill's KV crosses its rank's link as soon as it is ready, and is then routed
in the decode pool. It stays in that rank's memory until a decode replica admits it.
"""

import numpy as np

from planner.simulator.autoscaler import Autoscaler, new_autoscaler
from planner.simulator.clients import Clients, Releases
from planner.simulator.events import (
    ADVANCE_MAIN,
    ADVANCE_PREFILL,
    ARRIVAL,
    END,
    FAILURE,
    KV_LANDED,
    KV_RELEASED,
    NEXT_REQUEST,
    READY,
    RETRY,
    SCALE,
    TIMEOUT,
    Event,
    EventHeap,
    no_events,
    precedes,
)
from planner.simulator.indices import Indices, no_indices
from planner.simulator.jit import Array, Record, outlined, struct, wide, zeros
from planner.simulator.ledger import KV_TRANSFER, OVERHEAD
from planner.simulator.replica_set import PoolArrays, ReplicaSet, new_replica_set
from planner.simulator.request import COMPLETED, NEVER, NOBODY, TIMED_OUT
from planner.simulator.router import route
from planner.simulator.settings import DECODE_POOL

NS_PER_MS = 1e6
LONGEST_DELAY = 2.0**56


@struct
class Fleet:
    settings: Record
    main: ReplicaSet  # its requests hold the results
    entry: ReplicaSet  # where requests go first: the prefill pool, or else the main one
    split: bool
    transfers: Array  # the time that each request's KV takes on a link
    link_time: int  # that the links were busy, in sum
    heap: EventHeap
    retries: Indices
    event: Event  # being handled
    clients: Clients
    autoscaler: Autoscaler
    arrived: int  # of an open loop's requests
    expired: int  # of those, by their timeout
    landed: int
    ended: int

    def run(self) -> bool:
        """False if out of fuel; call again to go on."""
        while self.event.kind != END:
            handled = self.handle(self.event)
            self.collect(self.event)
            if not handled:
                return False
            self.event = self.next_event()
        return True

    def next_event(self) -> Event:
        """Take the earliest event from its source."""
        requests, timeout = self.entry.requests, self.settings.timeout
        first = scheduled = self.heap.at(wide(0))
        closed = self.clients.closed
        if not closed and self.arrived < len(requests):
            arrival = Event(requests[self.arrived].arrival, ARRIVAL, 0, self.arrived)
            first = arrival if precedes(arrival, first) else first
        if timeout and self.expired < self.arrived:
            deadline = Event(requests[self.expired].arrival + timeout, TIMEOUT, -1, self.expired)
            first = deadline if precedes(deadline, first) else first
        if self.split or closed:
            for pool, kind in ((self.main, ADVANCE_MAIN), (self.entry, ADVANCE_PREFILL)):
                horizon = Event(pool.horizons.lowest(), kind, 0, pool.horizons.least())
                first = horizon if horizon.time < NEVER and precedes(horizon, first) else first
        elif first.kind == END and self.main.horizons.lowest() < NEVER:
            return Event(NEVER, ADVANCE_MAIN, 0, self.main.horizons.least())

        if first.kind == ARRIVAL and closed:
            self.heap.pop()
            self.send(first.subject, first.time)
        elif first.kind == ARRIVAL:
            self.arrived += 1
        elif first.order < 0:
            self.expired += 1
        elif first.kind == scheduled.kind != END:
            self.heap.pop()
        return first

    def handle(self, event: Event) -> bool:
        """Out of fuel, this returns false having done no more than advance replicas."""
        now, kind, index, samples = event.time, event.kind, event.subject, self.settings.samples
        if kind == ARRIVAL:
            turn = self.clients.turn(index)
            return route(self.entry, index, turn, samples, index % samples > 0, now)
        if kind in (ADVANCE_MAIN, ADVANCE_PREFILL):
            return (self.main if kind == ADVANCE_MAIN else self.entry).advance(index, now)
        if kind == NEXT_REQUEST:
            self.clients.take_next(now)
            return True
        if kind == FAILURE:
            return self.fail(now)
        if kind == SCALE:
            return self.autoscaler.tick(now, self.ended)
        if kind == READY:
            self.autoscaler.ready(index, now)
            return True
        if kind == KV_RELEASED:
            return self.release_kv(index, now)
        if self.main.requests[index].status >= COMPLETED:
            return True
        if kind == TIMEOUT:
            return self.time_out(index, now)
        if kind == RETRY:
            return route(self.main, index, self.clients.turn(index), samples, False, now)
        self.main.requests[index].arrival = now
        if not route(self.main, index, self.landed, samples, False, now):
            return False
        self.landed += 1
        return True

    @outlined
    def send(self, index: int, now: int) -> None:
        """Give a closed loop's request what an open loop's has from its place in the trace."""
        turn, request = self.clients.sent, self.entry.requests[index]
        self.clients.turns[index] = turn
        self.clients.sent += 1
        request.arrival = now
        ranks = self.entry.arrays.queue_ranks
        if len(ranks):
            ranks[index] = self.main.arrays.queue_ranks[index] = ranks[index] + turn
        if self.settings.timeout:
            self.heap.push(Event(now + self.settings.timeout, TIMEOUT, turn, index))

    def time_out(self, index: int, now: int) -> bool:
        pool = self.entry if self.entry.requests[index].status < COMPLETED else self.main
        number = pool.where(index)[0]
        if number == NOBODY:  # on a link
            pool.end(index, wide(TIMED_OUT))
        elif not pool.advance(number, now):
            return False
        elif pool.requests[index].status < COMPLETED:
            pool.abort(index, wide(TIMED_OUT), now)
        return True

    def fail(self, now: int) -> bool:
        if not self.main.advance(self.main.live - 1, now):
            return False
        self.main.lose_replica(now, self.retries)
        for order in range(self.retries.size):
            self.heap.push(Event(now, RETRY, order, self.retries.items[order]))
        self.retries.clear()
        if self.settings.interval:
            self.autoscaler.replace_lost(now)
        return True

    def release_kv(self, index: int, now: int) -> bool:
        if self.entry.requests[index].blocks:
            number, place = self.entry.where(index)
            if not self.entry.advance(number, now):
                return False
            self.entry.replicas[number].caught_up(place).unpark(index)
            self.entry.replicas[number].wake(now)
            self.entry.take_stock(number)
        return True

    def collect(self, event: Event) -> None:
        """Follow up the requests that left a replica, or were admitted to the decode pool."""
        now = event.time
        if event.kind in (ADVANCE_MAIN, ADVANCE_PREFILL):
            pool = self.main if event.kind == ADVANCE_MAIN else self.entry
            now = pool.replicas[event.subject].executor.now
        if self.split:
            for index in self.entry.ended.all():
                self.hand_over(index)
            for index in self.main.received.all():
                self.heap.push(Event(now, KV_RELEASED, self.clients.turn(index), index))
            self.entry.ended.clear()
            self.main.received.clear()
        for index in self.main.ended.all():
            self.respond(index, now)
        self.main.ended.clear()

    def hand_over(self, index: int) -> None:
        """A request leaves the prefill pool: over the link, unless it has ended."""
        prefilled, request = self.entry.requests[index], self.main.requests[index]
        request.first_token, request.last_token = prefilled.first_token, prefilled.last_token
        request.num_tokens, request.cached = prefilled.num_tokens, prefilled.cached
        request.batch_size_at_first_token = prefilled.batch_size_at_first_token
        if prefilled.status != COMPLETED or request.num_tokens == request.length:
            self.main.end(index, wide(prefilled.status))
            return
        request.num_computed_tokens = request.prompt
        number, place = self.entry.where(index)
        sender = self.entry.replicas[number].ranks[place].scheduler
        landing = max(sender.link_free, request.last_token) + self.transfers[index]
        sender.link_free = landing
        self.link_time += self.transfers[index]
        self.heap.push(Event(landing, KV_LANDED, self.clients.turn(index), index))
        if self.main.settings.explain:
            self.entry.arrays.parts[index, KV_TRANSFER] += landing - request.last_token

    def respond(self, index: int, now: int) -> None:
        """A request ends for its client, once the front end has passed its tokens on."""
        settings, request = self.settings, self.main.requests[index]
        if self.split:
            request.arrival = self.entry.requests[index].arrival
            request.preemptions += self.entry.requests[index].preemptions
            self.heap.push(Event(now, KV_RELEASED, self.clients.turn(index), index))
        if request.num_tokens > request.prompt:
            ms = settings.frontend_ms + settings.frontend_token_ms * request.prompt
            ms += settings.frontend_sequence_ms * wide(request.batch_size_at_first_token)
            delay = wide(min(ms * NS_PER_MS, LONGEST_DELAY))
            request.first_token += delay
            request.last_token += delay
            if self.main.settings.explain:
                self.main.arrays.parts[index, OVERHEAD] = delay
                self.entry.arrays.first_parts[index, OVERHEAD] = delay
        if request.status == COMPLETED:
            now = request.last_token
            if settings.timeout and now > request.arrival + settings.timeout:
                request.status, now = TIMED_OUT, request.arrival + settings.timeout
        self.ended += 1
        if self.clients.closed:
            # One that a scheduler refuses is heard of just after that step was chosen.
            self.clients.release(index, max(now, self.event.time))


def new_fleet(
    boxed: Array, main: PoolArrays, entry: PoolArrays, transfers: Array, releases: Releases
) -> Fleet:
    """Without a prefill pool, `entry` is `main`."""
    settings, pool, heap = boxed[0], new_replica_set(main), no_events()
    split, count = pool.settings.role == DECODE_POOL, len(pool.requests)
    first = new_replica_set(entry) if split else pool
    starters = len(releases.starters)
    turns = zeros(count if starters else 0, np.int32)
    clients = Clients(releases, heap, starters > 0, turns, sent=0, taken=starters)
    for index in releases.starters:
        clients.schedule(wide(index), wide(first.requests[index].arrival))
    if settings.failure < NEVER:
        heap.push(Event(settings.failure, FAILURE, 0, 0))
    return Fleet(
        settings,
        pool,
        first,
        split,
        transfers,
        link_time=0,
        heap=heap,
        retries=no_indices(),
        event=Event(0, ADVANCE_MAIN, 0, 0),  # which does nothing
        clients=clients,
        autoscaler=new_autoscaler(settings, pool, heap),
        arrived=0,
        expired=0,
        landed=0,
        ended=0,
    )


Kept = tuple[Array, int]  # a pool's step rows, and the width of its timeline's bins
Scaled = tuple[Array, int]  # the lives of an autoscaler's replicas, and its ticks


def run_slice(fleet: Fleet, fuel: int) -> tuple[bool, int, int, int, Kept, Kept, Scaled]:
    """Run for about `fuel` request-steps in each pool.

    Return: done, the leading requests that may have arrived, how many have ended, the links' busy
    time, what each pool kept, and what the autoscaler did.
    """
    main, entry, scaler = fleet.main, fleet.entry, fleet.autoscaler
    main.meter.fuel = entry.meter.fuel = fuel
    return (
        fleet.run(),
        len(main.requests) if fleet.clients.closed else fleet.arrived,
        fleet.ended,
        fleet.link_time,
        (main.meter.rows[: main.meter.rows_used], main.timeline.width),
        (entry.meter.rows[: entry.meter.rows_used], entry.timeline.width),
        (scaler.lives[: scaler.created], scaler.ticks),
    )
