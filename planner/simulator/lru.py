"""Entries that are found by key, and kept in order of use. Both prefix caches are built on it.

Entry 0 stands for "none", and closes the ring. Adding an entry may move the array.
"""

import numpy as np

from planner.simulator.jit import (
    Array,
    allocating,
    doubled,
    inlined,
    record_type,
    struct,
    unsigned,
    wide,
    zeros,
)

BLOCK_BITS = 29  # a key's low bits hold the block's position in its sequence

ENTRY = record_type(
    key=np.int64,
    blocks=np.int64,  # that evicting it frees
    holders=np.int32,
    next=np.int32,  # in its bucket, or among the spare entries
    older=np.int32,
    newer=np.int32,
    start=np.int32,  # a block pool's entry is of a run of blocks
    end=np.int32,
    before=np.int32,  # the run that was last split off its start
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

    @inlined
    def find(self, key: int) -> int:
        """The earliest added entry with this key, or 0."""
        index = wide(self.buckets[unsigned(self.bucket(key))])
        while index and self.entries[unsigned(index)].key != key:
            index = wide(self.entries[unsigned(index)].next)
        return index

    @inlined
    def add(self, key: int) -> int:
        """A new entry, not yet in the ring."""
        index = self.vacant()
        self.entries[unsigned(index)].key = key
        self.chain(index)
        return index

    def add_after(self, twin: int) -> int:
        """The same with another's key, as if it had been added right after that one."""
        index = self.vacant()
        entry, first = self.entries[unsigned(index)], self.entries[unsigned(twin)]
        entry.key, entry.next, first.next = first.key, first.next, index
        return index

    def vacant(self) -> int:
        index = self.spare
        if index:
            self.spare = wide(self.entries[unsigned(index)].next)
            return index
        if self.used == len(self.entries):
            self.grow()
        self.used += 1
        return self.used - 1

    @inlined
    def remove(self, index: int) -> None:
        self.unchain(index)
        self.entries[unsigned(index)].next = self.spare
        self.spare = index

    def link(self, index: int) -> None:
        """Put an entry in the ring as the most recently used."""
        self.link_after(wide(self.entries[0].older), index)

    @inlined
    def link_after(self, older: int, index: int) -> None:
        entry, previous = self.entries[unsigned(index)], self.entries[unsigned(older)]
        entry.older, entry.newer = older, previous.newer
        self.entries[unsigned(previous.newer)].older = index
        previous.newer = index

    def unlink(self, index: int) -> None:
        entry = self.entries[unsigned(index)]
        self.entries[unsigned(entry.older)].newer = entry.newer
        self.entries[unsigned(entry.newer)].older = entry.older

    @inlined
    def chain(self, index: int) -> None:
        """Append to the bucket, so that duplicates stay in the order they were added."""
        entries = self.entries
        entries[unsigned(index)].next = 0
        bucket = self.bucket(entries[unsigned(index)].key)
        last = self.buckets[unsigned(bucket)]
        if not last:
            self.buckets[unsigned(bucket)] = index
            return
        while entries[unsigned(last)].next:
            last = entries[unsigned(last)].next
        entries[unsigned(last)].next = index

    @inlined
    def unchain(self, index: int) -> None:
        entries = self.entries
        bucket = self.bucket(entries[unsigned(index)].key)
        before = self.buckets[unsigned(bucket)]
        if before == index:
            self.buckets[unsigned(bucket)] = entries[unsigned(index)].next
            return
        while entries[unsigned(before)].next != index:
            before = entries[unsigned(before)].next
        entries[unsigned(before)].next = entries[unsigned(index)].next

    @allocating
    def grow(self) -> None:
        old = self.buckets
        self.entries = doubled(self.entries)
        self.buckets = zeros(2 * len(old), np.int32)
        for bucket in range(len(old)):
            index = wide(old[bucket])
            while index:
                following = wide(self.entries[unsigned(index)].next)
                self.chain(index)
                index = following


@allocating
def new_table() -> LruTable:
    return LruTable(zeros(4, ENTRY), zeros(16, np.int32), 1, 0)
