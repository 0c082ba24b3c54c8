"""Layer groups that keep only the end of a request, managed as vLLM manages them.

A sliding window holds every block that the window touches. A recurrent state is a window of one
block, which is copied forward and leaves the blocks between unallocated. With prefix caching, only
checkpoints are cached: the end of the prompt, a point at which an earlier look-up found the
full-attention layers cached and these not, and every retention interval.
"""

import numpy as np

from planner.simulator.block_pool import BlockPool
from planner.simulator.indices import Indices
from planner.simulator.jit import (
    Array,
    Record,
    inlined,
    kernel,
    outlined,
    record_type,
    struct,
    unsigned,
    wide,
)
from planner.simulator.texts import SLIDING

SLIDING_STATE = record_type(
    skipped=np.int32,  # leading blocks that it has let go
    blocks=np.int32,  # those included
    registered=np.int32,  # leading blocks that were offered to the prefix cache
    hold=np.int32,
    shared_prefix_blocks=np.int32,
)


@kernel
def prefill_end(request: Record) -> int:
    return max(wide(request.prompt), wide(request.num_tokens) - 1)


@struct
class SlidingGroups:
    settings: Record
    pool: BlockPool
    states: Array  # by request
    fresh: Indices  # recurrent states cached in the step being planned, and so not yet computed

    def skipped(self, processed: int) -> int:
        return wide(max(0, processed - self.settings.window + 1) // self.settings.block_size)

    def span(self) -> int:
        """Blocks that must be cached just before a hit's end."""
        return self.pool.blocks_for(self.settings.window - 1)

    def find(self, index: int, block: int) -> int:
        return self.pool.cached.find(self.pool.texts.key(index, block) + SLIDING)

    @outlined
    def look_up(self, index: int, most: int) -> int:
        """The longest hit, of at most the `most` blocks that the other layers have."""
        span, run, block = self.span(), 0, most
        while block and run < span:
            block -= 1
            run = run + 1 if self.find(index, block) else 0
        missed = self.settings.full_groups > 0 and block + run < most
        self.states[index].shared_prefix_blocks = most if missed else 0
        return block + run

    @outlined
    def need(self, index: int, hits: int, before: int, tokens: int, whole: bool) -> int:
        """Free blocks that a waiting request takes. A `whole` prompt is never held at once."""
        settings, skipped = self.settings, self.skipped(before)
        blocks = self.pool.blocks_for(tokens)
        if whole and not settings.recurrent:
            blocks = min(blocks, settings.admission_window_blocks)
        need = self.allocated(index, blocks - max(skipped, hits), tokens)
        for block in range(skipped, hits):
            entry = self.find(index, block)
            if not self.pool.cached.entries[entry].holders:
                need += 1
            for fresh in self.fresh.all():
                if fresh == entry:
                    return wide(settings.blocks) + 1
        return need * wide(settings.sliding_groups)

    @outlined
    def growth(self, index: int, tokens: int) -> int:
        """Free blocks that a request which holds some still takes, on its way to `tokens`."""
        state, settings = self.states[index], self.settings
        blocks = self.pool.blocks_for(tokens) - state.blocks
        if not settings.recurrent:
            blocks = min(blocks, settings.admission_window_blocks - state.blocks + state.skipped)
        return self.allocated(index, blocks, tokens) * wide(settings.sliding_groups)

    def allocated(self, index: int, blocks: int, tokens: int) -> int:
        """How many of the `blocks` that growing to `tokens` adds take memory."""
        if not self.settings.recurrent:
            return max(0, blocks)
        # A prompt's last chunk also leaves a checkpoint at its last whole block.
        return max(0, min(blocks, 2 if tokens >= prefill_end(self.pool.requests[index]) else 1))

    @outlined
    def claim(self, index: int, hits: int, before: int) -> None:
        state, pool = self.states[index], self.pool
        state.skipped = self.skipped(before)
        state.blocks = state.registered = max(wide(state.skipped), hits)
        for block in range(state.skipped, hits):
            state.hold = pool.claim(wide(state.hold), self.find(index, block))

    @inlined
    def at_rest(self, index: int, processed: int, tokens: int, hashed: int) -> bool:
        """Whether a step crosses no block's edge, with its window, its tokens or their hashes."""
        state, settings = self.states[unsigned(index)], self.settings
        return bool(
            processed - settings.window + 1 < (state.skipped + 1) * settings.block_size
            and tokens <= state.blocks * settings.block_size
            and (
                hashed < (state.registered + 1) * settings.block_size or not settings.prefix_caching
            )
        )

    def slide(self, index: int, processed: int) -> None:
        """Let go of the blocks that no token after the first `processed` will read."""
        state, skipped = self.states[index], self.skipped(processed)
        if skipped <= state.skipped:
            return
        state.skipped = skipped
        holds, above, top = self.pool.holds, 0, wide(state.hold)
        while top and holds[top].block >= skipped:
            above, top = top, wide(holds[top].below)
        if above:
            holds[above].below = 0
        else:
            state.hold = 0
        self.pool.release_stack(top, self.settings.sliding_groups)

    def grow(self, index: int, blocks: int, allocated: int) -> None:
        """Extend a request to `blocks`, of which the last `allocated` are new memory."""
        state = self.states[index]
        for block in range(blocks - allocated, blocks):
            state.hold = self.pool.push(wide(state.hold), block, 0)
        state.blocks = max(wide(state.blocks), blocks)
        self.pool.hand_out(allocated * self.settings.sliding_groups)

    @outlined
    def register(self, index: int, blocks: int) -> None:
        """Cache the checkpoints among a request's first `blocks`."""
        state, pool = self.states[index], self.pool
        top = wide(state.hold) if blocks > state.registered else 0
        while top and pool.holds[top].block >= state.registered:
            block = wide(pool.holds[top].block)
            if block < blocks and self.is_checkpoint(index, block):
                key = pool.texts.key(index, block) + SLIDING
                pool.holds[top].entry = pool.register(key, block, block + 1)
                if self.settings.recurrent:
                    self.fresh.append(wide(pool.holds[top].entry))
            top = wide(pool.holds[top].below)
        state.registered = max(wide(state.registered), blocks)

    def is_checkpoint(self, index: int, block: int) -> bool:
        span, interval = self.span(), self.settings.retention_blocks
        prompt = (self.pool.requests[index].prompt - 1) // self.settings.block_size
        return bool(
            0 < prompt - block <= span
            or 0 < self.states[index].shared_prefix_blocks - block <= span
            or (interval > 0 and interval - block % interval <= span)
        )

    @outlined
    def release(self, index: int) -> None:
        self.pool.release_stack(wide(self.states[index].hold), self.settings.sliding_groups)
        self.states[index].hold = 0

    @outlined
    def aligned(self, index: int, start: int, tokens: int) -> int:
        """Shorten a chunk so that it ends where a recurrent state can be cached. It may vanish."""
        settings, request = self.settings, self.pool.requests[index]
        size, end, last = wide(settings.block_size), start + tokens, prefill_end(request)
        if start >= last:
            return tokens
        largest = settings.max_num_batched_tokens
        if settings.long_prefill_token_threshold:
            largest = min(largest, settings.long_prefill_token_threshold)
        if end < last and (end // size * size > start or size <= largest):
            end = end // size * size
        if start % size:
            end = min(end, start // size * size + size)
        shared = wide(self.states[index].shared_prefix_blocks) * size
        if shared > start:
            end = min(end, shared)
        return max(0, end - start)
