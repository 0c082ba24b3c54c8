"""vLLM's V1 scheduler: which requests compute how many tokens in the next step."""

from planner.engine.indices import Indices, no_indices
from planner.engine.jit import Array, allocating, struct
from planner.engine.kv import BlockPool, new_pool
from planner.engine.queue import Queue
from planner.engine.request import LIVELOCKED, NEVER, NOBODY, OVER_TOKEN_BUDGET, RUNNING
from planner.engine.settings import Settings

# Requests of equal priority and arrival can preempt each other for ever, in vLLM too.
MAX_FUTILE_PREEMPTIONS = 1000


@struct
class Scheduler:
    settings: Settings
    requests: Array
    pool: BlockPool
    waiting: Queue
    running: Indices  # in order of admission
    victims: Indices  # preempted in this step
    budget: int  # tokens left in this step
    futile: int  # preemptions of the oldest running request since the last token
    stalled: bool  # nobody can be admitted until a request arrives, finishes or is preempted

    def unfinished(self) -> int:
        return self.running.size + self.waiting.size

    def add(self, index: int) -> None:
        self.waiting.push(index)
        self.stalled = False

    def schedule(self) -> None:
        """Set `scheduled` on the running requests that take part in the next step."""
        self.victims.clear()
        self.budget = self.settings.max_num_batched_tokens
        chunk = NEVER
        if self.settings.long_prefill_token_threshold and self.unfinished() > 1:
            chunk = self.settings.long_prefill_token_threshold
        self.stalled = False
        self.schedule_running(chunk)
        if not self.victims.size:
            self.schedule_waiting(chunk)

    def schedule_running(self, chunk: int) -> None:
        requests, running, pool = self.requests, self.running, self.pool
        position = 0
        while position < running.size and self.budget > 0:
            index = running.items[position]
            request = requests[index]
            sampled = request.known + request.pending
            if sampled < request.length:  # otherwise its last token is already in flight
                tokens = min(int(sampled - request.computed), chunk, self.budget)
                if not pool.allocate(index, request.computed + tokens):
                    position = self.make_room(position, request.computed + tokens)
                    if request.status != RUNNING:
                        continue
                request.scheduled = tokens
                self.budget -= tokens
            position += 1

    def make_room(self, position: int, tokens: int) -> int:
        """Preempt until a running request fits or is itself the victim; return its position."""
        index = self.running.items[position]
        while True:
            victim = self.choose_victim()
            own_turn = victim == position
            position -= int(victim < position)
            self.preempt(victim)
            if own_turn or self.pool.allocate(index, tokens):
                return position

    def choose_victim(self) -> int:
        if not self.settings.by_priority:
            return self.running.size - 1
        victim = 0
        for position in range(1, self.running.size):
            this, worst = (
                self.requests[self.running.items[position]],
                self.requests[self.running.items[victim]],
            )
            if (this.priority, this.arrival) > (worst.priority, worst.arrival):
                victim = position
        return victim

    def preempt(self, position: int) -> None:
        index = self.running.pop(position)
        request = self.requests[index]
        self.pool.release(index, True)
        self.budget += int(request.scheduled)
        request.scheduled = request.computed = request.pending = 0
        request.preemptions += 1
        self.victims.append(index)
        self.futile += int(position == 0)
        if self.futile > MAX_FUTILE_PREEMPTIONS:
            request.status = LIVELOCKED
            self.futile = 0
        elif self.settings.by_priority:
            self.waiting.push(index)
        else:
            self.waiting.push_front(index)

    def schedule_waiting(self, chunk: int) -> None:
        settings, pool = self.settings, self.pool
        while self.waiting.size and self.budget > 0 and self.running.size < settings.max_num_seqs:
            index = self.waiting.head()
            request = self.requests[index]
            hits, held = pool.look_up(index)
            cached = hits * settings.block_size
            tokens = min(int(request.known) - cached, chunk)
            if tokens > self.budget and not settings.chunked_prefill:
                if tokens <= settings.max_num_batched_tokens:
                    return
                self.waiting.pop()
                request.status = OVER_TOKEN_BUDGET  # it grew too long to recompute in one step
                continue
            tokens = min(tokens, self.budget)
            need = pool.blocks_for(request.known if settings.reserve_full_isl else cached + tokens)
            if need - held + (settings.watermark_blocks if self.running.size else 0) > pool.free:
                # Decoding only takes blocks away. But evictions can shrink a lone chunk's need.
                self.stalled = settings.reserve_full_isl
                return
            self.waiting.pop()
            pool.claim(index, hits)
            pool.allocate(index, cached + tokens)
            if not request.preemptions:
                request.cached = cached
            request.status = RUNNING
            request.scheduled = tokens
            self.budget -= tokens
            self.running.append(index)

    def admits_nobody(self) -> bool:
        """Whether steps that only decode will leave the queue as it is."""
        full = min(self.settings.max_num_seqs, self.settings.max_num_batched_tokens)
        return self.stalled or not self.waiting.size or self.running.size >= full

    def finish(self, index: int) -> None:
        if self.requests[index].status == RUNNING:
            self.running.remove(index)
            self.pool.release(index, False)
        else:
            self.waiting.discard()
        self.stalled = False


@allocating
def new_scheduler(settings: Settings, requests: Array, prefix_ids: Array) -> Scheduler:
    pool = new_pool(settings, requests, prefix_ids)
    waiting = Queue(requests, NOBODY, 0, 0)
    return Scheduler(settings, requests, pool, waiting, no_indices(), no_indices(), 0, 0, False)
