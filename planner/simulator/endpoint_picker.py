"""The default scorers of the Gateway API's endpoint picker, which llm-d's router builds on."""

from planner.simulator.jit import outlined, wide
from planner.simulator.replica_set import ReplicaSet
from planner.simulator.request import NEVER

PREFIX_WEIGHT, QUEUE_WEIGHT, KV_WEIGHT = 3.0, 2.0, 2.0


@outlined
def best_scored(pool: ReplicaSet, index: int, draw: int) -> int:
    """A rank, numbered through a pool that is up to date. The draw decides among equals."""
    ranks, shortest, longest = wide(pool.settings.ranks), wide(NEVER), wide(0)
    for number in range(pool.live):
        for rank in pool.replicas[number].ranks:
            waiting = rank.scheduler.waiting.size
            shortest, longest = min(shortest, waiting), max(longest, waiting)
    count, blocks = wide(pool.live * ranks), max(1, wide(pool.settings.blocks))
    chosen, best, equals = wide(0), -1.0, wide(0)
    for place in range(count):
        scheduler = pool.replicas[place // ranks].caught_up(place % ranks)
        score = (
            PREFIX_WEIGHT * pool.sent[place].match(index)[0] / pool.requests[index].prompt
            + QUEUE_WEIGHT * (longest - scheduler.waiting.size) / max(1, longest - shortest)
            + KV_WEIGHT * (1 - scheduler.kv.pool.used() / blocks)
        )
        if score > best:
            chosen, best, equals = place, score, wide(1)
        elif score == best:  # the n-th of equals takes over one time in n
            equals, draw = equals + 1, (draw * 1103515245 + 12345) % 2**31
            if draw * equals < 2**31:
                chosen = place
    return chosen
