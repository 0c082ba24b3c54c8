"""One replica's pool of KV blocks, with vLLM's prefix cache. Blocks are counted, not listed.

Only blocks that somebody may look up have an entry, which stands for that block in every group of
its kind. A finished request's own blocks can never be hit, yet they keep a place in the eviction
order, so they add to the blocks of the idle entry before them. With none they are as good as blank.
"""

from typing import NamedTuple

import numpy as np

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
from planner.simulator.lru import BLOCK_BITS, LruTable, new_table

SLIDING = 1 << (BLOCK_BITS - 1)  # marks the key of a sliding group's block

# A request's blocks form a stack of holds, last block on top. Hold 0 and entry 0 are "none".
HOLD = record_type(entry=np.int32, block=np.int32, below=np.int32)


class PrefixIds(NamedTuple):
    """As in a trace: request i owns `ids[offsets[i]:offsets[i + 1]]`."""

    offsets: Array
    ids: Array


@struct
class BlockPool:
    settings: Record
    requests: Array
    prefixes: PrefixIds
    cached: LruTable  # the ring holds the entries that nobody does
    free: int  # idle cached blocks included
    idle: int
    holds: Array
    holds_used: int
    spare_hold: int

    def blocks_for(self, tokens: int) -> int:
        size: int = self.settings.block_size
        return wide(unsigned(tokens + size - 1) // unsigned(size))

    def used(self) -> int:
        return wide(self.settings.blocks) - self.free

    @inlined
    def key(self, index: int, block: int) -> int:
        """Equal for two requests if their text is, up to the end of this block."""
        owner = -1 - index
        if block < self.requests[unsigned(index)].shareable:
            last_token = (block + 1) * self.settings.block_size - 1
            nth = wide(unsigned(last_token) // unsigned(self.settings.tokens_per_hash))
            owner = self.prefixes.ids[unsigned(self.prefixes.offsets[unsigned(index)] + nth)]
        return (owner << BLOCK_BITS) + block

    def groups(self, entry: int) -> int:
        sliding = self.cached.entries[unsigned(entry)].key & SLIDING
        return wide(self.settings.sliding_groups if sliding else self.settings.full_groups)

    def hand_out(self, blocks: int) -> None:
        self.free -= blocks
        while self.idle > self.free:
            oldest = wide(self.cached.entries[0].newer)
            self.leave_ring(oldest)
            self.cached.remove(oldest)

    @inlined
    def register(self, key: int) -> int:
        """Key a block that one request holds."""
        entry = self.cached.add(key)
        self.cached.entries[unsigned(entry)].holders = 1
        return entry

    def claim(self, entry: int) -> None:
        self.cached.entries[unsigned(entry)].holders += 1
        if self.cached.entries[unsigned(entry)].holders == 1:
            self.free -= self.groups(entry)
            self.leave_ring(entry)

    def release(self, entry: int) -> None:
        self.cached.entries[unsigned(entry)].holders -= 1
        if not self.cached.entries[unsigned(entry)].holders:
            blocks = self.groups(entry)
            self.cached.link(entry)
            self.cached.entries[unsigned(entry)].blocks = blocks
            self.idle += blocks
            self.free += blocks

    def trail(self, behind: int, blocks: int) -> None:
        """Queue blocks that nobody can hit for eviction after an idle entry."""
        if behind:
            self.cached.entries[unsigned(behind)].blocks += blocks
            self.idle += blocks

    @inlined
    def leave_ring(self, entry: int) -> None:
        leaving = self.cached.entries[unsigned(entry)]
        self.cached.unlink(entry)
        self.idle -= leaving.blocks
        self.trail(wide(leaving.older), leaving.blocks - self.groups(entry))

    @inlined
    def push(self, below: int, block: int, entry: int) -> int:
        """Add a hold to a stack, and return the new top."""
        top = self.spare_hold
        if top:
            self.spare_hold = wide(self.holds[unsigned(top)].below)
        else:
            if self.holds_used == len(self.holds):
                self.grow()
            top = self.holds_used
            self.holds_used += 1
        hold = self.holds[unsigned(top)]
        hold.entry, hold.block, hold.below = entry, block, below
        return top

    def release_stack(self, top: int, groups: int) -> None:
        """Give back a stack's blocks, last first. One without an entry is `groups` blank ones."""
        while top:
            hold = self.holds[unsigned(top)]
            if hold.entry:
                self.release(wide(hold.entry))
            else:
                self.free += groups
            below = wide(hold.below)
            hold.below = self.spare_hold
            self.spare_hold = top
            top = below

    @allocating
    def grow(self) -> None:
        self.holds = doubled(self.holds)


@allocating
def new_block_pool(settings: Record, requests: Array, prefixes: PrefixIds) -> BlockPool:
    holds = zeros(4, HOLD)
    return BlockPool(settings, requests, prefixes, new_table(), settings.blocks, 0, holds, 1, 0)
