"""A rank's KV cache in host memory, and the link over which it is loaded.

As in vLLM's offloading connector, a prompt's blocks are copied out as they are computed, and the
oldest go first, from a prompt's end. Here a request also keeps its own until it leaves the GPU.
"""

from planner.simulator.block_pool import BlockPool
from planner.simulator.indices import Indices
from planner.simulator.jit import Array, Record, outlined, struct, wide
from planner.simulator.meter import LONGEST_STEP
from planner.simulator.request import NEVER
from planner.simulator.sliding import SlidingGroups
from planner.simulator.texts import SLIDING


@struct
class HostCache:
    settings: Record
    requests: Array
    states: Array  # by request
    pool: BlockPool
    sliding: SlidingGroups  # on the GPU
    # Requests that left the queue to load, and hold GPU blocks, but do not run yet. Oldest first.
    loads: Indices
    link_free: int

    def checkpoint(self, index: int, block: int) -> int:
        return self.pool.cached.find(self.pool.texts.key(index, block) + SLIDING)

    @outlined
    def look_up(self, index: int, hits: int, most: int) -> int:
        """The blocks that a request would have with `hits` from the GPU and the rest from here."""
        block = self.pool.hits(index, hits, most)[0] if self.settings.full_groups else most
        span, run = self.sliding.span() if self.settings.sliding_groups else 0, 0
        while block > hits and run < span:
            block -= 1
            run = run + 1 if self.checkpoint(index, block) else 0
        return block + run

    def is_loading(self, index: int, hits: int, end: int, now: int) -> bool:
        """Whether some of these blocks are on their way for another request."""
        texts = self.pool.texts
        for other in self.loads.all():
            state = self.states[other]
            block = max(hits, wide(state.first))
            overlaps = state.ready > now and block < min(end, state.stored)
            if overlaps and texts.key(index, block) == texts.key(other, block):
                return True
        return False

    @outlined
    def fetch(self, index: int, hits: int, end: int) -> int:
        """Hold what `look_up` found, and return the time that it takes on the link."""
        settings, state = self.settings, self.states[index]
        blocks = (end - hits) * wide(settings.full_groups)
        if blocks:
            state.hold = self.pool.claim_hits(wide(state.hold), index, hits, end)
        if settings.sliding_groups:
            for block in range(max(hits, end - self.sliding.span()), end):
                state.hold = self.pool.claim(wide(state.hold), self.checkpoint(index, block))
                blocks += settings.sliding_groups
        state.first, state.stored = hits, end
        return wide(min(blocks * settings.load_time + 0.5, LONGEST_STEP))

    @outlined
    def start_loads(self, now: int) -> None:
        """Queue on the link the loads that were planned with a step that starts now."""
        for index in self.loads.all():
            state = self.states[index]
            if state.ready == NEVER:
                start = max(now, self.link_free)
                state.ready = self.link_free = min(start + max(1, state.link_time), NEVER - 1)

    def next_landing(self, now: int) -> int:
        """When the first load that is still under way ends."""
        for index in self.loads.all():
            if self.states[index].ready > now:
                return wide(self.states[index].ready)
        return NEVER

    @outlined
    def store(self, index: int, tokens: int) -> None:
        """Copy out what is missing of a request's first `tokens`, as far as there is room."""
        settings, pool, state = self.settings, self.pool, self.states[index]
        first, top, groups = wide(state.stored), wide(state.hold), wide(settings.full_groups)
        most = wide(min(tokens, self.requests[index].prompt) // settings.block_size)
        block = first if groups else max(first, most)
        while block < most:
            key, end = pool.texts.stretch(index, block, most)
            entry, end = pool.find(key, block, end)
            if entry:
                top = pool.claim_hits(top, index, block, end)
            elif pool.free < groups:
                break
            else:
                end = min(end, block + pool.free // groups)
                pool.hand_out((end - block) * groups)
                top = pool.register_blocks(top, index, block, end)
            block = end
        state.stored, state.hold = block, top
        if settings.sliding_groups and block > first:
            self.store_checkpoints(index, first, block)

    def store_checkpoints(self, index: int, first: int, end: int) -> None:
        """Those that the GPU has cached."""
        pool, state, groups = self.pool, self.states[index], wide(self.settings.sliding_groups)
        holds, top = self.sliding.pool.holds, wide(self.sliding.states[index].hold)
        while top and holds[top].block >= first:
            block = wide(holds[top].block)
            if holds[top].entry and block < end:
                entry = self.checkpoint(index, block)
                if entry:
                    state.hold = pool.claim(wide(state.hold), entry)
                elif pool.free >= groups:
                    pool.hand_out(groups)
                    entry = pool.register(pool.texts.key(index, block) + SLIDING, block, block + 1)
                    state.hold = pool.push(wide(state.hold), block, entry)
            top = wide(holds[top].below)

    @outlined
    def release(self, index: int) -> None:
        state = self.states[index]
        self.pool.release_stack(wide(state.hold), wide(0))
        state.hold = state.stored = 0
