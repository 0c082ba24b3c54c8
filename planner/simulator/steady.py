"""Running requests that get one token in every step, kept as sums while others come and go.

They lead the running list and each batch, where their rows are left blank. A step then costs the
same however many they are. Their own fields are stale until they finish, or until memory runs
short and they are scattered. The result equals stepping each.
"""

import numpy as np

from planner.simulator.batch import Batch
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
    zeros,
)
from planner.simulator.kv_cache import KvCache
from planner.simulator.request import NEVER, NOT_SAMPLED
from planner.simulator.settings import LIMIT


@struct
class Steady:
    settings: Record
    requests: Array
    running: Indices
    kv: KvCache
    clock: int  # counts the steps that are launched
    ends: Indices  # by place in `running`: the clock once that request's last step is launched
    next_end: int  # the earliest to come
    decoding: int  # those whose end is to come
    context: int  # their computed tokens
    stored: int  # the same, with those whose last step is in flight
    growing: Array  # by the clock, modulo the block size: how many then need one more block

    @inlined
    def gather(self, flying: Batch, last_delivery: int) -> None:
        """Between steps, take in those that are next in the list. One batch may be `flying`."""
        ahead = wide(self.settings.overlap)
        while self.ends.size < self.running.size:
            place = self.ends.size
            index = self.running.items[unsigned(place)]
            request = self.requests[unsigned(index)]
            computed = wide(request.num_computed_tokens)
            if (
                request.last_token != last_delivery
                or request.sampled_at == NOT_SAMPLED
                or request.num_in_flight_tokens != ahead
                or request.length - computed < 2
                or (ahead and flying.rows[unsigned(place)].prefill)
            ):
                return
            end = self.clock + request.length - 1 - computed
            self.ends.append(end)
            self.next_end = min(self.next_end, end)
            self.count(end, wide(request.length), wide(1))
            self.stored += computed
            flying.steady += ahead

    @inlined
    def count(self, end: int, length: int, more: int) -> None:
        """Add a request to the sums of those that decode, or with -1 take it out."""
        self.decoding += more
        self.context += more * (length - 1 - (end - self.clock))
        if self.settings.allocation != LIMIT:
            self.growing[(end - length + 1) % len(self.growing)] += more

    def room(self) -> int:
        """The tokens that each may get before one has a single token left."""
        if self.decoding < self.ends.size:
            return 0
        return self.next_end - self.clock - (0 if self.settings.overlap else 1)

    def tokens(self) -> int:
        """Their prompts and delivered tokens, between steps."""
        return self.context + (0 if self.settings.overlap else self.decoding)

    def allocate(self, steps: int) -> bool:
        """Take the blocks for so many steps; false if they are short."""
        if self.settings.allocation == LIMIT:
            return True
        size = unsigned(len(self.growing))
        rounds, phase = wide(unsigned(steps) // size), wide(unsigned(self.clock) % size)
        blocks = rounds * self.decoding
        for _ in range(steps - rounds * wide(size)):
            blocks += self.growing[unsigned(phase)]
            phase = phase + 1 if phase + 1 < wide(size) else 0
        return self.kv.take_blocks(blocks)

    @inlined
    def launch(self, steps: int) -> None:
        """Count so many steps, in all of which they all take part."""
        self.clock += steps
        self.context += steps * self.decoding
        self.stored += steps * self.decoding
        if self.clock == self.next_end:
            self.retire()

    def retire(self) -> None:
        clock, next_end, ends = self.clock, wide(NEVER), self.ends.items
        for place in range(self.ends.size):
            end = ends[unsigned(place)]
            next_end = min(next_end, end if end > clock else NEVER)
            if end == clock:
                request = self.requests[unsigned(self.running.items[unsigned(place)])]
                self.count(end, wide(request.length), wide(-1))
        self.next_end = next_end

    def next_finished(self, flying: int, now: int) -> int:
        """Let go of the first whose last token has come, with `flying` later steps launched."""
        end, place = self.clock - flying, 0
        while self.ends.items[unsigned(place)] != end:
            place += 1
        index: int = self.running.items[unsigned(place)]
        self.restore(self.requests[unsigned(index)], wide(0), wide(0), now)
        self.ends.pop(place)
        return index

    @inlined
    def restore(self, request: Record, steps_left: int, ahead: int, last_delivery: int) -> None:
        computed = wide(request.length) - 1 - steps_left
        request.num_computed_tokens, request.num_tokens = computed, computed + 1 - ahead
        request.num_hashed_tokens, request.last_token = computed - ahead, last_delivery
        request.num_in_flight_tokens = request.num_output_placeholders = ahead
        request.blocks = max(wide(request.blocks), self.kv.pool.blocks_for(computed))
        self.stored -= computed

    @outlined
    def scatter(self, flying: Batch, last_delivery: int) -> None:
        """Undo `gather`, for them all."""
        ahead = wide(self.settings.overlap)
        for place in range(self.ends.size):
            index, end, row = self.running.items[place], self.ends.items[place], flying.rows[place]
            request = self.requests[index]
            if end > self.clock:
                self.count(end, wide(request.length), wide(-1))
            self.restore(request, end - self.clock, ahead, last_delivery)
            row.request, row.tokens, row.drafts, row.emits, row.prefill = index, 1, 0, 1, False
        self.ends.clear()
        self.next_end, flying.steady = NEVER, 0


@allocating
def new_steady(kv: KvCache, running: Indices) -> Steady:
    settings = kv.settings
    growing = zeros(settings.block_size if settings.keeps_sums else 1, np.int64)
    return Steady(settings, kv.requests, running, kv, 0, no_indices(), NEVER, 0, 0, 0, growing)
