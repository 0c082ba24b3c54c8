"""SGLang's radix cache: a tree of runs of text, evicted a whole leaf at a time.

A node's text is a stretch of its owner's, and its key is that of its first page. The ring holds
every node, a parent always after its children, so the oldest unlocked node is a leaf.
"""

import numpy as np

from planner.simulator.block_pool import BlockPool
from planner.simulator.jit import (
    Array,
    allocating,
    doubled,
    outlined,
    record_type,
    struct,
    wide,
    zeros,
)
from planner.simulator.lru import LruTable, new_table

ROOT = 0
NODE = record_type(
    parent=np.int32,
    owner=np.int32,
    end=np.int32,  # pages from the root
    visit=np.int32,  # the last in which it was counted
)


@struct
class RadixTree:
    pool: BlockPool
    table: LruTable
    nodes: Array  # beside the table's entries
    idle: int  # pages that no request locks
    visit: int

    @outlined
    def descend(self, index: int, pages: int) -> tuple[int, int]:
        """How many of a request's first `pages` the tree has, and the node with the last."""
        pool, node, depth = self.pool, ROOT, 0
        while depth < pages and depth == self.nodes[node].end:
            child = self.table.find(pool.texts.key(index, depth))
            if not child:
                break
            node, owner = child, wide(self.nodes[child].owner)
            depth, most = depth + 1, min(pages, wide(self.nodes[child].end))
            while depth < most:
                middle = (depth + most) // 2
                if pool.texts.key(index, middle) == pool.texts.key(owner, middle):
                    depth = middle + 1
                else:
                    most = middle
        return depth, node

    def match(self, index: int, pages: int) -> int:
        """The node that ends where the match does, split off if need be. Its path is used."""
        depth, node = self.descend(index, pages)
        if depth < self.nodes[node].end:
            node = self.split(node, depth)
        self.touch(node)
        return node

    def split(self, tail: int, depth: int) -> int:
        table, owner = self.table, wide(self.nodes[tail].owner)
        table.unchain(tail)
        head = self.add(wide(self.nodes[tail].parent), owner, depth)
        entry = table.entries[tail]
        table.entries[head].holders = entry.holders
        self.nodes[tail].parent = head
        entry.key = self.pool.texts.key(owner, depth)
        entry.blocks -= table.entries[head].blocks
        table.chain(tail)
        table.unlink(tail)
        table.link(tail)
        return head

    def add(self, parent: int, owner: int, end: int) -> int:
        start = wide(self.nodes[parent].end)
        index = self.table.add(self.pool.texts.key(owner, start))
        if index == len(self.nodes):
            self.grow()
        node, entry = self.nodes[index], self.table.entries[index]
        node.parent, node.owner, node.end = parent, owner, end
        entry.blocks, entry.holders = end - start, 0
        self.table.link(index)
        return index

    def touch(self, node: int) -> None:
        while node:
            self.table.unlink(node)
            self.table.link(node)
            node = wide(self.nodes[node].parent)

    @outlined
    def lock(self, index: int, node: int) -> None:
        """Move a request's lock to the path that ends at `node`; to ROOT for none."""
        request = self.pool.requests[index]
        self.add_holders(node, wide(1))
        self.add_holders(wide(request.hold), wide(-1))
        request.hold, request.registered = node, self.nodes[node].end

    def add_holders(self, node: int, change: int) -> None:
        while node:
            entry = self.table.entries[node]
            if entry.holders == 0 or entry.holders + change == 0:
                self.idle -= change * entry.blocks
                self.pool.free -= change * entry.blocks
            entry.holders += change
            node = wide(self.nodes[node].parent)

    @outlined
    def store(self, index: int, tokens: int) -> None:
        """Give the tree a request's first `tokens`, and free its copies of what the tree had."""
        request, size = self.pool.requests[index], self.pool.settings.block_size
        pages = tokens // size
        node = self.match(index, pages)
        if self.nodes[node].end < pages:
            self.idle += pages - self.nodes[node].end
            node = self.add(node, index, pages)
            self.touch(node)
        if request.prompt // size < pages:  # the output gets a node of its own
            self.match(index, request.prompt // size)
        self.pool.free += pages - request.registered
        self.lock(index, node)

    def evict_down_to(self, pages: int) -> None:
        entries = self.table.entries
        node = wide(entries[0].newer)
        while self.idle > max(0, pages):
            following = wide(entries[node].newer)
            if not entries[node].holders:
                self.idle -= entries[node].blocks
                self.table.unlink(node)
                self.table.remove(node)
            node = following

    def unvisited(self, node: int) -> int:
        """Pages on the path to `node` that no earlier call in this visit counted."""
        pages = 0
        while node and self.nodes[node].visit != self.visit:
            self.nodes[node].visit = self.visit
            pages += self.table.entries[node].blocks
            node = wide(self.nodes[node].parent)
        return pages

    @allocating
    def grow(self) -> None:
        self.nodes = doubled(self.nodes)


@allocating
def new_radix_tree(pool: BlockPool) -> RadixTree:
    return RadixTree(pool, new_table(), zeros(4, NODE), 0, 0)
