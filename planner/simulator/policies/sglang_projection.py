"""SGLang's admission test where every length is known: memory followed through time."""

from planner.simulator.indices import Indices
from planner.simulator.jit import kernel, wide
from planner.simulator.scheduler import Scheduler


@kernel
def growth_fits(scheduler: Scheduler, keys: Indices, newcomer: int, room: int) -> bool:
    """Whether the running requests and a newcomer never grow by `room` tokens, as they finish."""
    requests, radix, order = scheduler.requests, scheduler.kv.radix, scheduler.aside
    for index in scheduler.running.all():
        order.append(index)
    order.append(newcomer)
    peak = held = 0
    for index in order.all():
        to_come = wide(scheduler.limits[index] - requests[index].num_tokens)
        keys.append(-to_come)
        peak += to_come + 1
    if peak >= room:  # not if all grew at once, so count what each frees when it ends
        order.sort_by(keys)
        radix.visit += 1
        peak = 0
        for later in range(order.size):  # the last to finish first
            request, limit = requests[order.items[later]], scheduler.limits[order.items[later]]
            shared = request.registered - radix.unvisited(wide(request.hold))
            held += request.num_tokens - shared * scheduler.settings.block_size
            peak = max(peak, (limit - request.num_tokens + 1) * (later + 1) + held)
    order.clear()
    keys.clear()
    return peak - held < room
