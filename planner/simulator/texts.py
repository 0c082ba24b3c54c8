"""Which blocks of different requests hold the same text.

A *stretch* is a longest run of blocks that the same requests have: a system prompt, or what one
turn adds to a session. The caches work a stretch at a time, however many blocks that is.
"""

from typing import NamedTuple

from planner.simulator.jit import Array, Record, inlined, outlined, struct, unsigned, wide
from planner.simulator.lru import BLOCK_BITS

SLIDING = 1 << (BLOCK_BITS - 1)  # marks the key of a sliding group's block


class PrefixIds(NamedTuple):
    """As in a trace: request i owns `ids[offsets[i]:offsets[i + 1]]`."""

    offsets: Array
    ids: Array
    owners: Array  # by id: how many requests have it
    shareable: Array  # by request: its leading blocks that another may have too
    ends: Array  # by id: the place after its stretch's last id; 0 until that is needed


@struct
class Texts:
    settings: Record
    requests: Array
    prefixes: PrefixIds

    @inlined
    def shareable(self, index: int) -> int:
        blocks = self.prefixes.shareable
        return wide(blocks[unsigned(index)]) if len(blocks) else 0

    @inlined
    def place(self, block: int) -> int:
        """Which of a request's ids covers the end of this block."""
        last_token = (block + 1) * self.settings.block_size - 1
        return wide(unsigned(last_token) // unsigned(self.settings.tokens_per_hash))

    @inlined
    def key(self, index: int, block: int) -> int:
        """Equal for two requests if their text is, up to the end of this block."""
        owner, prefixes = -1 - index, self.prefixes
        if block < self.shareable(index):
            owner = prefixes.ids[unsigned(prefixes.offsets[unsigned(index)] + self.place(block))]
        return (owner << BLOCK_BITS) + block

    def stretch(self, index: int, block: int, most: int) -> tuple[int, int]:
        """The key of the stretch that has this block, and its end, which is at most `most`."""
        prefixes, shareable = self.prefixes, self.shareable(index)
        if block >= shareable:
            return (-1 - index) << BLOCK_BITS, most
        first, end = prefixes.offsets[unsigned(index)], self.stretch_end(index, self.place(block))
        blocks = wide(end * self.settings.tokens_per_hash // self.settings.block_size)
        return prefixes.ids[unsigned(first + end - 1)] << BLOCK_BITS, min(blocks, shareable, most)

    @inlined
    def stretch_end(self, index: int, place: int) -> int:
        """The place after the last id of the stretch that has this one."""
        prefixes = self.prefixes
        own = prefixes.ids[unsigned(prefixes.offsets[unsigned(index)] + place)]
        return wide(prefixes.ends[unsigned(own)]) or self.measure(index, place)

    @outlined
    def measure(self, index: int, place: int) -> int:
        """An id's owners are among those of the id before it, so equal counts are equal sets."""
        offsets, ids, owners, _, ends = self.prefixes
        first, end = offsets[index], place + 1
        own = ids[first + place]
        while first + end < offsets[index + 1] and owners[ids[first + end]] == owners[own]:
            end += 1
        ends[own] = end
        return end
