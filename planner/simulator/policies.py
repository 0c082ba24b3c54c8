"""Each engine's way of filling a step, from the moves of `Scheduler`."""

from planner.simulator.jit import elective, kernel, wide
from planner.simulator.request import NEVER, spent
from planner.simulator.scheduler import (
    BATCHING,
    DECODES,
    EVERYONE,
    KV_CACHE,
    PREFILLS,
    SEQUENCE_LIMIT,
    TOKEN_BUDGET,
    Scheduler,
)
from planner.simulator.settings import DECODE_FIRST, RUNNING_FIRST, SGLANG, TGI, WHOLE_BATCH
from planner.simulator.whole_batch import schedule_whole_batch

# SGLang sets aside room for at most this much of a request's output, times a ratio that decays.
MOST_RESERVED_OUTPUT = 4096
RATIO_FLOOR = 0.14  # of its first value
RATIO_DECAY_STEPS = 600
RETRACTION_STEPS = 20  # what the survivors of a retraction are assumed still to need


@kernel
def schedule(scheduler: Scheduler) -> None:
    """Set `scheduled` on the requests that take part in the next step."""
    scheduler.begin_step()
    if scheduler.settings.policy == RUNNING_FIRST:  # vLLM, and Orca
        scheduler.schedule_running(EVERYONE)
        scheduler.schedule_waiting()
    else:
        _schedule_otherwise(scheduler)


@elective(None)
def _schedule_otherwise(scheduler: Scheduler) -> None:
    policy = scheduler.settings.policy
    if policy == DECODE_FIRST:  # Sarathi, TensorRT-LLM, and TGI with chunking
        scheduler.schedule_running(DECODES)
        scheduler.schedule_running(PREFILLS)
        scheduler.schedule_waiting()
    elif policy == SGLANG:
        _schedule_sglang(scheduler)
    elif policy == TGI:
        _schedule_tgi(scheduler)
    else:
        schedule_whole_batch(scheduler)


@kernel
def admits_nobody(scheduler: Scheduler) -> bool:
    """Whether steps that only decode will leave the queue as it is."""
    settings = scheduler.settings
    if not scheduler.waiting.size or settings.policy == WHOLE_BATCH:
        return True
    if scheduler.running.size >= settings.max_num_seqs:
        scheduler.blocker = SEQUENCE_LIMIT
        return True
    # SGLang and TGI grow more willing to admit with every step.
    return scheduler.stalled and settings.policy != SGLANG and settings.policy != TGI


@kernel
def _decode_all(scheduler: Scheduler) -> None:
    """Where the budget is for prefills, it never leaves a decode out."""
    budget, scheduler.budget = scheduler.budget, NEVER
    scheduler.schedule_running(DECODES)
    scheduler.budget = budget - (NEVER - scheduler.budget)
    scheduler.decodes += 1


@kernel
def _schedule_sglang(scheduler: Scheduler) -> None:
    """A prefill batch if one can be formed, and otherwise a decode batch."""
    settings = scheduler.settings
    if settings.mixed_chunk:
        _decode_all(scheduler)
    scheduler.schedule_running(PREFILLS)
    if scheduler.has_room():
        _admit_with_room_for_output(scheduler)
    if not settings.mixed_chunk and scheduler.budget == settings.max_num_batched_tokens:
        _decode_all(scheduler)
    if scheduler.victims.size:
        outputs, limits = 0, 1
        for index in scheduler.running.all():
            request = scheduler.requests[index]
            outputs += wide(request.known - request.prompt) + RETRACTION_STEPS
            limits += wide(request.limit - request.prompt)
        scheduler.decodes, scheduler.ratio = 0, min(1.0, outputs / limits)


@kernel
def _admit_with_room_for_output(scheduler: Scheduler) -> None:
    first = scheduler.settings.new_token_ratio
    decay = first * (1 - RATIO_FLOOR) / RATIO_DECAY_STEPS
    ratio = scheduler.ratio
    if scheduler.decodes:
        ratio = max(first * RATIO_FLOOR, ratio - decay * scheduler.decodes)
    reserved = 0
    for index in scheduler.running.all():
        reserved += _output_to_come(scheduler, index)
    reserved = wide(reserved * ratio)
    while scheduler.has_room():
        reserved += _output_to_come(scheduler, scheduler.waiting.head())
        if not scheduler.admit(scheduler.pool.blocks_for(reserved + 1)):
            return


@kernel
def _output_to_come(scheduler: Scheduler, index: int) -> int:
    request = scheduler.requests[index]
    return 0 if spent(request) else min(wide(request.limit - request.known), MOST_RESERVED_OUTPUT)


@kernel
def _schedule_tgi(scheduler: Scheduler) -> None:
    """Without chunking TGI pauses decoding for a prefill, but only for enough requests at once."""
    settings, size = scheduler.settings, scheduler.running.size
    scheduler.schedule_running(PREFILLS)
    overdue = scheduler.decodes + 1 >= settings.max_waiting_tokens
    if scheduler.has_room():
        if size and scheduler.joined and not scheduler.decodes:  # a decode follows each pause
            scheduler.blocker = BATCHING
        elif overdue or _would_admit(scheduler, wide(size * settings.waiting_served_ratio)):
            scheduler.schedule_waiting()
    if scheduler.admitted:
        scheduler.decodes, scheduler.joined = 0, size > 0
    elif scheduler.budget == settings.max_num_batched_tokens:
        _decode_all(scheduler)


@kernel
def _would_admit(scheduler: Scheduler, count: int) -> bool:
    """Whether the first `count` waiting requests fit together, cache hits aside."""
    waiting, pool, tried = scheduler.waiting, scheduler.pool, scheduler.members
    if count > min(waiting.size, scheduler.settings.max_num_seqs - scheduler.running.size):
        scheduler.blocker = BATCHING if count > waiting.size else SEQUENCE_LIMIT
        return False
    tokens = blocks = 0
    served_rank = waiting.served_rank
    while tried.size < count and tokens <= scheduler.budget and blocks <= pool.free:
        request = scheduler.requests[waiting.head()]
        tokens += wide(request.known)
        blocks += pool.blocks_for(max(wide(request.known), scheduler.reservation(request)))
        tried.append(waiting.head())
        waiting.pop()
    for index in tried.all():
        waiting.push(index)
    tried.clear()
    waiting.served_rank = served_rank
    scheduler.blocker = KV_CACHE if blocks > pool.free else TOKEN_BUDGET
    return tokens <= scheduler.budget and blocks <= pool.free
