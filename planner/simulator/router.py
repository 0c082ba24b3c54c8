"""Which of a pool's replicas gets a request, and which of that replica's ranks."""

from planner.simulator.endpoint_picker import best_scored
from planner.simulator.jit import kernel, outlined, wide
from planner.simulator.replica import Replica
from planner.simulator.replica_set import ReplicaSet
from planner.simulator.request import COMPLETED, NO_REPLICA, NOBODY, SHED
from planner.simulator.settings import (
    APPROXIMATE_PREFIX,
    IN_TURN,
    KV_PRESSURE,
    LEAST_LOADED,
    PREFIX_AWARE,
    RANDOM,
    REMEMBERS_PROMPTS,
    ROUND_ROBIN,
    SESSION_AFFINITY,
    WEIGHTED_PREFIX,
)

# The prefix-aware router passes over a rank with more than this, given the least load.
IMBALANCE_FACTOR, IMBALANCE_SLACK = 1.5, 4

# vLLM counts a waiting request so many times more for each share of KV memory used beyond half.
PRESSURE_WEIGHT, PRESSURE_FROM = 6.0, 0.5

OUT_OF_FUEL = -1


@kernel
def route(pool: ReplicaSet, index: int, turn: int, samples: int, sibling: bool, now: int) -> bool:
    """Hand a request to a replica, or end it. False if out of fuel; call again to go on.

    It is the `turn`-th that the pool was offered. A `sibling` goes where the one before it went.
    """
    settings, request = pool.settings, pool.requests[index]
    remembers = settings.router == SESSION_AFFINITY or settings.router in REMEMBERS_PROMPTS
    by_load = remembers or settings.router in (LEAST_LOADED, PREFIX_AWARE)
    while by_load and pool.horizons.lowest() <= now:
        if not pool.advance(pool.horizons.least(), now):
            return False
    if request.status >= COMPLETED or not pool.live:  # rejected at the door
        pool.end(index, wide(request.status) if request.status >= COMPLETED else NO_REPLICA)
        return True
    number, place = pool.chosen if sibling else _choose(pool, index, turn, samples, now)
    if number == OUT_OF_FUEL or not pool.advance(number, now):
        return False
    replica, pool.chosen = pool.replicas[number], (number, place)
    pool.reached = max(pool.reached, number * settings.ranks + place + 1)
    if remembers:
        _remember(pool, index, number * settings.ranks + place)
    rank = replica.ranks[place]
    queue_full = rank.scheduler.waiting.size >= settings.max_queued
    if queue_full or replica.unfinished() >= settings.max_concurrent:
        pool.end(index, wide(SHED))
        return True
    if len(pool.arrays.rank_of):
        pool.arrays.rank_of[index] = rank.executor.number
    replica.add(rank, index, now)
    pool.take_stock(number)
    return True


@kernel
def _choose(pool: ReplicaSet, index: int, turn: int, samples: int, now: int) -> tuple[int, int]:
    """A replica, and one of its ranks."""
    settings = pool.settings
    if settings.router == PREFIX_AWARE and pool.live * settings.ranks > 1:
        return _longest_prefix(pool, index, now)
    if settings.router == SESSION_AFFINITY:
        return divmod(_same_as_session(pool, index), wide(settings.ranks))
    if settings.router == APPROXIMATE_PREFIX:
        return divmod(_longest_sent(pool, index), wide(settings.ranks))
    if settings.router == WEIGHTED_PREFIX:
        for number in range(pool.live):
            if not pool.advance(number, now):
                return OUT_OF_FUEL, 0
        draw = wide(pool.arrays.draws[2 * turn])
        return divmod(best_scored(pool, index, draw), wide(settings.ranks))
    number = _choose_replica(pool, turn, samples, now)
    if number == OUT_OF_FUEL or settings.ranks == 1:
        return number, 0
    if not pool.advance(number, now):
        return OUT_OF_FUEL, 0
    return number, _balance(pool.replicas[number])


@kernel
def _choose_replica(pool: ReplicaSet, turn: int, samples: int, now: int) -> int:
    router, draws, live = pool.settings.router, pool.arrays.draws, pool.live
    if router == ROUND_ROBIN or live == 1:
        return turn // samples % live
    if router == LEAST_LOADED:
        return pool.loads.least()
    if router == RANDOM:
        return wide(draws[2 * turn]) % live
    first = wide(draws[2 * turn]) % live  # the power of two choices
    second = (first + 1 + wide(draws[2 * turn + 1]) % (live - 1)) % live
    if not (pool.advance(first, now) and pool.advance(second, now)):
        return OUT_OF_FUEL
    return second if pool.loads.values[second] < pool.loads.values[first] else first


@outlined
def _longest_prefix(pool: ReplicaSet, index: int, now: int) -> tuple[int, int]:
    """Among the ranks of all replicas that are not far busier than others."""
    ranks = wide(pool.settings.ranks)
    chosen = pool.loads.least() if ranks == 1 else _least_loaded(pool, wide(0))
    least = _load(pool, chosen)
    best = (wide(0), -least)
    shares = pool.replicas[0].scheduler.kv.most_hits(index) > 0
    for rank in range(min(pool.reached, pool.live * ranks) if shares else 0):
        load = _load(pool, rank)
        if load <= least * IMBALANCE_FACTOR + IMBALANCE_SLACK:
            if not pool.advance(rank // ranks, now):
                return OUT_OF_FUEL, 0
            hits = pool.replicas[rank // ranks].caught_up(rank % ranks).kv.cached_prefix(index)
            if (hits, -load) > best:
                chosen, best = rank, (hits, -load)
    return chosen // ranks, chosen % ranks


@outlined
def _same_as_session(pool: ReplicaSet, index: int) -> int:
    """The rank of the session's last request. Failing that the least loaded, and equals in turn."""
    ranks, session = wide(pool.live * pool.settings.ranks), pool.arrays.sessions[index]
    if session != NOBODY and NOBODY < pool.arrays.rank_of_session[session] < ranks:
        return wide(pool.arrays.rank_of_session[session])
    return _least_loaded(pool, pool.routed % ranks)


@outlined
def _longest_sent(pool: ReplicaSet, index: int) -> int:
    """SGLang's cache-aware policy. Of equal matches it takes the one that was sent last."""
    settings, idlest = pool.settings, _least_loaded(pool, wide(0))
    least, most, chosen, best = _load(pool, idlest), wide(0), idlest, (wide(0), wide(0))
    for rank in range(min(pool.reached, pool.live * settings.ranks)):
        most, match = max(most, _load(pool, rank)), pool.sent[rank].match(index)
        if match > best:
            chosen, best = rank, match
    apart = most - least > settings.balance_abs_threshold
    if apart and most > least * settings.balance_rel_threshold:
        return idlest
    return chosen if best[0] / pool.requests[index].prompt > settings.cache_threshold else idlest


@outlined
def _remember(pool: ReplicaSet, index: int, rank: int) -> None:
    if pool.settings.router in REMEMBERS_PROMPTS:
        pool.routed += 1
        pool.sent[rank].add(index, pool.routed)
        return
    session, known = pool.arrays.sessions[index], pool.arrays.rank_of_session
    if session == NOBODY or known[session] != rank:
        pool.routed += 1
    if session != NOBODY:
        known[session] = rank


@kernel
def _least_loaded(pool: ReplicaSet, first: int) -> int:
    """Among the ranks of all replicas, numbered through the pool and tried from `first` on."""
    ranks, chosen, least = wide(pool.live * pool.settings.ranks), first, _load(pool, first)
    for offset in range(1, ranks):
        if not least:
            break
        load = _load(pool, (first + offset) % ranks)
        if load < least:
            chosen, least = (first + offset) % ranks, load
    return chosen


@kernel
def _load(pool: ReplicaSet, rank: int) -> int:
    ranks = wide(pool.settings.ranks)
    if ranks == 1:
        return wide(pool.loads.values[rank])
    return pool.replicas[rank // ranks].ranks[rank % ranks].scheduler.unfinished()


@outlined
def _balance(replica: Replica) -> int:
    """The engine's own choice among its ranks. Equals take turns."""
    settings, first = replica.settings, replica.turn
    replica.turn = (first + 1) % settings.ranks
    if settings.balancer == IN_TURN:
        return first
    while True:
        chosen, best = first, _score(replica, first)
        for offset in range(1, settings.ranks):
            place = (first + offset) % settings.ranks
            score = _score(replica, place)
            if score < best:
                chosen, best = place, score
        rank = replica.ranks[chosen]
        if not (settings.balancer == KV_PRESSURE and rank.coasts and rank.scheduler.waiting.size):
            return chosen
        replica.caught_up(chosen)


@kernel
def _score(replica: Replica, place: int) -> float:
    """A rank's load; at most that, if it coasts and has yet to take the blocks that it grew by."""
    settings, scheduler = replica.settings, replica.ranks[place].scheduler
    if settings.balancer != KV_PRESSURE or not scheduler.waiting.size:
        return float(scheduler.unfinished())
    if settings.sliding_groups:  # it may have yet to free some too
        replica.caught_up(place)
    pressure = max(0.0, scheduler.kv.pool.used() / max(1, wide(settings.blocks)) - PRESSURE_FROM)
    return scheduler.unfinished() + scheduler.waiting.size * PRESSURE_WEIGHT * pressure
