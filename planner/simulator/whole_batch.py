"""Static and dynamic batching: a batch runs to its end before the next one starts."""

from planner.simulator.jit import elective, kernel, wide
from planner.simulator.request import NEVER, RUNNING, WAITING, spent
from planner.simulator.scheduler import BATCHING, EVERYONE, TOKEN_BUDGET, Scheduler
from planner.simulator.settings import WHOLE_BATCH
from planner.simulator.shape import NOTHING, Shape, chunk_shape, plus


@elective(0)
def held_until(scheduler: Scheduler) -> int:
    """The time before which no step starts, unless more requests arrive."""
    settings, arrivals = scheduler.settings, scheduler.arrivals
    if (
        settings.policy != WHOLE_BATCH
        or scheduler.running.size
        or scheduler.waiting.size >= settings.max_num_seqs
    ):
        return 0
    while scheduler.oldest < arrivals.size:
        request = scheduler.requests[arrivals.items[scheduler.oldest]]
        if request.status == WAITING:
            window = min(settings.batch_window, NEVER - wide(request.arrival))
            return min(wide(request.arrival) + window, settings.last_arrival)
        scheduler.oldest += 1
    return 0  # only preempted requests wait


@kernel
def schedule_whole_batch(scheduler: Scheduler) -> None:
    if scheduler.running.size:
        scheduler.schedule_running(EVERYONE)
        return
    longest = prompts = 0
    while scheduler.has_room():
        prompt = wide(scheduler.requests[scheduler.waiting.head()].known)
        longest, prompts = max(longest, prompt), prompts + prompt
        pad = ((scheduler.admitted + 1) * longest - prompts) * scheduler.settings.pad_prompts
        if pad and pad + prompt > scheduler.budget:
            scheduler.blocker = TOKEN_BUDGET
            break
        if not scheduler.admit(scheduler.pool.blocks_for(pad)):
            break
    if not scheduler.waiting.size:
        scheduler.blocker = BATCHING
    scheduler.members.clear()
    for index in scheduler.running.all():
        scheduler.members.append(index)


@elective(NOTHING)
def padding(scheduler: Scheduler, window: int) -> Shape:
    """What the next step computes in vain: finished rows, and prompts padded to the longest."""
    total, longest = NOTHING, 0
    if scheduler.settings.pad_prompts:
        for index in scheduler.members.all():
            longest = max(longest, wide(scheduler.requests[index].prompt))
    for index in scheduler.members.all():
        request = scheduler.requests[index]
        prompt = wide(request.prompt)
        pad = max(0, longest - prompt)
        if request.status != RUNNING or spent(request):
            extra = chunk_shape(1, wide(request.known + request.pending) - 1 + pad, window)
        elif request.computed:
            extra = Shape(0, 0, pad, 0.0, min(pad, max(0, window - prompt)), 0.0)
        else:
            tail = chunk_shape(pad, prompt, window)
            extra = Shape(pad, 0, 0, tail.pairs, 0, tail.window_pairs)
        total = plus(total, extra)
    return total
