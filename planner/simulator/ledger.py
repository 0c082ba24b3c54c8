"""Where each request's time went. Every nanosecond from arrival to last token goes to one part.

A waiting request is not touched. Each thing that can block the queue has a clock, and a request's
wait is how far those clocks moved between its arrival and its admission.
"""

import numpy as np

from planner.simulator.jit import Array, record_type, struct, wide
from planner.simulator.meter import Meter
from planner.simulator.request import NEVER, prefilling, spent
from planner.simulator.scheduler import BATCHING, DECODES, PREFILLS, Scheduler
from planner.simulator.shape import chunk_shape
from planner.simulator.timeline import Timeline

BLOCKERS = BATCHING + 1  # the scheduler's blockers are the first parts
STEP_UNDER_WAY, PREFILL, DECODE, BATCH_SIZE, OTHER_PREFILLS = range(BLOCKERS, 9)
PREEMPTION, KV_TRANSFER, OVERHEAD, PARTS = range(9, 13)

ACCOUNT = record_type(
    admitted=np.int64,  # when its first step started; NEVER until then
    settled=np.int64,  # its parts cover the time up to here
    reached=np.int64,  # tokens below this were computed once already
)


@struct
class Ledger:
    scheduler: Scheduler
    meter: Meter
    timeline: Timeline
    accounts: Array
    parts: Array  # nanoseconds, by request and part
    first_parts: Array  # the same, as they stood at the first token
    clocks: Array
    settled: int  # the end of the last step launched

    def open(self, index: int, now: int) -> None:
        """Start the account of a request that is about to join the queue."""
        self.idle(now)
        if self.accounts[index].admitted == NEVER:
            self.parts[index, STEP_UNDER_WAY] = self.settled - now
            for blocker in range(BLOCKERS):
                self.parts[index, blocker] = -self.clocks[blocker]

    def idle(self, until: int) -> None:
        waiting = self.scheduler.unfinished()
        if waiting and until > self.settled:
            self.clocks[BATCHING] += until - self.settled
            self.timeline.record(self.settled, until, waiting, 0, 0)
        self.settled = max(self.settled, until)

    def charge_step(self, start: int, end: int, swapping: int) -> None:
        """Split the planned step for each running request, by what it would take with less."""
        scheduler, meter, parts = self.scheduler, self.meter, self.parts
        window, time = meter.rates.window, end - start - swapping
        self.idle(start)
        prefills = scheduler.shape(PREFILLS, window)
        prefill_time, decode_time = 0, time
        if prefills.tokens:
            prefill_time = min(time, meter.duration(prefills))
            decode_time = min(time, meter.duration(scheduler.shape(DECODES, window)))
        for index in scheduler.running.all():
            request, account = scheduler.requests[index], self.accounts[index]
            if spent(request):
                continue
            self.end_wait(index, start)
            account.settled = end
            tokens, before = wide(request.scheduled), wide(request.computed)
            alone = min(time, meter.duration(chunk_shape(tokens, before, window)))
            if not tokens:
                own, alone, others = DECODE, 0, prefill_time
            elif before < account.reached:
                own, alone, others = PREEMPTION, time, 0
            elif prefilling(request):
                own, others = PREFILL, max(0, prefill_time - alone)
            else:
                own, others = DECODE, time - max(alone, decode_time)
            parts[index, own] += alone
            parts[index, OTHER_PREFILLS] += others
            parts[index, BATCH_SIZE] += time - alone - others
            parts[index, PREEMPTION] += swapping
            account.reached = max(account.reached, before + tokens)
            if tokens and before + tokens == request.prompt == request.known:
                for part in range(PARTS):
                    self.first_parts[index, part] = parts[index, part]
        self.elapse(end, scheduler.pool.used())

    def end_wait(self, index: int, start: int) -> None:
        account = self.accounts[index]
        if account.admitted == NEVER:
            account.admitted = start
            for blocker in range(BLOCKERS):
                self.parts[index, blocker] += self.clocks[blocker]
        else:
            self.parts[index, PREEMPTION] += start - account.settled

    def charge_decodes(self, steps: int, end: int, blocks: int) -> None:
        """The same for a stretch of decode steps, once the requests have caught up with it."""
        meter, window, time = self.meter, self.meter.rates.window, end - self.settled
        for index in self.scheduler.running.all():
            computed = wide(self.scheduler.requests[index].computed)
            first = meter.duration(chunk_shape(1, computed - steps, window))
            last = meter.duration(chunk_shape(1, computed - 1, window))
            alone = wide(min(steps * ((first + last) / 2), time))
            self.parts[index, DECODE] += alone
            self.parts[index, BATCH_SIZE] += time - alone
            self.accounts[index].settled, self.accounts[index].reached = end, computed
        self.elapse(end, blocks)

    def elapse(self, end: int, blocks: int) -> None:
        scheduler = self.scheduler
        waiting, running = scheduler.waiting.size, scheduler.running.size
        self.clocks[scheduler.blocker] += end - self.settled
        self.timeline.record(self.settled, end, waiting, running, blocks)
        self.settled = end

    def write_off(self, index: int, now: int) -> None:
        """The replica is lost: all time since the request's last token is like a preemption."""
        request, account = self.scheduler.requests[index], self.accounts[index]
        kept = max(0, request.last_token - request.arrival)
        share = min(1.0, kept / max(1, account.settled - request.arrival))
        account.admitted, account.settled = min(account.admitted, now), request.arrival
        account.reached = min(account.reached, request.known - 1)
        for part in range(PARTS):
            self.parts[index, part] = wide(self.parts[index, part] * share)
            account.settled += self.parts[index, part]
