"""Steps that only decode, taken without scheduling or delivering each.

While nothing is to be decided, a replica launches the same batches in turn, one for each stage of
its pipeline. A request's context then follows from how often its batch was delivered, so a step is
timed from sums, and the requests catch up afterwards. The result equals stepping.
"""

from planner.cost.work import Work, add, request_work
from planner.simulator.batch import Batch, accepted
from planner.simulator.executor import Executor
from planner.simulator.jit import Record, inlined, kernel, outlined, unsigned, wide
from planner.simulator.meter import Step, Timing, gap_bin
from planner.simulator.request import CALL_MASK, NEVER, NOT_SAMPLED, RUNNING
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
    room = LONGEST_RUN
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
    batch.size = 0
    for index in running.all():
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
    drafts, context = wide(settings.drafts), 0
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
    repeats.context = context + batch.size * _lead(settings)
    repeats.launches = repeats.deliveries = repeats.busy_time = 0
    if executor.meter.rates.window:
        shortest, longest = wide(NEVER), 0
        for row in batch.all():
            tokens = wide(requests[unsigned(row.request)].num_tokens) + _lead(settings)
            shortest, longest = min(shortest, tokens), max(longest, tokens)
        repeats.shortest, repeats.longest = shortest, longest
    if drafts:
        for hundredths in range(PERCENT + 1):
            carries[hundredths] = 0
        for row in batch.all():
            request = requests[row.request]
            room = min(room, settings.max_model_len - request.num_tokens - 2 * drafts - 2)
            carries[PERCENT - _carry(settings, request)] += 1
        for hundredths in range(PERCENT):
            carries[hundredths + 1] += carries[hundredths]
    return room


@inlined
def _lead(settings: Record) -> int:
    """A decode's context, over its delivered tokens. Async scheduling assumes that drafts pass."""
    return wide(settings.drafts) if settings.overlap else -1


@inlined
def _carry(settings: Record, request: Record) -> int:
    """As it stood before the verify step that is in flight, if one is."""
    carry = wide(request.acceptance_carry)
    return wide((carry - settings.acceptance) % PERCENT) if request.num_in_flight_tokens else carry


@inlined
def _context(settings: Record, request: Record, deliveries: int) -> int:
    tokens = deliveries
    if settings.drafts:
        tokens = accepted(_carry(settings, request), deliveries, settings.acceptance)
    return wide(request.num_tokens) + _lead(settings) + tokens


@inlined
def repeated_work(executor: Executor, batch: Batch, deliveries: int) -> Work:
    if executor.meter.rates.window:
        return _windowed_work(executor, batch, deliveries)
    return _summed_work(executor, batch, deliveries)


@inlined
def _summed_work(executor: Executor, batch: Batch, deliveries: int) -> Work:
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
    summed, repeats = _summed_work(executor, batch, deliveries), batch.repeats[0]
    kv_tokens, pairs, each = 0, 0.0, settings.drafts + 1
    if repeats.shortest + deliveries >= window:
        kv_tokens = batch.size * window
        pairs = float(summed.tokens * window) if settings.drafts else 0.0
    elif repeats.longest + (deliveries + 1) * each <= window:
        kv_tokens, pairs = summed.kv_tokens, summed.pairs
    else:
        for row in batch.all():
            context = _context(settings, requests[unsigned(row.request)], deliveries)
            work = request_work(each, context, window, settings.drafts)
            kv_tokens, pairs = kv_tokens + work.window_kv_tokens, pairs + work.window_pairs
    return add(summed, Work(0, 0, 0, 0, 0, 0.0, kv_tokens, pairs))


@kernel
def fast_forward(executor: Executor, rotations: int, wasted: Work, until: int) -> tuple[int, int]:
    """Take up to so many rotations, delivering by `until` and scheduling before it.

    Return the steps taken, and a time before which no request can finish.
    """
    settings, meter, batches = executor.settings, executor.meter, executor.batches
    stages, most, first_step = settings.stages, rotations * settings.stages, executor.steps
    kv, previous = executor.scheduler.kv, executor.last_delivery
    used, held, calls, place, duration = kv.pool.used(), kv.held, 0, 0, 0
    # An arrival only joins the queue, so the step under way need not be taken in full for it.
    latest = NEVER if settings.runs_ahead else until
    launched, delivered, visits = next_batch(executor), batches[0], _visits(executor)
    while calls < most and executor.now < until:
        now, repeats, duration = executor.now, launched.repeats[0], 0
        if launched.size:
            duration = meter.duration(
                add(repeated_work(executor, launched, repeats.deliveries), wasted)
            )
        start = max(now, executor.stage_free[0])
        if settings.waits_for_tokens and settings.overlap and launched.size:
            start = max(start, launched.end)
        delivery = max(now, delivered.end) if executor.outstanding else start + duration
        if delivery > latest:
            break
        calls += 1
        _launch(executor, launched, start, duration, calls)
        if launched.size:
            if visits:
                _visit(executor, launched, (executor.number, executor.steps, start, launched.end))
                if calls <= stages and settings.sliding_groups:  # a prompt's excess goes at once
                    used = kv.pool.used()
            executor.steps += 1
        _deliver(executor, delivered, delivery)
        if stages > 1:
            place = place + 1 if place + 1 < stages else 0
            launched = batches[place] if settings.overlap else delivered
            delivered = batches[place]
        elif not (visits or meter.rates.window or meter.grouped()):
            calls += _tight_loop(executor, launched, wasted, most - calls, until, latest)
    share = max(1, duration // stages)
    quiet_for = min((most - calls) // stages, max(0, NEVER - executor.now) // share) * share
    if calls:
        settle(executor, wasted, calls, previous, used, held)
        for _ in range(place):
            executor.rotate(stages)
    return executor.steps - first_step, executor.now + quiet_for


@kernel
def repeat_step(executor: Executor, timing: Timing, calls: int, delivery: int) -> None:
    """One such step of a rank that others keep time with."""
    batch = next_batch(executor)
    _launch(executor, batch, timing.start, timing.duration, calls)
    if batch.size and _visits(executor):
        _visit(executor, batch, (executor.number, timing.number, timing.start, batch.end))
    _deliver(executor, executor.batches[0], delivery)
    executor.rotate(executor.settings.stages)
    executor.meter.fuel -= 1


@inlined
def next_batch(executor: Executor) -> Batch:
    """The one to launch again."""
    return executor.batches[0 if executor.settings.overlap else wide(executor.settings.stages) - 1]


@inlined
def _launch(executor: Executor, batch: Batch, start: int, duration: int, calls: int) -> None:
    repeats = batch.repeats[0]
    repeats.busy_time += executor.occupy(batch, start, duration)
    repeats.launches += 1
    batch.call = executor.scheduler.calls + calls


@inlined
def _visits(executor: Executor) -> bool:
    settings = executor.settings
    return bool(executor.stage_free[0] < settings.log_until or settings.sliding_groups > 0)


@kernel
def _tight_loop(
    executor: Executor, batch: Batch, wasted: Work, most: int, until: int, latest: int
) -> int:
    """More steps of a single stage's batch, while their gaps share a bin. Return how many.

    This loop writes no memory, so all that does not change is read once.
    """
    meter, repeats, overlap = executor.meter, batch.repeats[0], executor.settings.overlap
    now, free, steps, first_bin = executor.now, batch.end, 0, 0
    while steps < most and now < until:
        duration = meter.duration(
            add(_summed_work(executor, batch, repeats.deliveries + steps), wasted)
        )
        delivery = free if overlap else free + duration
        if not steps:
            first_bin = gap_bin(delivery - now)
        if delivery > latest or gap_bin(delivery - now) != first_bin:
            break
        now, free, steps = delivery, free + duration, steps + 1
    if steps:
        meter.count_in_bin(first_bin, steps * batch.size, float(now - executor.now) * batch.size)
    repeats.busy_time += free - batch.end
    repeats.launches += steps
    repeats.deliveries += steps
    repeats.last_delivery = executor.now = executor.last_delivery = now
    batch.end = executor.stage_free[0] = free
    executor.steps += steps
    return steps


@outlined
def _visit(executor: Executor, batch: Batch, step: Step) -> None:
    """What a step must do for each request after all: log it, or slide its blocks along."""
    settings, kv, drafts = executor.settings, executor.scheduler.kv, wide(executor.settings.drafts)
    requests, sliding, deliveries = executor.requests, kv.sliding, batch.repeats[0].deliveries
    logs, slides, lead = executor.logs(step[2]), settings.sliding_groups > 0, _lead(settings)
    for row in batch.all():
        index = wide(row.request)
        context = _context(settings, requests[unsigned(index)], deliveries)
        if logs:
            executor.meter.log(step, index, drafts + 1, context, drafts)
        tokens, end = context - lead, context + drafts + 1
        if slides and not sliding.at_rest(index, tokens - 1, end, tokens):
            kv.allocate_sliding(index, tokens - 1, end, tokens)
    totals = executor.meter.totals[0]
    totals.peak_blocks = max(totals.peak_blocks, kv.pool.used())


@inlined
def _deliver(executor: Executor, batch: Batch, now: int) -> None:
    meter, repeats = executor.meter, batch.repeats[0]
    if not repeats.deliveries:
        repeats.first_delivery = now
    elif meter.grouped():
        for row in batch.all():
            group = wide(executor.requests[row.request].group)
            meter.count_gaps(now - repeats.last_delivery, wide(1), group)
    else:
        meter.count_gaps(now - repeats.last_delivery, batch.size, wide(0))
    repeats.deliveries += 1
    repeats.last_delivery = executor.now = executor.last_delivery = now


@kernel
def settle(
    executor: Executor, wasted: Work, calls: int, previous: int, used: int, held: int
) -> None:
    """Bring the requests and the totals up to date. The pool began with `used` and `held`."""
    settings, meter, scheduler = executor.settings, executor.meter, executor.scheduler
    kv, busy_time, stored = scheduler.kv, 0, 0
    for place in range(settings.stages):
        batch = executor.batches[place]
        repeats = batch.repeats[0]
        if batch.size and repeats.launches:
            last = repeated_work(executor, batch, max(0, repeats.deliveries - 1))
            meter.count_steps(repeats.launches, repeats.busy_time, last, wasted)
        busy_time += repeats.busy_time
        stored += repeats.context + batch.size + _catch_up(executor, batch, previous)
    # Memory is taken as it stood halfway through the stretch.
    grown = kv.pool.used() - used
    empty = executor.empty_slots((held + kv.held) * settings.block_size // 2, (stored + 1) // 2)
    meter.count_memory(busy_time, scheduler.running.size, kv.pool.used(), grown, empty)
    if settings.explain:
        for place in range(settings.stages):
            executor.ledger.charge_decodes(executor.batches[place])
        executor.ledger.elapse(executor.stage_free[0], kv.pool.used() - grown // 2)
        executor.ledger.idle(executor.now)
    scheduler.calls += calls
    scheduler.futile = 0


@kernel
def _catch_up(executor: Executor, batch: Batch, previous: int) -> int:
    """Give a batch's requests what it did meanwhile, and return their computed tokens."""
    settings, requests, kv = executor.settings, executor.requests, executor.scheduler.kv
    repeats, drafts, acceptance = batch.repeats[0], wide(settings.drafts), settings.acceptance
    launches, deliveries, overlap = repeats.launches, repeats.deliveries, settings.overlap
    if not (batch.size and (launches or deliveries)):
        return wide(repeats.context)
    was_in_flight = requests[batch.rows[0].request].num_in_flight_tokens > 0
    in_flight = launches >= deliveries if was_in_flight else launches > deliveries
    ahead = drafts + 1 if in_flight else 0
    # Deliveries before the last launch, and how far beyond them that launch reached.
    seen, reach = (
        deliveries if in_flight and not overlap else deliveries - 1,
        _lead(settings) + drafts + 1,
    )
    gaps = stored = taken = 0
    first, last = repeats.first_delivery, repeats.last_delivery
    together, call = NEVER if executor.meter.grouped() else previous, batch.call & CALL_MASK
    unhashed = 0 if in_flight and not overlap else 1
    for row in batch.all():
        request = requests[unsigned(row.request)]
        before = wide(request.num_tokens)
        tokens, end = before + deliveries, before + seen + reach
        if drafts:
            carry = _carry(settings, request)
            tokens = before + accepted(carry, deliveries, acceptance)
            end = before + accepted(carry, seen, acceptance) + reach
            row.emits = before + accepted(carry, deliveries + 1, acceptance) - tokens
            verified = deliveries + 1 if in_flight else deliveries
            request.acceptance_carry = (carry + verified * acceptance) % PERCENT
        if deliveries:
            alike = request.last_token == together and not row.prefill
            gaps += 1 if alike else executor.emit(request, first, previous)
            request.last_token = last
        if launches:  # a division costs less here than a branch that is hard to predict
            blocks = max(wide(request.blocks), kv.pool.blocks_for(end))
            taken += blocks - request.blocks
            request.blocks = blocks
        request.num_tokens, request.num_computed_tokens = tokens, tokens - 1 + ahead
        request.num_hashed_tokens, request.sampled_at = tokens - unhashed, call
        request.num_in_flight_tokens = request.num_output_placeholders = ahead
        row.tokens, row.prefill = drafts + 1, False
        stored += tokens
    stored += batch.size * (ahead - 1)
    kv.held += taken
    kv.pool.hand_out(taken * settings.full_groups)
    executor.meter.count_gaps(repeats.first_delivery - previous, gaps, wide(0))
    return stored
