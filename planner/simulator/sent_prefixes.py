"""What a router remembers of the prompts that it sent to one rank. It hears of no eviction."""

from planner.simulator.jit import Array, Record, allocating, outlined, struct, wide
from planner.simulator.lru import LruTable, new_table
from planner.simulator.texts import PrefixIds


@struct
class SentPrefixes:
    settings: Record
    requests: Array
    prefixes: PrefixIds
    table: LruTable  # by prefix id. `holders` is an entry's tokens, and `blocks` its latest use.
    tokens: int

    def hashes(self, index: int) -> int:
        """How many ids the request has within its prompt."""
        offsets, size = self.prefixes.offsets, self.settings.tokens_per_hash
        if not len(offsets):
            return wide(0)
        needed = (self.requests[index].prompt + size - 1) // size
        return wide(min(offsets[index + 1] - offsets[index], needed))

    def key(self, index: int, nth: int) -> int:
        return wide(self.prefixes.ids[self.prefixes.offsets[index] + nth])

    def match(self, index: int) -> tuple[int, int]:
        """The leading tokens of a prompt that were sent here, and when they last were."""
        low, high, used = wide(0), self.hashes(index), wide(0)
        while low < high:  # ends are forgotten first, so whatever precedes a known id is known
            middle = (low + high) // 2
            entry = self.table.find(self.key(index, middle))
            if entry:
                low, used = middle + 1, wide(self.table.entries[entry].blocks)
            else:
                high = middle
        return min(low * self.settings.tokens_per_hash, wide(self.requests[index].prompt)), used

    @outlined
    def add(self, index: int, clock: int) -> None:
        size, hashes = wide(self.settings.tokens_per_hash), self.hashes(index)
        prompt, table = wide(self.requests[index].prompt), self.table
        if prompt > hashes * size:  # text that nobody shares takes room too
            self.touch(-1 - index, prompt - hashes * size, clock)
        for nth in range(hashes - 1, -1, -1):
            self.touch(self.key(index, nth), min(size, prompt - nth * size), clock)
        while self.tokens > self.settings.tree_tokens:
            oldest = wide(table.entries[0].newer)
            self.tokens -= wide(table.entries[oldest].holders)
            table.unlink(oldest)
            table.remove(oldest)

    def touch(self, key: int, tokens: int, clock: int) -> None:
        table = self.table
        entry = table.find(key)
        if entry:
            table.unlink(entry)
        else:
            entry = table.add(key)
            table.entries[entry].holders = tokens
            self.tokens += tokens
        table.entries[entry].blocks = clock
        table.link(entry)


@allocating
def new_sent_prefixes(settings: Record, requests: Array, prefixes: PrefixIds) -> SentPrefixes:
    return SentPrefixes(settings, requests, prefixes, new_table(), 0)
