"""Steps that only decode, taken without scheduling or delivering each.

While nothing is to be decided, a replica launches the same batches in turn, one for each stage of
its pipeline. A request's context then follows from how often its batch was delivered, so a step is
timed from sums, and the requests catch up afterwards. The result equals stepping.
"""

from planner.cost.work import Work, add
from planner.simulator.batch import Batch, accepted
from planner.simulator.executor import Executor
from planner.simulator.jit import inlined, kernel, outlined, unsigned, wide
from planner.simulator.meter import Step, Timing, gap_bin
from planner.simulator.repeats import carry_of, context_lead, context_of, repeated_work, summed_work
from planner.simulator.request import CALL_MASK, NEVER
from planner.simulator.settings import PERCENT

STRIDE = 16  # steps that are timed side by side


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
    now, free, steps = executor.now, batch.end, 0
    work = add(summed_work(executor, batch, repeats.deliveries), wasted)
    first_bin = gap_bin(free - now if overlap else meter.duration(work))
    # Durations only rise, so the last of a stride answers for all of it.
    while steps + STRIDE <= most and not executor.settings.drafts:
        total = duration = 0
        for step in range(steps, steps + STRIDE):
            duration = meter.duration(add(work, Work(0, 0, 0, 0, step * batch.size, 0.0, 0, 0.0)))
            total += duration
        if duration > (until - free - 1) // STRIDE or gap_bin(duration) != first_bin:
            break
        free, steps = free + total, steps + STRIDE
        now = free - duration if overlap else free
    while steps < most and now < until:
        duration = meter.duration(
            add(summed_work(executor, batch, repeats.deliveries + steps), wasted)
        )
        delivery = free if overlap else free + duration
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
    logs, slides, lead = executor.logs(step[2]), settings.sliding_groups > 0, context_lead(settings)
    for row in batch.all():
        index = wide(row.request)
        context = context_of(settings, requests[unsigned(index)], deliveries)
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
    steady = executor.scheduler.steady
    was_in_flight = overlap or (
        not batch.steady and requests[batch.rows[0].request].num_in_flight_tokens > 0
    )
    in_flight = launches >= deliveries if was_in_flight else launches > deliveries
    ahead = drafts + 1 if in_flight else 0
    # Deliveries before the last launch, and how far beyond them that launch reached.
    seen, reach = (
        deliveries if in_flight and not overlap else deliveries - 1,
        context_lead(settings) + drafts + 1,
    )
    gaps, stored, taken = batch.steady, steady.tokens() + deliveries * batch.steady, 0
    if batch.steady:
        steady.allocate(launches)
        steady.launch(launches)
    first, last = repeats.first_delivery, repeats.last_delivery
    together, call = NEVER if executor.meter.grouped() else previous, batch.call & CALL_MASK
    unhashed = 0 if in_flight and not overlap else 1
    for row in batch.all():
        request = requests[unsigned(row.request)]
        before = wide(request.num_tokens)
        tokens, end = before + deliveries, before + seen + reach
        if drafts:
            carry = carry_of(settings, request)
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
    kv.take_blocks(taken)
    executor.meter.count_gaps(repeats.first_delivery - previous, gaps, wide(0))
    return wide(stored)
