"""The moves that every policy is made of: continue running requests, preempt, and admit."""

from planner.simulator.indices import Indices, no_indices
from planner.simulator.jit import (
    Array,
    Record,
    allocating,
    inlined,
    outlined,
    struct,
    unsigned,
    wide,
)
from planner.simulator.kv_cache import KvCache
from planner.simulator.queue import Queue
from planner.simulator.request import (
    CALL_MASK,
    COMPLETED,
    LIVELOCKED,
    NEVER,
    NOT_SAMPLED,
    OVER_KV_CACHE,
    OVER_TOKEN_BUDGET,
    RUNNING,
    finishing,
    prefilling,
)
from planner.simulator.settings import (
    CHUNK,
    DECODE_POOL,
    LIMIT,
    PREFILL_POOL,
    PRIORITY,
    PROMPT,
    SGLANG,
)
from planner.simulator.steady import Steady, new_steady

EVERYONE, DECODES, PREFILLS = range(3)
SEQUENCE_LIMIT, TOKEN_BUDGET, KV_CACHE, BATCHING, KV_LOAD = range(5)  # what the queue waits for

TOO_LONG = -1  # a request grew too long to recompute in one step

# Requests of equal priority and arrival can preempt each other for ever, in vLLM too.
MAX_FUTILE_PREEMPTIONS = 1000


@struct
class Scheduler:
    settings: Record
    requests: Array
    limits: Array  # the longest that each may get, as far as the engine can tell, if it asks
    kv: KvCache
    waiting: Queue
    running: Indices  # in the order of a batch
    steady: Steady
    ended: Indices  # for the fleet to collect
    received: Indices  # likewise: admitted to a decode pool
    parked: int  # finished prefills whose KV waits for the decode pool
    link_free: int  # when its link will have sent them all
    calls: int
    blocker: int
    stalled: bool  # nobody can be admitted until a request arrives, finishes or is preempted
    batch_is_full: bool  # SGLang does not try the queue until a request leaves
    futile: int  # preemptions of the oldest running request since the last token
    # The step being planned.
    victims: Indices
    aside: Indices
    budget: int  # tokens left
    chunk: int  # most tokens for one request
    admitted: int
    swapped: int  # tokens moved to or from the host
    fetching: int  # time on the link of what it loads from the host cache

    def unfinished(self) -> int:
        return self.running.size + self.waiting.size + self.kv.host.loads.size

    def begin_step(self) -> None:
        self.calls += 1
        self.victims.clear()
        self.kv.sliding.fresh.clear()
        self.budget = self.settings.max_num_batched_tokens - self.steady.decoding
        self.chunk = NEVER
        if self.settings.long_prefill_token_threshold and self.unfinished() > 1:
            self.chunk = self.settings.long_prefill_token_threshold
        self.admitted = self.swapped = self.fetching = 0
        self.stalled = False

    @inlined
    def wanted(self, request: Record, length: int) -> int:
        """Tokens that a running request could compute now, if it is thought to end at `length`."""
        if finishing(request, length):
            return 0
        settings, computed = self.settings, wide(request.num_computed_tokens)
        placeholders = wide(request.num_output_placeholders)
        tokens = wide(request.num_tokens) + placeholders - computed
        if (settings.stages == 1 and not settings.drafts) or request.sampled_at == NOT_SAMPLED:
            return tokens
        # A decode waits for its last token, or under async scheduling for a turn of the pipeline.
        recent = (self.calls - wide(request.sampled_at)) & CALL_MASK < settings.stages
        if placeholders and (recent or not settings.overlap):
            return 0
        return wide(min(tokens + settings.drafts, settings.max_model_len - 1 - computed))

    def schedule_running(self, phase: int) -> None:
        """Schedule running requests, in order of admission, while the budget lasts."""
        requests, running, settings = self.requests, self.running, self.settings
        plain = settings.stages == 1 and not (settings.drafts or settings.sliding_groups)
        plain, size = plain and phase != PREFILLS, wide(settings.block_size)
        items, position = running.items, self.steady.ends.size
        while position < running.size and self.budget > 0:
            request = requests[unsigned(items[unsigned(position)])]
            end = wide(request.num_computed_tokens) + 1
            decodes = request.sampled_at != NOT_SAMPLED and request.num_tokens + 1 < request.length
            if plain and decodes and (end <= request.blocks * size or self.kv.take(request, end)):
                # Most requests: one more token, and memory for it.
                request.num_hashed_tokens, request.num_scheduled_tokens = request.num_tokens, 1
                self.budget -= 1
                position += 1
            else:
                position = self.schedule_one(position, phase)

    def schedule_one(self, position: int, phase: int) -> int:
        """Return the position of the next running request."""
        index = self.running.items[position]
        request = self.requests[index]
        tokens = min(self.wanted(request, wide(request.length)), self.chunk, self.budget)
        computed = wide(request.num_computed_tokens)
        if self.settings.recurrent and tokens > 0:
            tokens = self.kv.sliding.aligned(index, computed, tokens)
        if tokens > 0 and (phase == EVERYONE or prefilling(request) == (phase == PREFILLS)):
            if not self.kv.allocate(index, computed + tokens):
                position = self.make_room(position, computed + tokens)
                if request.status != RUNNING:
                    return position
            request.num_scheduled_tokens = tokens
            self.budget -= tokens
        return position + 1

    @outlined
    def make_room(self, position: int, tokens: int) -> int:
        """Preempt until a running request fits or is itself the victim; return its position."""
        index = self.running.items[position]
        while True:
            victim = self.choose_victim()
            self.preempt(victim)
            if victim == position:
                return position
            if victim < position:
                position -= 1
            if self.kv.allocate(index, tokens):
                return position

    def choose_victim(self) -> int:
        if self.settings.order != PRIORITY:
            return self.running.size - 1
        victim, worst = 0, (-NEVER, 0)
        for position in range(self.running.size):
            index = self.running.items[position]
            standing = (wide(self.waiting.tiers[index]), wide(self.requests[index].arrival))
            if standing > worst:
                victim, worst = position, standing
        return victim

    @outlined
    def preempt(self, position: int) -> None:
        index = self.running.pop(position)
        request = self.requests[index]
        self.kv.release(index, True)
        self.budget += wide(request.num_scheduled_tokens)
        request.num_scheduled_tokens = request.num_output_placeholders = 0
        if not self.settings.swap:
            request.num_computed_tokens = 0
        self.swapped += wide(request.num_computed_tokens)
        request.preemptions += 1
        self.victims.append(index)
        self.blocker = KV_CACHE
        if position == 0 and not self.parked:
            self.futile += 1
        if self.futile > MAX_FUTILE_PREEMPTIONS:
            self.end(index, wide(LIVELOCKED))
            self.futile = 0
        elif self.settings.order == PRIORITY or self.settings.policy == SGLANG:
            self.waiting.push_back(index)
        else:
            self.waiting.push_front(index)

    def schedule_waiting(self) -> None:
        if not self.waiting.size:
            return
        drafts, decodes = self.padding()
        while self.has_room():
            request = self.requests[self.waiting.head()]
            if request.num_in_flight_tokens:  # a victim keeps its place until they are delivered
                self.waiting.set_aside(self.aside)
            elif not self.admit(wide(0), drafts, decodes):
                break
        if self.aside.size:
            self.waiting.put_back(self.aside)
            self.stalled = False

    def padding(self) -> tuple[int, bool]:
        """The last two arguments of `admit`."""
        decodes = prefills = False
        if self.settings.drafts:
            for index in self.running.all():
                if self.requests[index].num_scheduled_tokens:
                    decodes = True
                    prefills = prefills or self.requests[index].sampled_at == NOT_SAMPLED
        return 0 if prefills else wide(self.settings.drafts), decodes

    def has_room(self) -> bool:
        """Whether this step may take a waiting request. One that has preempted takes none."""
        return self.waiting.size > 0 and self.takes_more()

    def takes_more(self) -> bool:
        if self.victims.size:
            return False
        full = self.running.size >= self.settings.max_num_seqs
        self.blocker = SEQUENCE_LIMIT if full else TOKEN_BUDGET
        return self.budget > 0 and not full

    def admit(self, spoken_for: int, drafts: int, among_decodes: bool) -> bool:
        """Take the head of the queue, leaving `spoken_for` blocks free. False if it must wait.

        A request with one token to compute is padded with `drafts`, to look like the decodes.
        """
        settings, kv, index = self.settings, self.kv, self.waiting.head()
        request = self.requests[index]
        hit, length = kv.look_up(index), wide(request.num_tokens)
        found = kv.host_hits(index, hit[0]) if settings.host_blocks else hit[0]
        before = self.starting_point(request, found)
        tokens = self.first_chunk(index, before, drafts, among_decodes)
        if tokens <= 0:
            return tokens == TOO_LONG and self.reject(wide(OVER_TOKEN_BUDGET))
        claimed = max(before + tokens, self.reservation(index))
        need = kv.need(index, hit, before, claimed, False)
        if settings.reserve_full_isl and length > claimed:
            need = max(need, kv.need(index, hit, before, length, True))
        if (
            need + (settings.watermark_blocks + spoken_for if self.running.size else 0)
            > kv.pool.free
        ):
            if not kv.pool.used():
                return self.reject(wide(OVER_KV_CACHE))
            # Decoding only takes blocks away, unless they slide. Evictions can shrink a lone chunk.
            steady = settings.reserve_full_isl or settings.allocation != CHUNK
            self.stalled = steady and not settings.sliding_groups and length >= before + tokens
            self.blocker = KV_CACHE
            return False
        kv.claim(index, hit[0], before)
        self.start(hit[0], found, before, tokens)
        if claimed > before + tokens:
            kv.take(request, claimed)
        kv.allocate(index, before + tokens)
        return True

    def first_chunk(self, index: int, before: int, drafts: int, among_decodes: bool) -> int:
        """The tokens with which a request would join this step; 0 if it must wait, or TOO_LONG."""
        settings, length = self.settings, wide(self.requests[index].num_tokens)
        tokens = length - before
        pads = tokens == 1 and (among_decodes or before > 0)
        if pads and drafts < min(settings.max_num_batched_tokens, settings.max_model_len - length):
            tokens += drafts
            if tokens > self.budget:
                return 0
        tokens = min(tokens, self.chunk)
        if settings.chunked_prefill:
            tokens = min(tokens, self.budget)
        elif tokens > self.budget:
            return TOO_LONG if tokens > settings.max_num_batched_tokens else 0
        return self.kv.sliding.aligned(index, before, tokens) if settings.recurrent else tokens

    def starting_point(self, request: Record, hits: int) -> int:
        """Tokens that a waiting request has in a cache, swapped out or from another pool."""
        known = max(hits * self.settings.block_size, wide(request.num_computed_tokens))
        return wide(min(known, request.num_tokens - 1))

    def reservation(self, index: int) -> int:
        """Tokens that a request gets blocks for on admission, however few it computes."""
        if self.settings.allocation == LIMIT:
            # The last token is never computed, but drafts beyond it may be.
            return wide(self.limits[index]) - 1 + 2 * wide(self.settings.drafts)
        return wide(self.requests[index].num_tokens) if self.settings.allocation == PROMPT else 0

    def start(self, hits: int, found: int, before: int, tokens: int) -> None:
        """Move the head of the queue into this step, which loads its blocks from `hits` on."""
        index = self.waiting.head()
        self.fetching += self.dequeue(hits, found)
        if self.requests[index].preemptions:
            self.swapped += before - found * self.settings.block_size
        self.run(index, before, tokens)

    def dequeue(self, hits: int, found: int) -> int:
        """Return the time that the head's blocks from the host take on the link."""
        index, host = self.waiting.head(), self.kv.host
        request = self.requests[index]
        self.waiting.pop()
        if not request.preemptions and request.num_tokens == request.prompt:
            request.cached = found * self.settings.block_size
            if self.settings.host_blocks:
                host.states[index].loaded = (found - hits) * self.settings.block_size
        return host.fetch(index, hits, found) if found > hits else 0

    def run(self, index: int, before: int, tokens: int) -> None:
        request = self.requests[index]
        request.status, request.sampled_at = RUNNING, NOT_SAMPLED
        request.num_computed_tokens, request.num_scheduled_tokens = before, tokens
        self.budget -= tokens
        self.admitted += 1
        self.running.append(index)
        if self.settings.role == DECODE_POOL:
            self.received.append(index)

    def reject(self, status: int) -> bool:
        """End the head of the queue, which can never run. True: the next may be tried."""
        index = self.waiting.head()
        self.waiting.pop()
        self.end(index, status)
        return True

    def finish(self, index: int, status: int) -> None:
        request = self.requests[index]
        if request.status != RUNNING and request.blocks:
            self.kv.host.loads.remove(index)
            self.kv.release(index, False)
        elif request.status != RUNNING:
            self.waiting.discard()
        else:
            self.running.remove(index)
            if self.settings.role == PREFILL_POOL and status == COMPLETED:
                self.kv.store(index, wide(request.prompt))
                self.parked += 1
            else:
                self.kv.release(index, False)
        self.end(index, status)

    def unpark(self, index: int) -> None:
        self.kv.release(index, False)
        self.parked -= 1
        self.stalled = self.batch_is_full = False

    def end(self, index: int, status: int) -> None:
        self.requests[index].status = status
        self.ended.append(index)
        self.stalled = self.batch_is_full = False


@allocating
def new_scheduler(
    kv: KvCache, waiting: Queue, limits: Array, ended: Indices, received: Indices
) -> Scheduler:
    running = no_indices()
    return Scheduler(
        kv.settings,
        kv.requests,
        limits,
        kv,
        waiting,
        running,
        new_steady(kv, running),
        ended,
        received,
        parked=0,
        link_free=0,
        calls=0,
        blocker=0,
        stalled=False,
        batch_is_full=False,
        futile=0,
        victims=no_indices(),
        aside=no_indices(),
        budget=0,
        chunk=0,
        admitted=0,
        swapped=0,
        fetching=0,
    )
