"""Which of a pool's replicas gets a request."""

from planner.simulator.jit import kernel, outlined, wide
from planner.simulator.replica_set import ReplicaSet
from planner.simulator.request import COMPLETED, NO_REPLICA, SHED
from planner.simulator.settings import LEAST_LOADED, POWER_OF_TWO, RANDOM, ROUND_ROBIN

# The prefix-aware router passes over a replica with more than this, given the least load.
IMBALANCE_FACTOR, IMBALANCE_SLACK = 1.5, 4

OUT_OF_FUEL = -1


@kernel
def route(pool: ReplicaSet, index: int, turn: int, samples: int, sibling: bool, now: int) -> bool:
    """Hand a request to a replica, or end it. False if out of fuel; call again to go on.

    It is the `turn`-th that the pool was offered. A `sibling` goes where the one before it went.
    """
    settings, request = pool.settings, pool.requests[index]
    while settings.router == LEAST_LOADED and pool.horizons.lowest() <= now:
        if not pool.advance(pool.horizons.least(), now):
            return False
    if request.status >= COMPLETED or not pool.live:  # rejected at the door
        pool.end(index, wide(request.status) if request.status >= COMPLETED else NO_REPLICA)
        return True
    number = pool.chosen if sibling else _choose(pool, index, turn, samples, now)
    if number == OUT_OF_FUEL or not pool.advance(number, now):
        return False
    pool.chosen, scheduler = number, pool.replicas[number].scheduler
    queue_full = scheduler.waiting.size >= settings.max_queued
    if queue_full or scheduler.unfinished() >= settings.max_concurrent:
        pool.end(index, wide(SHED))
        return True
    if len(pool.arrays.replica_of):
        pool.arrays.replica_of[index] = number
    pool.replicas[number].add(index, now)
    pool.take_stock(number)
    return True


@kernel
def _choose(pool: ReplicaSet, index: int, turn: int, samples: int, now: int) -> int:
    router, draws, live = pool.settings.router, pool.arrays.draws, pool.live
    if router == ROUND_ROBIN or live == 1:
        return turn // samples % live
    if router == LEAST_LOADED:
        return pool.loads.least()
    if router == RANDOM:
        return wide(draws[2 * turn]) % live
    if router == POWER_OF_TWO:
        first = wide(draws[2 * turn]) % live
        second = (first + 1 + wide(draws[2 * turn + 1]) % (live - 1)) % live
        if not (pool.advance(first, now) and pool.advance(second, now)):
            return OUT_OF_FUEL
        return second if pool.loads.values[second] < pool.loads.values[first] else first
    return _longest_prefix(pool, index, now)


@outlined
def _longest_prefix(pool: ReplicaSet, index: int, now: int) -> int:
    """Among replicas that are not far busier than others."""
    for number in range(pool.live):
        if not pool.advance(number, now):
            return OUT_OF_FUEL
    most = pool.loads.lowest() * IMBALANCE_FACTOR + IMBALANCE_SLACK
    chosen, best = 0, (-1, 0)
    for number in range(pool.live):
        if pool.loads.values[number] <= most:
            hits = pool.replicas[number].scheduler.kv.cached_prefix(index)
            if (hits, -pool.loads.values[number]) > best:
                chosen, best = number, (hits, -pool.loads.values[number])
    return chosen
