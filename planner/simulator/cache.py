"""The prefix cache: keyed KV blocks, found by key and evicted least recently used first.

Only blocks that somebody may look up have an entry. A finished request's own blocks can never be
hit, yet they keep a place in the eviction order, so they are counted as `trailing` the entry
before them. With no entry before them they are as good as blank.
"""

import numpy as np

from planner.simulator.jit import Array, allocating, doubled, record_type, struct, wide, zeros

BLOCK_BITS = 28  # a key's low bits hold the block's position in its sequence

# Entry 0 stands for "none", and closes the ring of idle entries.
ENTRY = record_type(
    key=np.int64,
    trailing=np.int64,
    holders=np.int32,
    next=np.int32,  # in its bucket, or among the spare entries
    older=np.int32,
    newer=np.int32,
)


@struct
class PrefixCache:
    entries: Array
    buckets: Array
    used: int  # entries ever handed out
    spare: int
    idle: int  # blocks that nobody holds and that wait for eviction

    def bucket(self, key: int) -> int:
        # A sequence's blocks land side by side, which spares the CPU's cache.
        return (key + (key >> BLOCK_BITS) * 40503) & (len(self.buckets) - 1)

    def find(self, key: int) -> int:
        """The earliest registered entry with this key, or 0."""
        index = wide(self.buckets[self.bucket(key)])
        while index and self.entries[index].key != key:
            index = wide(self.entries[index].next)
        return index

    def register(self, key: int) -> int:
        """Key a block that one request holds."""
        index = self.spare
        if index:
            self.spare = wide(self.entries[index].next)
        else:
            if self.used == len(self.entries):
                self.grow()
            index = self.used
            self.used += 1
        self.entries[index].key = key
        self.entries[index].holders = 1
        self.chain(index)
        return index

    def claim(self, index: int) -> bool:
        """Add a holder; true if the block was idle."""
        self.entries[index].holders += 1
        if self.entries[index].holders > 1:
            return False
        self.leave_ring(index)
        return True

    def release(self, index: int) -> bool:
        """Drop a holder; true if the block is now idle."""
        entry, ring = self.entries[index], self.entries[0]
        entry.holders -= 1
        if entry.holders:
            return False
        entry.older, entry.newer, entry.trailing = ring.older, 0, 0
        self.entries[ring.older].newer = index
        ring.older = index
        self.idle += 1
        return True

    def trail(self, behind: int, blocks: int) -> None:
        if behind:
            self.entries[behind].trailing += blocks
            self.idle += blocks

    def release_private(self, blocks: int) -> None:
        self.trail(wide(self.entries[0].older), blocks)

    def evict_down_to(self, blocks: int) -> None:
        while self.idle > blocks:
            index = wide(self.entries[0].newer)
            self.leave_ring(index)
            self.unchain(index)
            self.entries[index].next = self.spare
            self.spare = index

    def leave_ring(self, index: int) -> None:
        entry = self.entries[index]
        self.entries[entry.older].newer = entry.newer
        self.entries[entry.newer].older = entry.older
        self.idle -= 1 + entry.trailing
        self.trail(wide(entry.older), entry.trailing)

    def chain(self, index: int) -> None:
        """Append to the bucket, so that duplicates stay in order of registration."""
        entries = self.entries
        entries[index].next = 0
        bucket = self.bucket(entries[index].key)
        last = self.buckets[bucket]
        if not last:
            self.buckets[bucket] = index
            return
        while entries[last].next:
            last = entries[last].next
        entries[last].next = index

    def unchain(self, index: int) -> None:
        entries = self.entries
        bucket = self.bucket(entries[index].key)
        before = self.buckets[bucket]
        if before == index:
            self.buckets[bucket] = entries[index].next
            return
        while entries[before].next != index:
            before = entries[before].next
        entries[before].next = entries[index].next

    @allocating
    def grow(self) -> None:
        old = self.buckets
        self.entries = doubled(self.entries)
        self.buckets = zeros(2 * len(old), np.int32)
        for bucket in range(len(old)):
            index = wide(old[bucket])
            while index:
                following = wide(self.entries[index].next)
                self.chain(index)
                index = following


@allocating
def new_cache() -> PrefixCache:
    return PrefixCache(zeros(16, ENTRY), zeros(64, np.int32), 1, 0, 0)
