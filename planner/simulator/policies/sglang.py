"""SGLang's scheduler: a prefill batch if one can be formed, and otherwise a decode batch.

`running` here starts with the requests that decode. A half-done prompt comes after them, and then
the newcomers of the step being planned. Memory is counted in tokens, as SGLang counts it.
"""

from planner.simulator.indices import Indices, no_indices
from planner.simulator.jit import allocating, outlined, struct, wide
from planner.simulator.policies.sglang_projection import growth_fits
from planner.simulator.policies.sglang_queue import order_queue
from planner.simulator.radix import ROOT
from planner.simulator.request import NOBODY, OVER_KV_CACHE, RUNNING, finishing
from planner.simulator.scheduler import KV_CACHE, SEQUENCE_LIMIT, TOKEN_BUDGET, Scheduler
from planner.simulator.settings import LIMIT

# It sets aside room for at most this much of a request's output, times a ratio that decays.
CLIP_MAX_NEW_TOKENS = 4096
RATIO_FLOOR = 0.14  # of its first value
RATIO_DECAY_STEPS = 600
RETRACT_DECODE_STEPS = 20  # what the survivors of a retraction are assumed still to need


@struct
class Sglang:
    scheduler: Scheduler
    ratio: float
    chunked: int  # the half-done prompt
    orderings: int  # passes that have ordered the queue
    keys: Indices  # for sorting
    decoders: int  # running requests that decode
    # The prefill batch being planned.
    taken: int  # pages that its members have taken
    current: int  # tokens that it will take
    total: float  # with those that are set aside for output

    @outlined
    def schedule(self) -> None:
        if not self.schedule_prefills():
            self.schedule_decodes()

    def schedule_prefills(self) -> bool:
        """False if there are none."""
        scheduler, decoders = self.scheduler, self.tidy()
        self.decoders, prefills = decoders, self.prefill(decoders)
        scheduler.kv.radix.evict_down_to(scheduler.kv.pool.free)
        if not prefills:
            return False
        if scheduler.settings.mixed_chunk and self.decode(decoders, False):
            for _ in range(decoders):  # they follow the prompts
                scheduler.running.append(scheduler.running.pop(wide(0)))
            scheduler.batch_is_full = False
        elif self.chunked != NOBODY or not decoders:
            scheduler.batch_is_full = False
        return True

    def schedule_decodes(self) -> None:
        """Once no prefills were found."""
        self.decode(self.decoders, True)

    def tidy(self) -> int:
        """Store the half-done prompt's latest chunk, and count the requests that decode."""
        scheduler, index = self.scheduler, self.chunked
        if index == NOBODY or scheduler.requests[index].status != RUNNING:
            self.chunked = NOBODY
            return scheduler.running.size
        request = scheduler.requests[index]
        if request.num_computed_tokens // scheduler.settings.block_size > request.registered:
            scheduler.kv.store(index, wide(request.num_computed_tokens))
        scheduler.running.remove(index)
        scheduler.running.append(index)
        return scheduler.running.size - 1

    def prefill(self, decoders: int) -> bool:
        """Plan a prefill batch; false if there is none."""
        scheduler, settings, resumed = self.scheduler, self.scheduler.settings, self.chunked
        if not decoders:
            scheduler.batch_is_full = False
        if resumed == NOBODY and not (scheduler.waiting.size and self.has_seat()):
            return False
        self.orderings += order_queue(scheduler, self.keys, self.orderings)
        ratio, reserved = 1.0 if settings.ignore_eos else self.ratio, 0.0
        for index in scheduler.running.items[:decoders]:
            request = scheduler.requests[index]
            reserved += self.output_to_come(index, wide(request.num_tokens)) * ratio
        self.taken, self.current = 0, decoders if settings.mixed_chunk else 0
        self.total = self.current + reserved
        if decoders:
            self.total += settings.watermark_blocks * settings.block_size
        scheduler.budget -= self.current
        if resumed != NOBODY and not self.resume():
            return False
        while scheduler.waiting.size and self.admit(decoders):
            pass
        return resumed != NOBODY or scheduler.admitted > 0

    def has_seat(self) -> bool:
        scheduler = self.scheduler
        if scheduler.running.size >= scheduler.settings.max_num_seqs:
            scheduler.batch_is_full, scheduler.blocker = True, SEQUENCE_LIMIT
        return not scheduler.batch_is_full

    def output_to_come(self, index: int, tokens: int) -> int:
        if self.scheduler.settings.allocation == LIMIT:  # it has its blocks already
            return 0
        return min(wide(self.scheduler.limits[index]) - tokens, CLIP_MAX_NEW_TOKENS)

    def room(self) -> int:
        """Free and evictable tokens, before this batch took its own."""
        pages = self.scheduler.kv.pool.free + self.taken
        return pages * wide(self.scheduler.settings.block_size)

    def paged(self, tokens: int) -> int:
        return self.scheduler.kv.pool.blocks_for(tokens) * wide(self.scheduler.settings.block_size)

    def resume(self) -> bool:
        scheduler, index = self.scheduler, self.chunked
        request = scheduler.requests[index]
        tokens = wide(request.num_tokens - request.num_computed_tokens)
        tokens = min(tokens, scheduler.chunk, scheduler.budget, wide(self.room() - self.total))
        scheduler.blocker = TOKEN_BUDGET if scheduler.budget <= max(tokens, 0) else KV_CACHE
        if tokens <= 0:
            return False
        request.num_scheduled_tokens = tokens
        scheduler.budget -= tokens
        self.chunked = NOBODY
        self.charge(index, scheduler.kv.pool.free)
        return True

    def admit(self, decoders: int) -> bool:
        """Try the head of the queue. True if the next may be tried too."""
        scheduler, settings, kv = self.scheduler, self.scheduler.settings, self.scheduler.kv
        if scheduler.budget <= 0 and self.room() > self.total:
            scheduler.blocker = TOKEN_BUDGET
            return False
        index = scheduler.waiting.head()
        request, size = scheduler.requests[index], wide(settings.block_size)
        if not self.has_seat() or request.num_in_flight_tokens:
            return False
        if kv.uses_radix:
            kv.radix.lock(index, kv.radix.match(index, (request.num_tokens - 1) // size))
        hits = wide(request.registered)
        found = kv.host_hits(index, hits) if settings.host_blocks else hits
        before = scheduler.starting_point(request, found)
        tokens, fits = wide(request.num_tokens) - before, self.fits(index)
        most, within_budget = min(scheduler.budget, scheduler.chunk), True
        if not settings.chunked_prefill:  # a batch's first prompt may be of any length
            within_budget = self.paged(tokens) < scheduler.budget or not scheduler.admitted
        elif self.paged(tokens) > most:  # it is cut to whole pages, unless none could ever fit
            tokens = min(tokens, most) if scheduler.running.size == 0 else 0
            tokens = most // size * size if most >= size else tokens
            within_budget = tokens > 0 and self.chunked == NOBODY
        if not (fits and within_budget):
            kv.radix.lock(index, wide(ROOT))
            if not fits and not kv.pool.used():
                return scheduler.reject(wide(OVER_KV_CACHE))
            scheduler.blocker = TOKEN_BUDGET if fits else KV_CACHE
            scheduler.batch_is_full = not fits
            return False
        free = kv.pool.free
        kv.claim(index, hits, before)
        scheduler.start(hits, found, before, tokens)
        self.charge(index, free)
        if self.room() <= self.total:
            scheduler.batch_is_full, scheduler.blocker = True, KV_CACHE
        return not scheduler.batch_is_full

    def charge(self, index: int, free: int) -> None:
        """Take a member's pages. The pool had `free` before it took any."""
        scheduler, request = self.scheduler, self.scheduler.requests[index]
        end = wide(request.num_computed_tokens + request.num_scheduled_tokens)
        scheduler.kv.take(request, max(end, scheduler.reservation(index)))
        pages, output = free - scheduler.kv.pool.free, 0
        if end < request.num_tokens:
            self.chunked = index
        else:
            output = self.output_to_come(index, wide(request.prompt))
        tokens = wide(request.num_scheduled_tokens)
        scheduler.budget -= self.paged(tokens) - tokens
        self.taken += pages
        self.current += (pages + 1) * scheduler.settings.block_size
        self.total += (pages + 1) * scheduler.settings.block_size + output

    def fits(self, index: int) -> bool:
        """The admission test, for a request that has locked its hit."""
        scheduler, request = self.scheduler, self.scheduler.requests[index]
        claimed = max(wide(request.num_tokens), scheduler.reservation(index))
        pages = wide(scheduler.settings.state_blocks) + 1 - wide(request.registered)
        need = claimed + pages * wide(scheduler.settings.block_size)
        if not scheduler.settings.ignore_eos or scheduler.settings.allocation == LIMIT:
            output = self.output_to_come(index, wide(request.num_tokens))
            return need + output < self.room() - self.total
        if self.chunked != NOBODY:
            half_done = scheduler.requests[self.chunked]
            done = half_done.num_computed_tokens + half_done.num_scheduled_tokens
            need = self.paged(need) + self.paged(wide(half_done.num_tokens - done))
        return growth_fits(
            scheduler, self.keys, index, self.room() - self.current - self.paged(need)
        )

    def decode(self, decoders: int, may_retract: bool) -> bool:
        """Add the decodes to this step; false if none run."""
        scheduler, kv = self.scheduler, self.scheduler.kv
        need, ready, leaving = self.plan_decodes(decoders)
        if leaving:
            scheduler.batch_is_full = False
        if need > kv.pool.free:
            kv.radix.evict_down_to(wide(0))
            if leaving or not may_retract:
                return False
            decoders = self.retract(decoders)
        elif ready and may_retract:
            self.count_decodes(wide(1))
        for index in scheduler.running.items[:decoders]:
            request = scheduler.requests[index]
            tokens = scheduler.wanted(request, wide(scheduler.limits[index]))
            if tokens > 0:
                request.num_scheduled_tokens = tokens
                kv.take(request, request.num_computed_tokens + tokens)
        kv.radix.evict_down_to(kv.pool.free)
        return ready

    def plan_decodes(self, decoders: int) -> tuple[int, bool, bool]:
        """The pages that decoding takes, whether any can decode, and whether any is to finish."""
        scheduler, need, ready, leaving = self.scheduler, 0, False, False
        for index in scheduler.running.items[:decoders]:
            request = scheduler.requests[index]
            tokens = scheduler.wanted(request, wide(scheduler.limits[index]))
            leaving = leaving or finishing(request, wide(scheduler.limits[index]))
            if tokens > 0:
                pages = scheduler.kv.pool.blocks_for(request.num_computed_tokens + tokens)
                need, ready = need + max(0, pages - wide(request.blocks)), True
        return need, ready, leaving and scheduler.settings.overlap

    def retract(self, decoders: int) -> int:
        """Send back those with the fewest outputs, then the longest prompts. Return the rest."""
        scheduler, kv, size = self.scheduler, self.scheduler.kv, self.scheduler.settings.block_size
        for index in scheduler.running.items[:decoders]:
            request = scheduler.requests[index]
            prompt = wide(request.prompt)
            self.keys.append(((prompt - wide(request.num_tokens)) << 32) + prompt)
        scheduler.running.sort_by(self.keys)
        while self.plan_decodes(decoders)[0] > kv.pool.free:
            decoders -= 1
            scheduler.preempt(decoders)
            kv.radix.evict_down_to(kv.pool.free - RETRACT_DECODE_STEPS * decoders // size)
        outputs, limits = RETRACT_DECODE_STEPS * decoders, 1
        for index in scheduler.running.items[:decoders]:
            request = scheduler.requests[index]
            outputs += wide(request.num_tokens - request.prompt)
            limits += wide(scheduler.limits[index] - request.prompt)
        self.ratio = min(1.0, outputs / limits)
        scheduler.batch_is_full = False
        return decoders

    @outlined
    def count_decodes(self, steps: int) -> None:
        """Lower the ratio a step at a time, since SGLang's rounding decides close admissions."""
        first = self.scheduler.settings.new_token_ratio
        floor = first * RATIO_FLOOR
        for _ in range(steps):
            self.ratio = max(self.ratio - (first - floor) / RATIO_DECAY_STEPS, floor)
        self.scheduler.kv.radix.evict_down_to(self.scheduler.kv.pool.free)


@allocating
def new_sglang(scheduler: Scheduler) -> Sglang:
    ratio = scheduler.settings.new_token_ratio
    return Sglang(
        scheduler, ratio, NOBODY, 0, no_indices(), decoders=0, taken=0, current=0, total=0.0
    )
