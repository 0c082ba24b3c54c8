"""The moves that every policy is made of: continue running requests, preempt, and admit."""

from planner.simulator.indices import Indices, no_indices
from planner.simulator.jit import Array, Record, allocating, inlined, struct, unsigned, wide
from planner.simulator.kv import BlockPool, new_pool
from planner.simulator.queue import Queue, new_queue
from planner.simulator.request import (
    LIVELOCKED,
    NEVER,
    OVER_TOKEN_BUDGET,
    RUNNING,
    prefilling,
    spent,
)
from planner.simulator.settings import CHUNK, LIMIT, PRIORITY, PROMPT, SGLANG, WHOLE_BATCH, Settings
from planner.simulator.shape import NOTHING, Shape, chunk_shape, plus

EVERYONE, DECODES, PREFILLS = range(3)
SEQUENCE_LIMIT, TOKEN_BUDGET, KV_CACHE, BATCHING = range(4)  # what keeps the queue waiting

# Requests of equal priority and arrival can preempt each other for ever, in vLLM too.
MAX_FUTILE_PREEMPTIONS = 1000


@struct
class Scheduler:
    settings: Settings
    requests: Array
    pool: BlockPool
    waiting: Queue
    running: Indices  # in order of admission
    blocker: int
    stalled: bool  # nobody can be admitted until a request arrives, finishes or is preempted
    futile: int  # preemptions of the oldest running request since the last token
    # The step being planned.
    victims: Indices
    budget: int  # tokens left
    chunk: int  # most tokens for one request
    admitted: int
    swapped: int  # tokens moved to or from the host
    # What some policies remember from step to step.
    decodes: int  # decode steps since the policy last set this to 0
    ratio: float  # SGLang's new-token ratio at that time
    joined: bool  # whether TGI's last prefill interrupted a running batch
    members: Indices  # of a whole batch, finished ones too
    arrivals: Indices  # in order; those before `oldest` wait no longer
    oldest: int

    def unfinished(self) -> int:
        return self.running.size + self.waiting.size

    def add(self, index: int) -> None:
        if not self.unfinished():
            self.decodes, self.ratio = 0, self.settings.new_token_ratio
        if self.settings.policy == WHOLE_BATCH:
            self.arrivals.append(index)
        self.waiting.push_back(index)
        self.stalled = False

    def begin_step(self) -> None:
        self.victims.clear()
        self.budget = self.settings.max_num_batched_tokens
        self.chunk = NEVER
        if self.settings.long_prefill_token_threshold and self.unfinished() > 1:
            self.chunk = self.settings.long_prefill_token_threshold
        self.admitted = self.swapped = 0
        self.stalled = False

    def schedule_running(self, phase: int) -> None:
        """Set `scheduled` on running requests, in order of admission, while the budget lasts."""
        requests, running, pool = self.requests, self.running, self.pool
        position = 0
        while position < running.size and self.budget > 0:
            index = running.items[unsigned(position)]
            request = requests[unsigned(index)]
            if not spent(request) and self.in_phase(request, phase):
                owed = wide(request.known + request.pending - request.computed)
                tokens = min(owed, self.chunk, self.budget)
                if not pool.allocate(index, request.computed + tokens):
                    position = self.make_room(position, request.computed + tokens)
                    if request.status != RUNNING:
                        continue
                request.scheduled = tokens
                self.budget -= tokens
            position += 1

    @inlined
    def in_phase(self, request: Record, phase: int) -> bool:
        return phase == EVERYONE or prefilling(request) == (phase == PREFILLS)

    def make_room(self, position: int, tokens: int) -> int:
        """Preempt until a running request fits or is itself the victim; return its position."""
        index = self.running.items[position]
        while True:
            victim = self.choose_victim()
            own_turn = victim == position
            position -= wide(victim < position)
            self.preempt(victim)
            if own_turn or self.pool.allocate(index, tokens):
                return position

    def choose_victim(self) -> int:
        if self.settings.order != PRIORITY and self.settings.policy != SGLANG:
            return self.running.size - 1
        victim, worst = 0, (-NEVER, 0)
        for position in range(self.running.size):
            request = self.requests[self.running.items[position]]
            standing = (wide(request.tier), wide(request.arrival))
            if self.settings.policy == SGLANG:  # fewest outputs, then longest prompt
                standing = (wide(request.prompt - request.known), wide(request.prompt))
            if standing > worst:
                victim, worst = position, standing
        return victim

    def preempt(self, position: int) -> None:
        index = self.running.pop(position)
        request = self.requests[index]
        self.pool.release(index, True)
        self.budget += wide(request.scheduled)
        request.scheduled = request.pending = 0
        if not self.settings.swap:
            request.computed = 0
        self.swapped += wide(request.computed)
        request.preemptions += 1
        self.victims.append(index)
        self.blocker = KV_CACHE
        self.futile += wide(position == 0)
        if self.futile > MAX_FUTILE_PREEMPTIONS:
            request.status = LIVELOCKED
            self.futile = 0
        elif self.settings.order == PRIORITY or self.settings.policy == SGLANG:
            self.waiting.push_back(index)
        else:
            self.waiting.push_front(index)

    def schedule_waiting(self) -> None:
        while self.has_room() and self.admit(0):
            pass

    def has_room(self) -> bool:
        """Whether this step may take a waiting request. One that has preempted takes none."""
        if self.victims.size or not self.waiting.size:
            return False
        full = self.running.size >= self.settings.max_num_seqs
        self.blocker = SEQUENCE_LIMIT if full else TOKEN_BUDGET
        return self.budget > 0 and not full

    def admit(self, spoken_for: int) -> bool:
        """Take the head of the queue, leaving `spoken_for` blocks free. False if it must wait."""
        settings, pool, index = self.settings, self.pool, self.waiting.head()
        request = self.requests[index]
        hits, held = pool.look_up(index)
        cached = hits * settings.block_size
        before = max(cached, wide(request.computed))
        tokens = min(wide(request.known) - before, self.chunk)
        if settings.chunked_prefill:
            tokens = min(tokens, self.budget)
        elif settings.policy == SGLANG:  # its first prompt may be of any length
            if tokens > self.budget and self.admitted:
                return False
        elif tokens > settings.max_num_batched_tokens:
            self.waiting.pop()
            request.status = OVER_TOKEN_BUDGET  # it grew too long to recompute in one step
            return True
        elif tokens > self.budget:
            return False

        claimed = max(before + tokens, self.reservation(request))
        need = pool.blocks_for(max(claimed, wide(request.known) * settings.reserve_full_isl)) - held
        if need + (settings.watermark_blocks + spoken_for if self.running.size else 0) > pool.free:
            # Decoding only takes blocks away. But evictions can shrink a lone chunk's need.
            self.stalled = settings.reserve_full_isl or settings.allocation != CHUNK
            self.blocker = KV_CACHE
            return False
        self.waiting.pop()
        pool.claim(index, hits)
        pool.take(request, claimed)
        pool.allocate(index, before + tokens)
        if request.preemptions:
            self.swapped += before - cached
        elif request.known == request.prompt:
            request.cached = cached
        request.status, request.computed, request.scheduled = RUNNING, before, tokens
        self.budget -= tokens
        self.admitted += 1
        self.running.append(index)
        return True

    def reservation(self, request: Record) -> int:
        """Tokens that a request gets blocks for on admission, however few it computes."""
        if self.settings.allocation == LIMIT:
            return wide(request.limit) - 1  # the last token is never computed
        return wide(request.known) if self.settings.allocation == PROMPT else 0

    def shape(self, phase: int, window: int) -> Shape:
        """The work of the planned step, or of its decodes or prefills alone."""
        total = NOTHING
        for index in self.running.all():
            request = self.requests[index]
            if request.scheduled and self.in_phase(request, phase):
                chunk = chunk_shape(wide(request.scheduled), wide(request.computed), window)
                total = plus(total, chunk)
        return total

    def finish(self, index: int, status: int) -> None:
        if self.requests[index].status == RUNNING:
            self.running.remove(index)
            self.pool.release(index, False)
        else:
            self.waiting.discard()
        self.requests[index].status = status
        self.stalled = False


@allocating
def new_scheduler(settings: Settings, requests: Array, prefix_ids: Array) -> Scheduler:
    return Scheduler(
        settings,
        requests,
        pool=new_pool(settings, requests, prefix_ids),
        waiting=new_queue(settings, requests),
        running=no_indices(),
        blocker=0,
        stalled=False,
        futile=0,
        victims=no_indices(),
        budget=0,
        chunk=0,
        admitted=0,
        swapped=0,
        decodes=0,
        ratio=0.0,
        joined=False,
        members=no_indices(),
        arrivals=no_indices(),
        oldest=0,
    )
