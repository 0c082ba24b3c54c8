"""Runs the batches that the scheduler plans, through the pipeline's stages, and delivers them."""

import numpy as np

from planner.cost.work import NO_WORK, Work, add, request_work
from planner.simulator.batch import Batch, accepted, new_batch
from planner.simulator.jit import (
    Array,
    Record,
    allocating,
    inlined,
    outlined,
    struct,
    unsigned,
    wide,
    zeros,
)
from planner.simulator.kv_settings import BY_LAYER
from planner.simulator.ledger import Ledger
from planner.simulator.meter import LONGEST_STEP, Meter, Step, Timing
from planner.simulator.request import (
    CALL_MASK,
    COMPLETED,
    LARGEST_BATCH,
    NEVER,
    NOT_SAMPLED,
    RUNNING,
)
from planner.simulator.scheduler import Scheduler
from planner.simulator.settings import PERCENT, SGLANG


@struct
class Executor:
    number: int  # of its rank, in the pool
    settings: Record
    requests: Array
    scheduler: Scheduler
    meter: Meter
    ledger: Ledger
    now: int
    last_delivery: int
    steps: int  # of the replica, counted on its first rank
    batches: list[Batch]  # one for each stage, and one more if asynchronous; oldest first
    outstanding: int  # of those. Empty ones hold a place too.
    stage_free: Array  # when each stage has finished what it was given

    def launch_alone(self, wasted: Work) -> tuple[Timing, bool]:
        """Launch the planned step of a replica's only rank. Also say if anything was planned."""
        batch, start = self.batches[self.outstanding], max(self.now, self.stage_free[0])
        work, stored = self.fill(batch)
        if self.settings.waits_for_tokens and self.continues_oldest(batch):
            start = max(start, self.batches[0].end)
        duration = self.meter.duration(add(work, wasted)) if batch.size else 0
        swapping = self.swapping(duration)
        timing = Timing(self.steps, start, swapping + duration, swapping)
        self.launch(work, wasted, stored, timing)
        return timing, batch.size > 0 or self.scheduler.victims.size > 0

    @inlined
    def launch(self, work: Work, wasted: Work, stored: int, timing: Timing) -> None:
        """Queue the batch that was filled on the GPUs."""
        scheduler, meter, batch = self.scheduler, self.meter, self.batches[self.outstanding]
        busy = self.occupy(batch, timing.start, timing.duration)
        if batch.size:
            meter.count_steps(wide(1), busy, work, wasted)
        empty = self.empty_slots(scheduler.kv.held * self.settings.block_size, stored)
        meter.count_memory(busy, scheduler.running.size, scheduler.kv.pool.used(), wide(0), empty)
        if self.logs(timing.start):
            self.log_batch(batch, (self.number, timing.number, timing.start, batch.end))
        if scheduler.kv.host.loads.size:
            scheduler.kv.host.start_loads(timing.start)
        self.outstanding += 1

    def swapping(self, duration: int) -> int:
        """The time that a step of this much compute waits for KV to move to or from the host."""
        swapped, fetching = self.scheduler.swapped, self.scheduler.fetching
        if fetching:
            return max(0, fetching - duration) if self.settings.loading == BY_LAYER else fetching
        return wide(min(swapped * self.settings.swap, LONGEST_STEP)) if swapped else 0

    def continues_oldest(self, batch: Batch) -> bool:
        """Whether a batch decodes a token that is still in the pipeline, and so in the oldest."""
        for row in batch.all():
            if not row.prefill and self.requests[row.request].num_in_flight_tokens > row.tokens:
                return True
        return False

    def fill(self, batch: Batch) -> tuple[Work, int]:
        """Move the scheduled tokens into a batch. Return its work, and all running tokens."""
        requests, running, window = self.requests, self.scheduler.running, self.meter.rates.window
        if len(batch.rows) < running.size:
            batch.grow(running.size)
        batch.call = self.scheduler.calls
        rows, call, work = batch.rows, batch.call & CALL_MASK, NO_WORK
        steady = self.scheduler.steady
        batch.steady = size = decodes = steady.decoding
        stored, context, window_context = steady.stored - steady.context, steady.context, 0
        steady.launch(wide(1))
        for index in running.after(steady.ends.size):
            request = requests[unsigned(index)]
            tokens, before = wide(request.num_scheduled_tokens), wide(request.num_computed_tokens)
            if not tokens:
                stored += before
                continue
            row = rows[unsigned(size)]
            size += 1
            row.request, row.tokens = index, tokens
            if tokens == 1 and request.sampled_at != NOT_SAMPLED:  # most rows, and summed apart
                row.drafts, row.emits, row.prefill = 0, 1, False
                request.num_output_placeholders += 1
                request.sampled_at = call
                decodes, context = decodes + 1, context + before
                window_context += min(before, window)
            else:
                work = add(work, self.fill_row(row, request, call))
            request.num_scheduled_tokens, request.num_computed_tokens = 0, before + tokens
            request.num_in_flight_tokens += tokens
        batch.size = size
        work = add(work, Work(decodes, decodes, 0, decodes, context, 0.0, window_context, 0.0))
        return work, stored + work.kv_tokens + work.tokens

    def fill_row(self, row: Record, request: Record, call: int) -> Work:
        """A chunk of a prompt, or a step with drafts."""
        tokens, before = wide(row.tokens), wide(request.num_computed_tokens)
        placeholders = wide(request.num_output_placeholders)
        drafts = before + tokens - wide(request.num_tokens) - placeholders
        row.drafts, row.emits, row.prefill = max(0, drafts), 0, request.sampled_at == NOT_SAMPLED
        if row.prefill and self.settings.host_blocks:
            self.scheduler.kv.host.store(wide(row.request), before + tokens)
        if drafts >= 0:
            row.emits = 1 if row.prefill else self.verify(request, drafts)
            request.num_output_placeholders = placeholders + 1 + drafts
            request.sampled_at = call
        return request_work(tokens, before, self.meter.rates.window, max(0, drafts))

    def verify(self, request: Record, drafts: int) -> int:
        """Tokens that a verify step yields. What too few drafts cut off is not made up later."""
        carry, acceptance = wide(request.acceptance_carry), self.settings.acceptance
        request.acceptance_carry = (carry + acceptance) % PERCENT
        return min(accepted(carry, wide(1), acceptance), drafts + 1)

    @inlined
    def occupy(self, batch: Batch, start: int, duration: int) -> int:
        """Pass a batch through every stage in turn. Return the time that it adds to being busy."""
        free, stages, time = self.stage_free, len(self.stage_free), start
        last = unsigned(stages - 1)
        idle_from = max(start, free[last])
        for stage in range(stages - 1):
            share = duration // (stages - stage)
            time = free[stage] = max(time, free[stage]) + share
            duration -= share
        batch.end = free[last] = max(time, free[last]) + duration
        return wide(batch.end - idle_from)

    def empty_slots(self, slots: int, stored: int) -> int:
        return max(0, slots - stored) * wide(self.settings.full_groups)

    def deliver(self) -> bool:
        """End the oldest batch, and hand out its tokens. False if it was empty."""
        requests, scheduler, batch = self.requests, self.scheduler, self.batches[0]
        previous, now = self.last_delivery, max(self.now, batch.end)
        self.now = self.last_delivery = now
        together = NEVER if self.meter.grouped() else previous
        gaps, sampled = batch.steady, batch.steady > 0
        if sampled:
            self.finish_steady()
        for row in batch.all():
            request = requests[unsigned(row.request)]
            request.num_in_flight_tokens -= row.tokens
            sampled = sampled or row.emits > 0
            decodes = row.tokens == 1 and not row.prefill and request.status == RUNNING
            if (
                decodes
                and request.last_token == together
                and request.num_tokens + 1 < request.length
            ):
                # Most rows: one more token, after the same gap.
                request.num_output_placeholders -= 1
                request.num_hashed_tokens = request.num_tokens
                request.num_tokens += 1
                request.last_token = now
                gaps += 1
            elif row.emits:
                gaps += self.deliver_row(row, request, previous)
        if sampled:
            self.meter.count_gaps(now - previous, gaps, wide(0))
            scheduler.futile = 0
        if self.settings.explain:
            self.ledger.idle(now)
        self.outstanding -= 1
        self.rotate(len(self.batches))
        return batch.size > 0

    def finish_steady(self) -> None:
        """End those of the oldest batch that are in no later one."""
        steady, later = self.scheduler.steady, self.outstanding - 1
        staying = self.batches[1].steady if later else steady.decoding
        while steady.ends.size > staying:
            self.scheduler.finish(steady.next_finished(later, self.now), wide(COMPLETED))

    def deliver_row(self, row: Record, request: Record, previous: int) -> int:
        """Return as `emit` does."""
        before, drafts, emits = wide(request.num_tokens), wide(row.drafts), wide(row.emits)
        tokens = min(before + emits, wide(request.length))
        if request.status == RUNNING:
            request.num_computed_tokens -= drafts + 1 - emits
            request.num_output_placeholders = wide(request.num_output_placeholders) - drafts - 1
            request.num_hashed_tokens = tokens - 1
        elif request.status >= COMPLETED or self.settings.policy == SGLANG:
            return 0  # vLLM still delivers a victim's token, and SGLang throws it away
        gaps = self.emit(request, self.now, previous)
        request.num_tokens, request.last_token = tokens, self.now
        if tokens == request.length:
            self.scheduler.finish(wide(row.request), wide(COMPLETED))
        elif row.prefill:
            self.scheduler.kv.store(wide(row.request), before)
        return gaps

    def rotate(self, count: int) -> None:
        """Move the oldest of the first `count` batches behind the others."""
        batches = self.batches
        for place in range(1, count):
            batches[place - 1], batches[place] = batches[place], batches[place - 1]

    @inlined
    def emit(self, request: Record, now: int, previous: int) -> int:
        """Time a delivery. Return 1 if it follows one at `previous`: those are counted together."""
        if request.num_tokens == request.prompt:
            request.first_token = now
            request.batch_size_at_first_token = min(self.scheduler.running.size, LARGEST_BATCH)
        elif request.last_token == previous and not self.meter.grouped():
            return 1
        else:
            self.meter.count_gaps(now - request.last_token, wide(1), wide(request.group))
        return 0

    def logs(self, start: int) -> bool:
        return bool(self.settings.log_from <= start < self.settings.log_until)

    @outlined
    def log_batch(self, batch: Batch, step: Step) -> None:
        for row in batch.all():
            tokens = wide(row.tokens)
            before = self.requests[row.request].num_computed_tokens - tokens
            self.meter.log(step, wide(row.request), tokens, before, wide(row.drafts))
        for index in self.scheduler.victims.all():
            self.meter.log(step, index, wide(0), wide(0), wide(0))


@allocating
def new_executor(number: int, scheduler: Scheduler, meter: Meter, ledger: Ledger) -> Executor:
    settings, batches = scheduler.settings, []
    for _ in range(settings.stages + 1 if settings.overlap else settings.stages):
        batches.append(new_batch(settings.drafts))
    stage_free = zeros(settings.stages, np.int64)
    requests = scheduler.requests
    return Executor(
        number, settings, requests, scheduler, meter, ledger, 0, 0, 0, batches, 0, stage_free
    )
