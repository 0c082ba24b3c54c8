"""How SGLang's radix cache meets its waiting queue."""

from planner.simulator.indices import Indices
from planner.simulator.jit import kernel, wide
from planner.simulator.scheduler import Scheduler
from planner.simulator.settings import LONGEST_PREFIX

MOST_MATCHED = 128  # waiting requests. With more, `lpm` leaves the order as it is.
REFRESH_INTERVAL = 32
SHORT_PREFIX = 32  # tokens


@kernel
def order_queue(scheduler: Scheduler, keys: Indices, refreshes: int) -> int:
    """Sort by cache hit, or now and then keep the waiting prefixes alive.

    Return 1 if this pass counts towards the next refresh.
    """
    waiting, radix, head = scheduler.waiting, scheduler.kv.radix, scheduler.aside
    if not (scheduler.kv.uses_radix and waiting.size):
        return 0
    sorts = scheduler.settings.order == LONGEST_PREFIX and waiting.size <= MOST_MATCHED
    if not sorts and refreshes % REFRESH_INTERVAL:
        return 1
    while waiting.size and head.size < MOST_MATCHED:
        waiting.set_aside(head)
    if sorts:
        _sort_by_hit(scheduler, keys)
        return 0
    for position in range(head.size - 1, -1, -1):
        index = head.items[position]
        radix.match(index, scheduler.requests[index].num_tokens // scheduler.settings.block_size)
    waiting.put_back(head)
    return 1


@kernel
def _sort_by_hit(scheduler: Scheduler, keys: Indices) -> None:
    """Of requests that start alike and have no hit to speak of, all but the first go last."""
    radix, texts, queue = scheduler.kv.radix, scheduler.kv.pool.texts, scheduler.aside
    size = wide(scheduler.settings.block_size)
    page = (SHORT_PREFIX - 1) // size
    for index in queue.all():
        tokens = wide(scheduler.requests[index].num_tokens)
        node = radix.match(index, tokens // size)
        keys.append(-wide(radix.nodes[node].end) * size)
    for position in range(queue.size - 1, -1, -1):
        index, hit = queue.items[position], -keys.items[position]
        keys.items[position] = -min(hit, scheduler.requests[index].num_tokens - 1)
        if hit <= SHORT_PREFIX and page < texts.shareable(index):
            for earlier in range(position):
                alike = texts.key(queue.items[earlier], page) == texts.key(index, page)
                if alike and -keys.items[earlier] <= SHORT_PREFIX:
                    keys.items[position] = 1
    queue.sort_by(keys)
    for index in queue.all():
        scheduler.waiting.push_back(index)
    queue.clear()
