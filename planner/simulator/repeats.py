"""How often a rank can launch the same batches again, and their work each time, from sums."""

from planner.cost.work import Work, add, request_work
from planner.simulator.batch import Batch, accepted
from planner.simulator.executor import Executor
from planner.simulator.jit import Record, inlined, kernel, outlined, unsigned, wide
from planner.simulator.request import NEVER, NOT_SAMPLED, RUNNING
from planner.simulator.settings import LIMIT, PERCENT, SGLANG

LONGEST_RUN = 1 << 16  # tokens fast-forwarded at once, so that Ctrl-C is heard


@kernel
def rotations_ahead(executor: Executor) -> int:
    """How often every running request can decode before one finishes or memory runs short."""
    settings, scheduler, batches = executor.settings, executor.scheduler, executor.batches
    size, stages, drafts = scheduler.running.size, settings.stages, settings.drafts
    if not size or executor.outstanding != len(batches) - 1:
        return 0
    if not settings.overlap and not _gather(executor, batches[stages - 1]):
        return 0
    for place in range(stages):
        size -= batches[place].size
        if batches[place].size * (drafts + 1) > settings.max_num_batched_tokens:
            return 0
    if size or 0 < settings.long_prefill_token_threshold <= drafts:
        return 0
    room = min(LONGEST_RUN, scheduler.steady.room())
    for place in range(stages):
        room = _prepare(executor, batches[place], room)
    if room > 0 and settings.allocation != LIMIT:
        groups = scheduler.running.size * (settings.full_groups + settings.sliding_groups)
        blocks = min(scheduler.kv.pool.free // groups, LONGEST_RUN)
        room = min(room, blocks * settings.block_size - (2 * drafts + 2 if drafts else 0))
    return wide(max(0, room) * PERCENT // settings.acceptance)


@kernel
def _gather(executor: Executor, batch: Batch) -> bool:
    """Without async scheduling, the requests that are in no batch make up the next."""
    running, drafts = executor.scheduler.running, executor.settings.drafts
    if len(batch.rows) < running.size:
        batch.grow(running.size)
    batch.size = batch.steady = executor.scheduler.steady.ends.size
    for index in running.after(batch.steady):
        request = executor.requests[unsigned(index)]
        if request.sampled_at == NOT_SAMPLED or request.length - request.num_tokens == 1:
            return False
        if not request.num_in_flight_tokens:
            row = batch.rows[unsigned(batch.size)]
            row.request, row.drafts, row.emits, row.prefill = index, drafts, 1, False
            batch.size += 1
    return True


@kernel
def _prepare(executor: Executor, batch: Batch, room: int) -> int:
    """Sum a batch's contexts, and lower `room` to the tokens that each request may still get."""
    settings, requests, carries = executor.settings, executor.requests, batch.carries
    drafts, context = wide(settings.drafts), executor.scheduler.steady.tokens()
    # Otherwise a prompt's last chunk differs from a decode in what follows it.
    plain = settings.stages == 1 and settings.policy != SGLANG and not settings.sliding_groups
    for row in batch.all():
        request = requests[unsigned(row.request)]
        room = min(room, wide(request.length - request.num_tokens) - 1)
        if room <= 0 or request.status != RUNNING or not row.emits or row.drafts != drafts:
            return 0
        if row.prefill and (drafts or not plain):
            return 0
        context += request.num_tokens
    repeats = batch.repeats[0]
    repeats.context = context + batch.size * context_lead(settings)
    repeats.launches = repeats.deliveries = repeats.busy_time = 0
    if executor.meter.rates.window:
        shortest, longest = wide(NEVER), 0
        for row in batch.all():
            tokens = wide(requests[unsigned(row.request)].num_tokens) + context_lead(settings)
            shortest, longest = min(shortest, tokens), max(longest, tokens)
        repeats.shortest, repeats.longest = shortest, longest
    if drafts:
        for hundredths in range(PERCENT + 1):
            carries[hundredths] = 0
        for row in batch.all():
            request = requests[row.request]
            room = min(room, settings.max_model_len - request.num_tokens - 2 * drafts - 2)
            carries[PERCENT - carry_of(settings, request)] += 1
        for hundredths in range(PERCENT):
            carries[hundredths + 1] += carries[hundredths]
    return room


@inlined
def context_lead(settings: Record) -> int:
    """A decode's context, over its delivered tokens. Async scheduling assumes that drafts pass."""
    return wide(settings.drafts) if settings.overlap else -1


@inlined
def carry_of(settings: Record, request: Record) -> int:
    """As it stood before the verify step that is in flight, if one is."""
    carry = wide(request.acceptance_carry)
    return wide((carry - settings.acceptance) % PERCENT) if request.num_in_flight_tokens else carry


@inlined
def context_of(settings: Record, request: Record, deliveries: int) -> int:
    tokens = deliveries
    if settings.drafts:
        tokens = accepted(carry_of(settings, request), deliveries, settings.acceptance)
    return wide(request.num_tokens) + context_lead(settings) + tokens


@inlined
def repeated_work(executor: Executor, batch: Batch, deliveries: int) -> Work:
    if executor.meter.rates.window:
        return _windowed_work(executor, batch, deliveries)
    return summed_work(executor, batch, deliveries)


@inlined
def summed_work(executor: Executor, batch: Batch, deliveries: int) -> Work:
    settings, size, context = executor.settings, batch.size, batch.repeats[0].context
    each, pairs = settings.drafts + 1, 0.0
    tokens = size * each  # outside the branch, so that a loop prices them once
    if settings.drafts:
        hundredths = deliveries * settings.acceptance
        context += size * (hundredths // PERCENT) + batch.carries[hundredths % PERCENT]
        pairs = each * (context + tokens / 2)
    else:
        context += size * deliveries
    return Work(tokens, size, 0, tokens, context, pairs, 0, 0.0)


@outlined
def _windowed_work(executor: Executor, batch: Batch, deliveries: int) -> Work:
    """Sums serve only while every request's window is full, or none is."""
    settings, window, requests = executor.settings, executor.meter.rates.window, executor.requests
    summed, repeats = summed_work(executor, batch, deliveries), batch.repeats[0]
    kv_tokens, pairs, each = 0, 0.0, settings.drafts + 1
    if repeats.shortest + deliveries >= window:
        kv_tokens = batch.size * window
        pairs = float(summed.tokens * window) if settings.drafts else 0.0
    elif repeats.longest + (deliveries + 1) * each <= window:
        kv_tokens, pairs = summed.kv_tokens, summed.pairs
    else:
        for row in batch.all():
            context = context_of(settings, requests[unsigned(row.request)], deliveries)
            work = request_work(each, context, window, settings.drafts)
            kv_tokens, pairs = kv_tokens + work.window_kv_tokens, pairs + work.window_pairs
    return add(summed, Work(0, 0, 0, 0, 0, 0.0, kv_tokens, pairs))
