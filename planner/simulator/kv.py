"""The paged KV pool of one replica. Blocks are counted; only cached ones have an identity."""

import numpy as np

from planner.simulator.cache import BLOCK_BITS, PrefixCache, new_cache
from planner.simulator.jit import (
    Array,
    Record,
    allocating,
    doubled,
    inlined,
    record_type,
    struct,
    unsigned,
    wide,
    zeros,
)
from planner.simulator.settings import Settings

# A request's cache entries form a stack of holds, last block on top. Hold 0 is "none".
HOLD = record_type(entry=np.int32, below=np.int32)


@struct
class BlockPool:
    settings: Settings
    requests: Array
    prefix_ids: Array
    cache: PrefixCache
    free: int  # idle cached blocks included
    held: int  # by requests, a shared block once for each
    holds: Array
    holds_used: int
    spare_hold: int

    def blocks_for(self, tokens: int) -> int:
        return (tokens + self.settings.block_size - 1) // self.settings.block_size

    def used(self) -> int:
        return self.settings.blocks - self.free

    def key(self, index: int, block: int) -> int:
        request = self.requests[index]
        owner = -1 - index
        if block < request.shareable:
            last_token = (block + 1) * self.settings.block_size - 1
            owner = self.prefix_ids[request.prefix + last_token // self.settings.tokens_per_hash]
        return (owner << BLOCK_BITS) + block

    def look_up(self, index: int) -> tuple[int, int]:
        """Count a waiting request's cached leading blocks, and those of them that others hold."""
        request = self.requests[index]
        most = (wide(request.known) - 1) // self.settings.block_size  # one token must be computed
        if not request.preemptions:
            most = min(most, wide(request.shareable))
        hits = held = 0
        for block in range(most):
            entry = self.cache.find(self.key(index, block))
            if not entry:
                break
            hits += 1
            held += wide(self.cache.entries[entry].holders > 0)
        return hits, held

    def claim(self, index: int, hits: int) -> None:
        request = self.requests[index]
        for block in range(hits):
            entry = self.cache.find(self.key(index, block))
            self.free -= wide(self.cache.claim(entry))
            self.hold(request, entry)
        request.blocks = hits
        self.held += hits
        request.keyed = hits * self.settings.block_size

    @inlined
    def allocate(self, index: int, tokens: int) -> bool:
        """Grow a request to `tokens`; false, with nothing changed, if blocks are short."""
        request = self.requests[unsigned(index)]
        if tokens > request.blocks * self.settings.block_size and not self.take(request, tokens):
            return False
        request.keyed = min(tokens, request.known)
        if request.registered < request.shareable:
            self.register(index, wide(request.shareable))
        return True

    def take(self, request: Record, tokens: int) -> bool:
        blocks = self.blocks_for(tokens) - wide(request.blocks)
        if blocks > self.free:
            return False
        request.blocks += blocks
        self.hand_out(blocks)
        return True

    def hand_out(self, blocks: int) -> None:
        self.free -= blocks
        self.held += blocks
        self.cache.evict_down_to(self.free)

    def release(self, index: int, resumable: bool) -> None:
        """Give back every block, last first. Its own blocks get entries only if it may return."""
        request = self.requests[index]
        if resumable:
            self.register(index, wide(request.blocks))
        self.cache.release_private(self.keyed_blocks(request) - request.registered)
        self.free += wide(request.blocks - request.registered)
        while request.hold:
            hold = self.holds[request.hold]
            self.free += wide(self.cache.release(wide(hold.entry)))
            below = hold.below
            hold.below = self.spare_hold
            self.spare_hold = wide(request.hold)
            request.hold = below
        self.held -= request.blocks
        request.blocks = request.registered = request.keyed = 0

    def keyed_blocks(self, request: Record) -> int:
        return (
            wide(request.keyed) // self.settings.block_size if self.settings.prefix_caching else 0
        )

    def register(self, index: int, most: int) -> None:
        request = self.requests[index]
        for block in range(request.registered, min(most, self.keyed_blocks(request))):
            self.hold(request, self.cache.register(self.key(index, block)))

    def hold(self, request: Record, entry: int) -> None:
        top = self.spare_hold
        if top:
            self.spare_hold = wide(self.holds[top].below)
        else:
            if self.holds_used == len(self.holds):
                self.grow()
            top = self.holds_used
            self.holds_used += 1
        self.holds[top].entry = entry
        self.holds[top].below = request.hold
        request.hold = top
        request.registered += 1

    @allocating
    def grow(self) -> None:
        self.holds = doubled(self.holds)


@allocating
def new_pool(settings: Settings, requests: Array, prefix_ids: Array) -> BlockPool:
    holds = zeros(16, HOLD)
    return BlockPool(settings, requests, prefix_ids, new_cache(), settings.blocks, 0, holds, 1, 0)
