"""One engine process: the loop that schedules batches, runs them and delivers their tokens."""

from planner.simulator.indices import Indices, no_indices
from planner.simulator.jit import Array, Record, allocating, struct, unsigned, wide
from planner.simulator.ledger import Ledger
from planner.simulator.meter import LONGEST_STEP, Meter, Step
from planner.simulator.policies import admits_nobody, schedule
from planner.simulator.request import COMPLETED, NEVER, RUNNING
from planner.simulator.scheduler import EVERYONE, Scheduler
from planner.simulator.settings import LIMIT, Settings
from planner.simulator.shape import NOTHING, Shape, chunk_shape, plus
from planner.simulator.whole_batch import held_until, padding

LONGEST_RUN = 1 << 16  # steps fast-forwarded at once, so that Ctrl-C is heard


@struct
class Replica:
    number: int
    settings: Settings
    requests: Array
    scheduler: Scheduler
    meter: Meter
    ledger: Ledger
    now: int
    steps: int
    # At most two batches are outstanding. Each is the requests it samples, and when it ends.
    outstanding: int
    older: Indices
    older_end: int
    newer: Indices
    newer_end: int  # when the GPU is next free
    delivering: bool  # waiting for the older batch, rather than about to schedule
    quiet_until: int  # no request finishes before this, unless another arrives

    def add(self, index: int, now: int) -> None:
        """Take a request. The replica must have advanced to `now`."""
        self.now = max(self.now, now)
        self.quiet_until = 0
        if self.settings.explain:
            self.ledger.open(index, now)
        self.scheduler.add(index)

    def abort(self, index: int, status: int) -> None:
        self.quiet_until = 0
        self.scheduler.finish(index, status)

    def horizon(self) -> int:
        """The earliest time at which a request can finish."""
        if not self.scheduler.unfinished():
            return NEVER
        return max(self.quiet_until, self.older_end if self.delivering else self.now + 1)

    def advance(self, until: int) -> bool:
        """Deliver batches that end by `until`, and schedule before it. False if out of fuel."""
        depth = 2 if self.settings.overlap else 1
        while self.meter.fuel > 0:
            if self.delivering:
                if self.older_end > until:
                    return True
                self.deliver()
                self.delivering = False
            elif not self.scheduler.unfinished():
                if not self.outstanding:
                    return True
                self.delivering = True
            elif self.now >= until:
                return True
            elif held_until(self.scheduler) > self.now:
                opening = held_until(self.scheduler)
                if self.outstanding:
                    self.delivering = True
                elif opening >= until:
                    self.quiet_until = opening + 1
                    return True
                else:
                    self.now = opening
            else:
                self.fast_forward(until)
                if self.now < until:
                    schedule(self.scheduler)
                    self.launch()
                    self.delivering = self.outstanding == depth
        return False

    def launch(self) -> None:
        """Queue the scheduled batch on the GPU."""
        requests, scheduler, meter = self.requests, self.scheduler, self.meter
        start, window = max(self.now, self.newer_end), meter.rates.window
        wasted = padding(scheduler, window)
        if self.settings.explain or self.logs(start):
            self.observe(start, wasted)
        batch, shape, stored = self.newer if self.outstanding else self.older, NOTHING, 0
        for index in scheduler.running.all():
            request = requests[unsigned(index)]
            tokens, before = wide(request.scheduled), wide(request.computed)
            stored += before + tokens
            if tokens:
                shape = plus(shape, chunk_shape(tokens, before, window))
                request.scheduled, request.computed = 0, before + tokens
                if before + tokens == request.known + request.pending:
                    request.pending += 1
                    batch.append(index)
        end = start + self.swapping()
        if shape.tokens:
            end += meter.duration(plus(shape, wasted))
            meter.count_steps(1, end - start, shape, wasted)
        empty = scheduler.pool.held * self.settings.block_size - stored
        meter.count_memory(end - start, scheduler.running.size, scheduler.pool.used(), 0, empty)
        self.steps += wide(shape.tokens > 0 or scheduler.victims.size > 0)
        self.newer_end = end
        if not self.outstanding:
            self.older_end = end
        self.outstanding += 1

    def swapping(self) -> int:
        return wide(min(self.scheduler.swapped * self.settings.swap, LONGEST_STEP))

    def observe(self, start: int, wasted: Shape) -> None:
        """Show the planned step to the log and the ledger, before it changes the requests."""
        shape = self.scheduler.shape(EVERYONE, self.meter.rates.window)
        computing = self.meter.duration(plus(shape, wasted)) if shape.tokens else 0
        end = start + self.swapping() + computing
        if self.logs(start):
            self.log_batch((self.number, self.steps, start, end))
        if self.settings.explain:
            self.ledger.charge_step(start, end, self.swapping())

    def deliver(self) -> None:
        """End the older batch: each request that it sampled gets a token."""
        requests, now = self.requests, max(self.now, self.older_end)
        previous, gaps = self.now, 0
        self.now = now
        for index in self.older.all():
            request = requests[unsigned(index)]
            if request.status >= COMPLETED:
                continue
            if request.status == RUNNING:  # a victim's token still arrives, and registers nothing
                request.pending -= 1
                request.keyed = max(request.keyed, request.known)
            gaps += self.emit(request, now, previous)
            request.known += 1
            request.last_token = now
            if request.known == request.length:
                self.scheduler.finish(index, COMPLETED)
        if self.older.size:
            self.meter.count_gaps(now - previous, gaps, 0)
            self.scheduler.futile = 0
        self.older.clear()
        self.older, self.newer = self.newer, self.older
        self.older_end = self.newer_end
        self.outstanding -= 1

    def emit(self, request: Record, now: int, previous: int) -> int:
        """Time a token. Return 1 if it follows one at `previous`: those are counted together."""
        if request.known == request.prompt:
            request.first_token = now
            request.crowd = self.scheduler.running.size
        elif request.last_token == previous and not self.meter.grouped():
            return 1
        else:
            self.meter.count_gaps(now - request.last_token, 1, wide(request.group))
        return 0

    def decode_run(self) -> tuple[int, int, int, int]:
        """How many coming steps only decode the running requests, with nothing else to decide.

        Also the KV tokens that the first reads, in all and within the sliding window, and the
        number of requests whose window is still filling.
        """
        requests, scheduler, window = self.requests, self.scheduler, self.meter.rates.window
        size, in_flight = scheduler.running.size, wide(self.settings.overlap)
        if not (
            self.settings.fast_forward
            and 0 < size <= self.settings.max_num_batched_tokens
            and self.outstanding == in_flight
            and self.older.size == size * in_flight
            and admits_nobody(scheduler)
        ):
            return 0, 0, 0, 0
        steps = LONGEST_RUN
        if self.settings.allocation != LIMIT:
            steps = min(scheduler.pool.free // size, LONGEST_RUN) * self.settings.block_size
        kv_tokens = window_kv_tokens = filling = 0
        for index in scheduler.running.all():
            request = requests[unsigned(index)]
            before = wide(request.computed)
            if request.pending != in_flight or request.known + in_flight != before + 1:
                return 0, 0, 0, 0
            steps = min(steps, wide(request.length - request.known) - 1)
            if not steps or before < request.prompt or request.registered < request.shareable:
                return 0, 0, 0, 0
            kv_tokens += before
            window_kv_tokens += min(before, window)
            if before < window:
                steps = min(steps, window - before)
                filling += 1
        return min(steps, LONGEST_RUN), kv_tokens, window_kv_tokens, filling

    def fast_forward(self, until: int) -> None:
        """Run a stretch of decode steps, if one comes next, without touching each request."""
        most, kv_tokens, window_kv_tokens, filling = self.decode_run()
        if not most:
            return
        meter, size, overlap = self.meter, self.scheduler.running.size, self.settings.overlap
        wasted = padding(self.scheduler, meter.rates.window)
        start = gpu_free = max(self.now, self.newer_end)
        now, first, steps, logging = self.now, 0, 0, start < self.settings.log_until
        while steps < most and now < until:
            shape = Shape(size, size, kv_tokens, 0.0, window_kv_tokens, 0.0)
            duration = meter.duration(plus(shape, wasted))
            delivery = gpu_free if overlap else gpu_free + duration
            if delivery > until:
                self.quiet_until = now + min(most - steps, (NEVER - now) // duration) * duration
                break
            if logging and self.logs(gpu_free):
                self.log_decodes((self.number, self.steps + steps, gpu_free, gpu_free + duration))
            if not steps:
                first = delivery
            elif meter.grouped():
                for index in self.scheduler.running.all():
                    meter.count_gaps(delivery - now, 1, wide(self.requests[index].group))
            else:
                meter.count_gaps(delivery - now, size, 0)
            now = delivery
            gpu_free += duration
            kv_tokens += size
            window_kv_tokens += filling
            steps += 1
        if not steps:
            return
        last = Shape(size, size, kv_tokens - size, 0.0, 0, 0.0)
        meter.count_steps(steps, gpu_free - start, last, wasted)
        pool = self.scheduler.pool
        held = pool.held
        self.catch_up(steps, first, now)
        # Memory is taken as it stood halfway through the stretch.
        grown, stored = pool.held - held, kv_tokens - size * (steps - 1) // 2
        empty = max(0, (2 * held + grown) * self.settings.block_size // 2 - stored)
        meter.count_memory(gpu_free - start, size, pool.used(), grown, empty)
        if self.settings.explain:
            self.ledger.charge_decodes(steps, gpu_free, pool.used() - grown // 2)
        self.steps += steps
        self.now = now
        self.older_end = self.newer_end = gpu_free

    def catch_up(self, steps: int, first: int, last: int) -> None:
        """Bring the running requests up to date with deliveries from `first` to `last`."""
        requests, scheduler, previous = self.requests, self.scheduler, self.now
        gaps = taken = 0
        for index in scheduler.running.all():
            request = requests[unsigned(index)]
            gaps += self.emit(request, first, previous)
            request.known += steps
            request.computed += steps
            request.last_token = last
            request.keyed = request.known - 1
            blocks = max(0, scheduler.pool.blocks_for(wide(request.computed)) - request.blocks)
            request.blocks += blocks
            taken += blocks
        scheduler.pool.hand_out(taken)
        self.meter.count_gaps(first - previous, gaps, 0)
        scheduler.futile = 0
        scheduler.decodes += steps

    def logs(self, start: int) -> bool:
        return self.settings.log_from <= start < self.settings.log_until

    def log_batch(self, step: Step) -> None:
        for index in self.scheduler.running.all():
            request = self.requests[index]
            if request.scheduled:
                self.meter.log(step, index, wide(request.scheduled), wide(request.computed))
        for index in self.scheduler.victims.all():
            self.meter.log(step, index, 0, 0)

    def log_decodes(self, step: Step) -> None:
        ahead = step[1] - self.steps
        for index in self.scheduler.running.all():
            self.meter.log(step, index, 1, wide(self.requests[index].computed) + ahead)

    def evacuate(self, now: int, orphans: Indices) -> None:
        """Hand over every unfinished request, with the tokens that its client has and no KV."""
        scheduler = self.scheduler
        while scheduler.running.size:
            orphans.append(scheduler.running.pop(0))
        while scheduler.waiting.size:
            orphans.append(scheduler.waiting.head())
            scheduler.waiting.pop()
        for index in orphans.all():
            scheduler.pool.release(index, False)
            self.requests[index].computed = self.requests[index].pending = 0
            if self.settings.explain:
                self.ledger.write_off(index, now)


@allocating
def new_replica(number: int, scheduler: Scheduler, meter: Meter, ledger: Ledger) -> Replica:
    return Replica(
        number,
        scheduler.settings,
        scheduler.requests,
        scheduler,
        meter,
        ledger,
        now=0,
        steps=0,
        outstanding=0,
        older=no_indices(),
        older_end=0,
        newer=no_indices(),
        newer_end=0,
        delivering=False,
        quiet_until=0,
    )
