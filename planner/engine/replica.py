"""One engine process: the loop that schedules batches, runs them and delivers their tokens."""

from planner.engine.indices import Indices, no_indices
from planner.engine.jit import Array, Record, allocating, struct
from planner.engine.meter import Meter, Shape, window_pairs
from planner.engine.request import COMPLETED, NEVER, RUNNING
from planner.engine.scheduler import Scheduler, new_scheduler
from planner.engine.settings import Settings

LONGEST_RUN = 1 << 16  # steps fast-forwarded at once, so that Ctrl-C is heard


@struct
class Replica:
    number: int
    settings: Settings
    requests: Array
    scheduler: Scheduler
    meter: Meter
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

    def add(self, index: int) -> None:
        """Take a request. The replica must have advanced to its arrival."""
        self.now = max(self.now, self.requests[index].arrival)
        self.quiet_until = 0
        self.scheduler.add(index)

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
            elif not self.fast_forward(until):
                self.scheduler.schedule()
                self.launch()
                self.delivering = self.outstanding == depth
        return False

    def launch(self) -> None:
        """Queue the scheduled batch on the GPU."""
        requests, scheduler, window = self.requests, self.scheduler, self.meter.rates.window
        start = max(self.now, self.newer_end)
        batch = self.newer if self.outstanding else self.older
        tokens = sequences = kv_tokens = window_kv_tokens = 0
        pairs = pairs_in_window = 0.0
        if self.settings.keep_steps:
            self.log_batch(start)
        for index in scheduler.running.all():
            request = requests[index]
            n, before = int(request.scheduled), int(request.computed)
            if not n:
                continue
            tokens += n
            sequences += 1
            kv_tokens += before
            window_kv_tokens += min(before, window)
            if n > 1:
                pairs += n * (before + n / 2)
                pairs_in_window += window_pairs(before, n, window)
            request.scheduled = 0
            request.computed += n
            if request.computed == request.known + request.pending:
                request.pending += 1
                batch.append(index)
        duration = 0
        if tokens:
            shape = Shape(tokens, sequences, kv_tokens, pairs, window_kv_tokens, pairs_in_window)
            duration = self.meter.duration(shape)
            self.count_steps(1, duration, shape)
        self.steps += int(tokens > 0 or scheduler.victims.size > 0)
        self.newer_end = start + duration
        if not self.outstanding:
            self.older_end = self.newer_end
        self.outstanding += 1

    def deliver(self) -> None:
        """End the older batch: each request that it sampled gets a token."""
        requests, now = self.requests, max(self.now, self.older_end)
        previous, gaps = self.now, 0
        self.now = now
        for index in self.older.all():
            request = requests[index]
            if request.status >= COMPLETED:
                continue
            if request.status == RUNNING:  # a victim's token still arrives, and registers nothing
                request.pending -= 1
                request.keyed = max(request.keyed, request.known)
            gaps += self.emit(request, now, previous)
            request.known += 1
            request.last_token = now
            if request.known == request.length:
                self.scheduler.finish(index)
                request.status = COMPLETED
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
            self.meter.count_gaps(now - request.last_token, 1, request.group)
        return 0

    def decode_run(self) -> tuple[int, int, int, int]:
        """How many coming steps only decode the running requests, with nothing else to decide.

        Also the KV tokens that the first reads, in all and within the sliding window, and the
        number of requests whose window is still filling.
        """
        requests, scheduler, window = self.requests, self.scheduler, self.meter.rates.window
        size, in_flight = scheduler.running.size, int(self.settings.overlap)
        if not (
            0 < size <= self.settings.max_num_batched_tokens
            and self.outstanding == in_flight
            and self.older.size == size * in_flight
            and scheduler.admits_nobody()
        ):
            return 0, 0, 0, 0
        steps = min(scheduler.pool.free // size, LONGEST_RUN) * self.settings.block_size
        kv_tokens = window_kv_tokens = filling = 0
        for index in scheduler.running.all():
            request = requests[index]
            before = int(request.computed)
            if request.pending != in_flight or request.known + in_flight != before + 1:
                return 0, 0, 0, 0
            steps = min(steps, int(request.length - request.known) - 1)
            if not steps or request.registered < request.shareable:
                return 0, 0, 0, 0
            kv_tokens += before
            window_kv_tokens += min(before, window)
            if before < window:
                steps = min(steps, window - before)
                filling += 1
        return min(steps, LONGEST_RUN), kv_tokens, window_kv_tokens, filling

    def fast_forward(self, until: int) -> bool:
        """Run a stretch of decode steps without touching each request; false if there is none."""
        most, kv_tokens, window_kv_tokens, filling = self.decode_run()
        meter, size, overlap = self.meter, self.scheduler.running.size, self.settings.overlap
        start = gpu_free = max(self.now, self.newer_end)
        now, first, steps = self.now, 0, 0
        while steps < most and now < until:
            duration = meter.duration(Shape(size, size, kv_tokens, 0.0, window_kv_tokens, 0.0))
            delivery = gpu_free if overlap else gpu_free + duration
            if delivery > until:
                self.quiet_until = now + min(most - steps, (NEVER - now) // duration) * duration
                break
            if self.settings.keep_steps:
                self.log_decodes(steps, gpu_free)
            if not steps:
                first = delivery
            elif meter.grouped():
                for index in self.scheduler.running.all():
                    meter.count_gaps(delivery - now, 1, self.requests[index].group)
            else:
                meter.count_gaps(delivery - now, size, 0)
            now = delivery
            gpu_free += duration
            kv_tokens += size
            window_kv_tokens += filling
            steps += 1
        if not steps:
            return False
        self.catch_up(steps, first, now)
        self.count_steps(steps, gpu_free - start, Shape(size, size, kv_tokens - size, 0.0, 0, 0.0))
        self.steps += steps
        self.now = now
        self.older_end = self.newer_end = gpu_free
        return True

    def catch_up(self, steps: int, first: int, last: int) -> None:
        """Bring the running requests up to date with deliveries from `first` to `last`."""
        requests, pool, previous, gaps = self.requests, self.scheduler.pool, self.now, 0
        for index in self.scheduler.running.all():
            request = requests[index]
            gaps += self.emit(request, first, previous)
            request.known += steps
            request.computed += steps
            request.last_token = last
            pool.allocate(index, request.computed)
            request.keyed = request.known - 1
        self.meter.count_gaps(first - previous, gaps, 0)
        self.scheduler.futile = 0

    def count_steps(self, steps: int, time: int, last: Shape) -> None:
        blocks = self.settings.blocks - self.scheduler.pool.free
        self.meter.count_steps(steps, time, last, blocks, self.scheduler.running.size)

    def log_batch(self, start: int) -> None:
        for index in self.scheduler.running.all():
            n, before = int(self.requests[index].scheduled), int(self.requests[index].computed)
            if n:
                self.meter.log(self.number, self.steps, start, index, n, before)
        for index in self.scheduler.victims.all():
            self.meter.log(self.number, self.steps, start, index, 0, 0)

    def log_decodes(self, ahead: int, start: int) -> None:
        for index in self.scheduler.running.all():
            before = int(self.requests[index].computed) + ahead
            self.meter.log(self.number, self.steps + ahead, start, index, 1, before)


@allocating
def new_replica(
    number: int, settings: Settings, requests: Array, prefix_ids: Array, meter: Meter
) -> Replica:
    scheduler = new_scheduler(settings, requests, prefix_ids)
    older, newer = no_indices(), no_indices()
    return Replica(
        number, settings, requests, scheduler, meter, 0, 0, 0, older, 0, newer, 0, False, 0
    )
