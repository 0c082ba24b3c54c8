"""A pool of KV blocks, with vLLM's prefix cache. Blocks are counted, not listed.

Only blocks that somebody may look up have an entry. It stands for a run of blocks of one stretch
of text, in every group of its kind, that the same requests hold; an idle run loses its last block
first. A finished request's own blocks can never be hit, yet they keep a place in the eviction
order, so they add to the blocks of the idle entry before them. With none they are as good as blank.
"""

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
from planner.simulator.lru import LruTable, new_table
from planner.simulator.texts import SLIDING, Texts

# A request's blocks form a stack of holds, last on top. Hold 0 and entry 0 are "none". A hold is
# of an entry's run back to `block`, which takes in the runs that were split off it since.
HOLD = record_type(entry=np.int32, block=np.int32, below=np.int32)


@struct
class BlockPool:
    settings: Record
    requests: Array
    texts: Texts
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
    def groups(self, run: Record) -> int:
        settings = self.settings
        return wide(settings.sliding_groups if run.key & SLIDING else settings.full_groups)

    @inlined
    def memory(self, run: Record) -> int:
        return wide(run.end - run.start) * self.groups(run)

    def hand_out(self, blocks: int) -> None:
        self.free -= blocks
        while self.idle > self.free:
            self.evict()

    def evict(self) -> None:
        oldest = wide(self.cached.entries[0].newer)
        run = self.cached.entries[unsigned(oldest)]
        groups = self.groups(run)
        blocks = (self.idle - self.free + groups - 1) // groups
        if blocks < run.end - run.start:
            run.end -= blocks
            run.blocks -= blocks * groups
            self.idle -= blocks * groups
        else:
            self.leave_ring(oldest)
            self.cached.remove(oldest)

    def find(self, key: int, block: int, end: int) -> tuple[int, int]:
        """The earliest added run with this block, or 0, and up to where that is the answer."""
        entries, entry = self.cached.entries, self.cached.find(key)
        while entry:
            run = entries[unsigned(entry)]
            if run.key == key and block < run.end:
                if run.start <= block:
                    return entry, min(end, wide(run.end))
                end = min(end, wide(run.start))
            entry = wide(run.next)
        return 0, end

    def hits(self, index: int, block: int, most: int) -> tuple[int, int]:
        """Where a request's cached blocks from `block` on end, and how many of them are held."""
        held = 0
        while block < most:
            key, end = self.texts.stretch(index, block, most)
            entry, end = self.find(key, block, end)
            if not entry:
                break
            if self.cached.entries[unsigned(entry)].holders:
                held += end - block
            block = end
        return block, held

    def claim_hits(self, top: int, index: int, block: int, most: int) -> int:
        """Add cached blocks to a stack, and return its new top, as the next two do."""
        while block < most:
            key, end = self.texts.stretch(index, block, most)
            entry, end = self.find(key, block, end)
            if end < self.cached.entries[unsigned(entry)].end:
                entry = self.split(entry, end)
            if block > self.cached.entries[unsigned(entry)].start:
                self.split(entry, block)
            top, block = self.claim(top, entry), end
        return top

    def claim(self, top: int, entry: int) -> int:
        run = self.cached.entries[unsigned(entry)]
        run.holders += 1
        if run.holders == 1:
            self.free -= self.memory(run)
            self.leave_ring(entry)
        return self.push(top, wide(run.start), entry)

    def register_blocks(self, top: int, index: int, block: int, most: int) -> int:
        """Give entries to blocks that one request holds."""
        while block < most:
            key, end = self.texts.stretch(index, block, most)
            run = self.cached.entries[unsigned(self.holds[unsigned(top)].entry)]
            # To grow the latest run of a stretch is to add these blocks after all its others.
            if run.holders == 1 and run.key == key and run.end == block and not run.next:
                run.end = end
            else:
                top = self.push(top, block, self.register(key, block, end))
            block = end
        return top

    def register(self, key: int, start: int, end: int) -> int:
        entry = self.cached.add(key)
        run = self.cached.entries[unsigned(entry)]
        run.holders, run.start, run.end = 1, start, end
        return entry

    def split(self, entry: int, block: int) -> int:
        """Give a run's blocks before `block` to a new entry, and return that."""
        first = self.cached.add_after(entry)
        entries = self.cached.entries
        head, tail = entries[unsigned(first)], entries[unsigned(entry)]
        head.holders, head.start, head.end = tail.holders, tail.start, block
        head.before, tail.before, tail.start = tail.before, first, block
        if not tail.holders:
            head.blocks, tail.blocks = tail.blocks - self.memory(tail), self.memory(tail)
            self.cached.link_after(entry, first)
        return first

    @inlined
    def release(self, entry: int, start: int) -> None:
        while True:
            run = self.cached.entries[unsigned(entry)]
            run.holders -= 1
            if not run.holders:
                self.cached.link(entry)
                run.blocks = self.memory(run)
                self.idle += run.blocks
                self.free += run.blocks
            if run.start == start:
                return
            entry = wide(run.before)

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
        self.trail(wide(leaving.older), leaving.blocks - self.memory(leaving))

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
                self.release(wide(hold.entry), wide(hold.block))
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
def new_block_pool(texts: Texts, blocks: int) -> BlockPool:
    holds = zeros(4, HOLD)
    return BlockPool(texts.settings, texts.requests, texts, new_table(), blocks, 0, holds, 1, 0)
