"""What a router remembers of the prompts that it sent to one rank. It hears of no eviction."""

from planner.simulator.jit import Array, Record, allocating, outlined, struct, wide
from planner.simulator.lru import LruTable, new_table
from planner.simulator.texts import PrefixIds, Texts


@struct
class SentPrefixes:
    settings: Record
    requests: Array
    texts: Texts
    # By the first id of a stretch. Of that, `end` ids with `holders` tokens are still known, and
    # `blocks` is when they were last sent.
    table: LruTable
    tokens: int

    def stretch(self, index: int, start: int) -> tuple[int, int]:
        """The key of the stretch that starts at this token of a prompt, and its tokens there."""
        prefixes, size = self.texts.prefixes, wide(self.settings.tokens_per_hash)
        offsets, place, end = prefixes.offsets, start // size, wide(self.requests[index].prompt)
        if not len(offsets) or place >= offsets[index + 1] - offsets[index]:
            return -1 - index, end - start  # text that nobody shares takes room too
        end = min(end, self.texts.stretch_end(index, place) * size)
        return wide(prefixes.ids[offsets[index] + place]), end - start

    @outlined
    def match(self, index: int) -> tuple[int, int]:
        """The leading tokens of a prompt that were sent here, and when they last were."""
        matched, used = wide(0), wide(0)
        while matched < self.requests[index].prompt:
            key, tokens = self.stretch(index, matched)
            found = self.table.find(key) if key >= 0 else 0
            if not found:
                break
            entry = self.table.entries[found]
            known = min(tokens, wide(entry.end * self.settings.tokens_per_hash))
            matched, used = matched + known, wide(entry.blocks)
            if known < tokens:
                break
        return matched, used

    @outlined
    def add(self, index: int, clock: int) -> None:
        table, size, start, newer = self.table, wide(self.settings.tokens_per_hash), wide(0), 0
        while start < self.requests[index].prompt:
            key, tokens = self.stretch(index, start)
            found = table.find(key)
            if found:
                table.unlink(found)
            else:
                found = table.add(key)
                table.entries[found].holders = table.entries[found].end = 0
            entry, ids = table.entries[found], (tokens + size - 1) // size
            if entry.end < ids:
                self.tokens += tokens - entry.holders
                entry.holders, entry.end = tokens, ids
            entry.blocks = clock
            table.link_after(wide(table.entries[newer].older), found)  # ends are forgotten first
            start, newer = start + tokens, found
        while self.tokens > self.settings.tree_tokens:
            self.forget(self.tokens - wide(self.settings.tree_tokens))

    def forget(self, tokens: int) -> None:
        """Shorten the oldest stretch by at least so many tokens, or else remove it."""
        table, size = self.table, wide(self.settings.tokens_per_hash)
        oldest = wide(table.entries[0].newer)
        entry = table.entries[oldest]
        entry.end = max(0, entry.holders - tokens) // size if entry.key >= 0 else 0
        self.tokens -= entry.holders - entry.end * size
        entry.holders = entry.end * size
        if not entry.end:
            table.unlink(oldest)
            table.remove(oldest)


@allocating
def new_sent_prefixes(settings: Record, requests: Array, prefixes: PrefixIds) -> SentPrefixes:
    return SentPrefixes(settings, requests, Texts(settings, requests, prefixes), new_table(), 0)
