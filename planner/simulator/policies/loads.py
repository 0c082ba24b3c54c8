"""vLLM with offloading: a request takes its GPU blocks, and waits aside while they are loaded.

Once they are, it goes before the queue. It cannot be preempted meanwhile, so a load starts only
if it leaves room for the rest of every prompt that is under way.
"""

from planner.simulator.jit import kernel, outlined, wide
from planner.simulator.request import NEVER, NOT_SAMPLED, OVER_KV_CACHE, OVER_TOKEN_BUDGET
from planner.simulator.scheduler import EVERYONE, KV_CACHE, KV_LOAD, TOO_LONG, Scheduler


@outlined
def schedule_with_loads(scheduler: Scheduler, now: int) -> None:
    host, waiting = scheduler.kv.host, scheduler.waiting
    scheduler.schedule_running(wide(EVERYONE))
    if not (waiting.size or host.loads.size):
        return
    drafts, decodes = scheduler.padding()
    going = True
    while going and host.loads.size and host.states[host.loads.items[0]].ready <= now:
        going = scheduler.takes_more() and _resume(scheduler, drafts, decodes)
    while going and scheduler.has_room():
        index = waiting.head()
        hit = scheduler.kv.look_up(index)
        found = scheduler.kv.host_hits(index, hit[0])
        in_flight = scheduler.requests[index].num_in_flight_tokens > 0
        if in_flight or host.is_loading(index, hit[0], found, now):
            waiting.set_aside(scheduler.aside)
        elif found > hit[0]:
            going = _load(scheduler, hit, found)
        else:
            going = scheduler.admit(wide(0), drafts, decodes)
    if host.loads.size or scheduler.aside.size:
        scheduler.stalled = False
    # What waits behind a load, or for memory that loads hold, waits for the link.
    on_link = host.loads.size > 0 and host.states[host.loads.items[0]].ready > now
    if on_link and (scheduler.blocker == KV_CACHE or (going and not waiting.size)):
        scheduler.blocker = KV_LOAD
    waiting.put_back(scheduler.aside)


@kernel
def _whole(scheduler: Scheduler, index: int) -> int:
    """Tokens that a request needs blocks for, to reach its next token."""
    tokens = wide(scheduler.requests[index].num_tokens + scheduler.settings.drafts)
    return max(tokens, scheduler.reservation(index))


@kernel
def _load(scheduler: Scheduler, hit: tuple[int, int], found: int) -> bool:
    """Start to load the head of the queue. False if it must wait."""
    settings, kv, requests = scheduler.settings, scheduler.kv, scheduler.requests
    index, tokens, reserved = scheduler.waiting.head(), found * wide(settings.block_size), 0
    for other in kv.host.loads.all():
        reserved += kv.growth(other, _whole(scheduler, other))
    for other in scheduler.running.all():
        if requests[other].sampled_at == NOT_SAMPLED:
            reserved += kv.growth(other, _whole(scheduler, other))
    whole = kv.need(index, hit, tokens, _whole(scheduler, index), True)
    need = kv.need(index, hit, tokens, tokens, False)
    spare = kv.pool.free - (settings.watermark_blocks if scheduler.running.size else 0)
    if max(whole, need + reserved) > spare and kv.pool.used():
        # Decoding only takes blocks away, unless they slide.
        steady = settings.reserve_full_isl and not (settings.sliding_groups or settings.drafts)
        scheduler.stalled, scheduler.blocker = steady and whole > spare, KV_CACHE
        return False
    if need > spare:
        return scheduler.reject(wide(OVER_KV_CACHE))
    kv.claim(index, hit[0], tokens)
    state = kv.host.states[index]
    state.link_time, state.ready = scheduler.dequeue(hit[0], found), NEVER
    requests[index].num_computed_tokens = tokens
    kv.take_all(index, tokens)
    kv.host.loads.append(index)
    return True


@kernel
def _resume(scheduler: Scheduler, drafts: int, among_decodes: bool) -> bool:
    """Admit the request whose load is the oldest. False if it must wait."""
    settings, kv = scheduler.settings, scheduler.kv
    index = wide(kv.host.loads.items[0])
    request = scheduler.requests[index]
    request.num_hashed_tokens = request.num_computed_tokens
    kv.register(index, kv.pool.texts.shareable(index))
    before = scheduler.starting_point(request, wide(0))
    tokens = scheduler.first_chunk(index, before, drafts, among_decodes)
    if tokens == TOO_LONG:
        scheduler.finish(index, wide(OVER_TOKEN_BUDGET))
    if tokens <= 0:
        return tokens == TOO_LONG
    claimed = max(before + tokens, scheduler.reservation(index))
    need = kv.growth(index, max(claimed, request.num_tokens if settings.reserve_full_isl else 0))
    if need + (settings.watermark_blocks if scheduler.running.size else 0) > kv.pool.free:
        scheduler.blocker = KV_CACHE
        if scheduler.running.size or scheduler.parked:
            return False
        scheduler.finish(index, wide(OVER_KV_CACHE))
        return True
    kv.host.loads.pop(wide(0))
    scheduler.run(index, before, tokens)
    if claimed > before + tokens:
        kv.take(request, claimed)
    kv.allocate(index, before + tokens)
    return True
