"""Where each request's time went. Every nanosecond from arrival to last token goes to one part.

A waiting request is not touched. Each thing that can block the queue has a clock, and a request's
wait is how far those clocks moved between its arrival and its admission.
"""

import numpy as np

from planner.cost.work import NO_WORK, Work, add, request_work
from planner.simulator.batch import Batch, row_work
from planner.simulator.jit import Array, Record, kernel, outlined, record_type, struct, wide
from planner.simulator.meter import Load, Meter, Timing
from planner.simulator.request import NEVER
from planner.simulator.scheduler import BATCHING, KV_CACHE, KV_LOAD, Scheduler
from planner.simulator.settings import PERCENT, WHOLE_BATCH
from planner.simulator.timeline import Timeline

# The scheduler's blockers are the first parts.
STEP_UNDER_WAY, PREFILL, DECODE, BATCH_SIZE, OTHER_PREFILLS = range(KV_LOAD + 1, 10)
OTHER_RANKS, PREEMPTION, KV_TRANSFER, OVERHEAD, PARTS = range(10, 15)

RETRIED, LOADED = -1, -2  # in place of an account's preemptions, until its next step

ACCOUNT = record_type(
    admitted=np.int64,  # when its first step started; NEVER until then
    settled=np.int64,  # its parts cover the time up to here
    reached=np.int32,  # tokens below this were computed once already
    promised=np.int32,  # its tokens, once the batches in flight are delivered
    preemptions=np.int32,  # when it was last charged
)


@kernel
def _prefills(row: Record, request: Record) -> bool:
    in_prompt = request.num_computed_tokens - row.tokens < request.prompt
    return bool(in_prompt or not row.emits or row.tokens - row.drafts > 1)


@struct
class Ledger:
    scheduler: Scheduler
    meter: Meter
    timeline: Timeline
    accounts: Array
    parts: Array  # nanoseconds, by request and part
    first_parts: Array  # the same, as they stood at the first token
    clocks: Array  # by part
    settled: int  # when the next step can start
    idle_part: int  # whose clock runs until it does
    last_prefill_end: int
    decodes: Work  # of the batch that was split last

    @outlined
    def open(self, index: int, now: int) -> None:
        """Start the account of a request that is about to join the queue."""
        self.idle(now)
        if self.accounts[index].admitted == NEVER:
            for part in range(PARTS):
                self.parts[index, part] = -self.clocks[part]
            self.parts[index, STEP_UNDER_WAY] += self.settled - now

    @outlined
    def idle(self, until: int) -> None:
        """Let time pass in which no step started."""
        scheduler = self.scheduler
        if scheduler.unfinished() and until > self.settled:
            whole = scheduler.settings.policy == WHOLE_BATCH
            self.tick(BATCHING if whole else self.idle_part, until)
            running = scheduler.running.size
            waiting = scheduler.unfinished() - running
            self.timeline.record(self.settled, until, waiting, running, scheduler.kv.pool.used())
        self.settled = max(self.settled, until)

    def tick(self, part: int, until: int) -> None:
        """Run a clock. Memory that is short while the link is behind is the link's doing."""
        sending = max(0, min(until, self.scheduler.link_free) - self.settled)
        self.clocks[KV_TRANSFER if part == KV_CACHE else part] += sending
        self.clocks[part] += until - self.settled - sending

    def split(self, batch: Batch) -> tuple[Work, Work]:
        """Its prefills and its decodes."""
        requests, prefills, decodes = self.scheduler.requests, NO_WORK, NO_WORK
        for row in batch.all():
            work = row_work(row, requests[row.request], self.meter.rates.window)
            if _prefills(row, requests[row.request]):
                prefills = add(prefills, work)
            else:
                decodes = add(decodes, work)
        self.decodes = decodes
        return prefills, decodes

    @outlined
    def charge_step(self, batch: Batch, timing: Timing, prefill_time: int, decodes: Load) -> None:
        """Split a launched step for each running request, by what it would take with less.

        `prefill_time` and `decodes` are of all ranks.
        """
        scheduler, meter, requests = self.scheduler, self.meter, self.scheduler.requests
        start, swapping = timing.start, timing.swapping
        own, decode_time = meter.load(self.decodes), meter.lasts(decodes)
        lag = decode_time - meter.lasts(Load(own.gpu, own.host, own.launch, decodes.tokens))
        self.idle(start)
        for index in scheduler.kv.host.loads.all():
            if self.accounts[index].preemptions != LOADED:
                self.charge_load(index, start)
        if prefill_time:
            self.last_prefill_end = batch.end
        for row in batch.all():
            self.end_wait(wide(row.request), start)
            self.charge_row(row, batch.end, swapping, prefill_time, decode_time, lag)
        if scheduler.settings.stages == 1:  # in a pipeline the others are in batches of their own
            for index in scheduler.running.all():
                if self.accounts[index].promised < requests[index].length:
                    time = self.settle(index, batch.end, swapping)
                    self.parts[index, OTHER_PREFILLS] += min(time, prefill_time)
                    self.parts[index, BATCH_SIZE] += max(0, time - prefill_time)

    def charge_load(self, index: int, start: int) -> None:
        """Of a request that leaves the queue with this step, to wait for its KV from the host."""
        self.end_wait(index, start)
        account, ready = self.accounts[index], self.scheduler.kv.host.states[index].ready
        self.parts[index, KV_LOAD] += ready - start
        account.settled, account.preemptions = ready, LOADED

    def end_wait(self, index: int, start: int) -> None:
        """Close the wait of a request that this step admits."""
        request, account = self.scheduler.requests[index], self.accounts[index]
        if account.admitted == NEVER:
            account.admitted = start
            for part in range(PARTS):
                self.parts[index, part] += self.clocks[part]
        elif account.preemptions == LOADED:
            part = STEP_UNDER_WAY if self.idle_part == KV_LOAD else self.idle_part
            self.parts[index, part] += start - account.settled
        elif account.preemptions != request.preemptions:
            self.parts[index, PREEMPTION] += start - account.settled
        else:
            return
        account.settled, account.promised = start, request.num_tokens
        account.preemptions = request.preemptions

    def settle(self, index: int, end: int, swapping: int) -> int:
        """Take an account up to `end`, and return the time that is yet to be split."""
        account = self.accounts[index]
        time = end - wide(account.settled)
        account.settled = end
        part = KV_LOAD if self.scheduler.settings.host_blocks else PREEMPTION
        self.parts[index, part] += min(time, swapping)
        return max(0, time - swapping)

    def charge_row(
        self, row: Record, end: int, swapping: int, prefill_time: int, decode_time: int, lag: int
    ) -> None:
        """`lag` is how much longer the slowest rank's decodes take than this one's."""
        index, parts = wide(row.request), self.parts
        request, account = self.scheduler.requests[index], self.accounts[index]
        if account.promised >= request.length:  # it ends before this batch does
            return
        behind_prefill = self.last_prefill_end > account.settled
        time = self.settle(index, end, swapping)
        work = row_work(row, request, self.meter.rates.window)
        alone = min(time, self.meter.lasts(self.meter.load(work)))
        own, others = DECODE, 0
        if row.prefill and request.num_computed_tokens - row.tokens < account.reached:
            own, alone = PREEMPTION, time
        elif _prefills(row, request):
            own, others = PREFILL, max(0, min(time, prefill_time) - alone)
        elif behind_prefill:
            others = max(0, time - max(alone, decode_time))
        waited = min(lag, time - alone - others) if own == DECODE else 0
        parts[index, own] += alone
        parts[index, OTHER_RANKS] += waited
        parts[index, OTHER_PREFILLS] += others
        parts[index, BATCH_SIZE] += time - alone - others - waited
        account.reached = max(account.reached, request.num_computed_tokens - row.drafts)
        if row.emits and account.promised == request.prompt:
            for part in range(PARTS):
                self.first_parts[index, part] = parts[index, part]
        account.promised += wide(row.emits)

    @outlined
    def charge_decodes(self, batch: Batch) -> None:
        """The same for a batch that was fast-forwarded, once its requests have caught up."""
        meter, settings, steps = self.meter, self.scheduler.settings, batch.repeats[0].launches
        window, drafts = meter.rates.window, wide(settings.drafts)
        for row in batch.rows[: batch.size if steps else 0]:
            index = wide(row.request)
            request, account = self.scheduler.requests[index], self.accounts[index]
            last = request.num_computed_tokens - max(1, wide(request.num_in_flight_tokens))
            first = max(0, last - (steps - 1) * settings.acceptance // PERCENT)
            ends = meter.duration(request_work(drafts + 1, first, window, drafts))
            ends += meter.duration(request_work(drafts + 1, last, window, drafts))
            time = self.settle(index, batch.end, wide(0))
            alone = wide(min(steps * (ends / 2), time))
            self.parts[index, DECODE] += alone
            self.parts[index, BATCH_SIZE] += time - alone
            account.reached = last + 1
            account.promised = request.num_tokens
            if request.num_in_flight_tokens:
                account.promised += wide(row.emits)

    @outlined
    def elapse(self, end: int, blocks: int) -> None:
        scheduler = self.scheduler
        waiting, running = scheduler.unfinished() - scheduler.running.size, scheduler.running.size
        self.tick(scheduler.blocker, end)
        self.timeline.record(self.settled, end, waiting, running, blocks)
        self.settled = end
        self.idle_part = scheduler.blocker if waiting else STEP_UNDER_WAY

    @outlined
    def write_off(self, index: int, now: int) -> None:
        """The replica is lost: all time since the request's last token is like a preemption."""
        request, account = self.scheduler.requests[index], self.accounts[index]
        kept = max(0, request.last_token - request.arrival)
        share = min(1.0, kept / max(1, account.settled - request.arrival))
        account.admitted, account.settled = min(account.admitted, now), request.arrival
        account.reached = min(account.reached, request.num_tokens - 1)
        account.preemptions = RETRIED
        for part in range(PARTS):
            self.parts[index, part] = wide(self.parts[index, part] * share)
            account.settled += self.parts[index, part]
