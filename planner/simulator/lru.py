"""Entries that are found by key, and kept in order of use. Both prefix caches are built on it.

Entry 0 stands for "none", and closes the ring. Adding an entry may move the array.
"""

import numpy as np

from planner.simulator.jit import Array, allocating, doubled, record_type, struct, wide, zeros

BLOCK_BITS = 29  # a key's low bits hold the block's position in its sequence

ENTRY = record_type(
    key=np.int64,
    blocks=np.int64,  # that evicting it frees
    holders=np.int32,
    next=np.int32,  # in its bucket, or among the spare entries
    older=np.int32,
    newer=np.int32,
)


@struct
class LruTable:
    entries: Array
    buckets: Array
    used: int  # entries ever handed out
    spare: int

    def bucket(self, key: int) -> int:
        # A sequence's blocks land side by side, which spares the CPU's cache.
        return (key + (key >> BLOCK_BITS) * 40503) & (len(self.buckets) - 1)

    def find(self, key: int) -> int:
        """The earliest added entry with this key, or 0."""
        index = wide(self.buckets[self.bucket(key)])
        while index and self.entries[index].key != key:
            index = wide(self.entries[index].next)
        return index

    def add(self, key: int) -> int:
        """A new entry, not yet in the ring."""
        index = self.spare
        if index:
            self.spare = wide(self.entries[index].next)
        else:
            if self.used == len(self.entries):
                self.grow()
            index = self.used
            self.used += 1
        self.entries[index].key = key
        self.chain(index)
        return index

    def remove(self, index: int) -> None:
        self.unchain(index)
        self.entries[index].next = self.spare
        self.spare = index

    def link(self, index: int) -> None:
        """Put an entry in the ring as the most recently used."""
        entry, ring = self.entries[index], self.entries[0]
        entry.older, entry.newer = ring.older, 0
        self.entries[ring.older].newer = index
        ring.older = index

    def unlink(self, index: int) -> None:
        entry = self.entries[index]
        self.entries[entry.older].newer = entry.newer
        self.entries[entry.newer].older = entry.older

    def chain(self, index: int) -> None:
        """Append to the bucket, so that duplicates stay in the order they were added."""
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
def new_table() -> LruTable:
    return LruTable(zeros(4, ENTRY), zeros(16, np.int32), 1, 0)
