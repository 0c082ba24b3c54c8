"""What each request holds of a replica's KV memory, summed over its groups of layers."""

from planner.simulator.block_pool import BlockPool, new_block_pool
from planner.simulator.host_cache import HostCache
from planner.simulator.indices import no_indices
from planner.simulator.jit import (
    Array,
    Record,
    allocating,
    inlined,
    outlined,
    struct,
    unsigned,
    wide,
)
from planner.simulator.kv_settings import ASIDE, KvStates
from planner.simulator.radix import ROOT, RadixTree, new_radix_tree
from planner.simulator.settings import SGLANG
from planner.simulator.sliding import SlidingGroups
from planner.simulator.texts import PrefixIds, Texts


@struct
class KvCache:
    settings: Record
    requests: Array
    pool: BlockPool
    sliding: SlidingGroups
    radix: RadixTree
    host: HostCache
    uses_radix: bool  # in place of the pool's own prefix cache
    held: int  # blocks in one full-attention group, a shared block once for each holder

    def most_hits(self, index: int) -> int:
        request = self.requests[index]
        most = wide((request.num_tokens - 1) // self.settings.block_size)  # one must be computed
        return most if request.preemptions else min(most, self.pool.texts.shareable(index))

    def cached_prefix(self, index: int) -> int:
        """What a router sees: a waiting request's leading blocks that full attention has cached."""
        if self.uses_radix:
            return self.radix.descend(index, self.most_hits(index))[0]
        if not self.settings.full_groups:
            return self.sliding.look_up(index, self.most_hits(index))
        return self.full_hits(index, self.most_hits(index))[0]

    def look_up(self, index: int) -> tuple[int, int]:
        """Count the leading blocks that it can reuse, and those of them that others hold."""
        if not self.settings.sliding_groups:
            return self.full_hits(index, self.most_hits(index))
        hits = self.sliding.look_up(index, self.cached_prefix(index))
        return hits, self.full_hits(index, hits)[1]

    def full_hits(self, index: int, most: int) -> tuple[int, int]:
        return self.pool.hits(index, wide(0), most)

    @outlined
    def host_hits(self, index: int, hits: int) -> int:
        """The leading blocks that it can reuse, if those after its `hits` are loaded."""
        most = self.most_hits(index)
        if self.settings.loading == ASIDE and not self.settings.sliding_groups:
            # vLLM loads a whole prompt too, and then computes its last token again.
            most = wide(self.requests[index].num_tokens // self.settings.block_size)
        return self.host.look_up(index, hits, most)

    @outlined
    def growth(self, index: int, tokens: int) -> int:
        """Free blocks that a request which holds some still takes, on its way to `tokens`."""
        blocks = max(0, self.pool.blocks_for(tokens) - wide(self.requests[index].blocks))
        sliding = self.sliding.growth(index, tokens) if self.settings.sliding_groups else 0
        return blocks * wide(self.settings.full_groups) + sliding

    def need(self, index: int, hit: tuple[int, int], before: int, tokens: int, whole: bool) -> int:
        """Free blocks that a waiting request takes, to hold `tokens` with `before` computed."""
        need = (self.pool.blocks_for(tokens) - hit[1]) * wide(self.settings.full_groups)
        if self.settings.sliding_groups:
            need += self.sliding.need(index, hit[0], before, tokens, whole)
        return need + wide(self.settings.state_blocks)

    def claim(self, index: int, hits: int, before: int) -> None:
        """Start a request with its cache hits. A radix tree's must be locked already."""
        request, pool = self.requests[index], self.pool
        if self.settings.sliding_groups:
            self.sliding.claim(index, hits, before)
        if self.settings.full_groups and not self.uses_radix:
            request.hold = pool.claim_hits(wide(request.hold), index, wide(0), hits)
            request.registered = hits
        request.blocks = hits
        request.num_hashed_tokens = hits * self.settings.block_size
        self.held += hits
        pool.hand_out(wide(self.settings.state_blocks))

    def allocate(self, index: int, tokens: int) -> bool:
        """Grow a request to `tokens`; false if blocks are short."""
        request = self.requests[unsigned(index)]
        hashed = min(tokens, wide(request.num_tokens))
        if self.settings.sliding_groups:
            processed = wide(request.num_computed_tokens - request.num_in_flight_tokens)
            if not self.sliding.at_rest(index, processed, tokens, hashed):
                return self.allocate_sliding(index, processed, tokens, hashed)
        elif tokens > request.blocks * self.settings.block_size and not self.take(request, tokens):
            return False
        request.num_hashed_tokens = hashed
        if request.registered < self.pool.texts.shareable(index):
            self.register(index, self.pool.texts.shareable(index))
        return True

    @outlined
    def allocate_sliding(self, index: int, processed: int, tokens: int, hashed: int) -> bool:
        """The same with sliding groups, which first let go of what they no longer need."""
        self.sliding.slide(index, processed)
        if not self.take_all(index, tokens):
            return False
        self.requests[index].num_hashed_tokens = hashed
        self.register(index, self.pool.texts.shareable(index))
        return True

    def take_all(self, index: int, tokens: int) -> bool:
        """Grow every group, and cache nothing yet."""
        settings, sliding, request = self.settings, self.sliding, self.requests[index]
        if not settings.sliding_groups:
            return self.take(request, tokens)
        if tokens > request.blocks * settings.block_size:
            blocks = self.pool.blocks_for(tokens)
            allocated = sliding.allocated(index, blocks - sliding.states[index].blocks, tokens)
            full = (blocks - request.blocks) * settings.full_groups
            if full + allocated * settings.sliding_groups > self.pool.free:
                return False
            self.take(request, tokens)
            sliding.grow(index, blocks, allocated)
        return True

    @inlined
    def take(self, request: Record, tokens: int) -> bool:
        """Grow the full-attention groups alone."""
        blocks = max(0, self.pool.blocks_for(tokens) - wide(request.blocks))
        if not self.take_blocks(blocks):
            return False
        request.blocks += blocks
        return True

    @inlined
    def take_blocks(self, blocks: int) -> bool:
        if blocks * self.settings.full_groups > self.pool.free:
            return False
        self.held += blocks
        self.pool.hand_out(blocks * self.settings.full_groups)
        return True

    def hashed_blocks(self, request: Record) -> int:
        if not self.settings.prefix_caching:
            return 0
        return wide(request.num_hashed_tokens // self.settings.block_size)

    def register(self, index: int, most: int) -> None:
        """Give entries to full-attention blocks, up to `most`, and to sliding checkpoints."""
        request, pool = self.requests[index], self.pool
        hashed = self.hashed_blocks(request)
        if self.settings.sliding_groups:
            self.sliding.register(index, hashed)
        first, end = wide(request.registered), min(most, hashed)
        if self.settings.full_groups and first < end:
            request.hold = pool.register_blocks(wide(request.hold), index, first, end)
            request.registered = end

    def store(self, index: int, tokens: int) -> None:
        """Text enters a radix tree only once it is computed."""
        if self.uses_radix:
            self.radix.store(index, tokens)

    def release(self, index: int, resumable: bool) -> None:
        """Give back every block, last first. Its own blocks get entries only if it may return."""
        request, pool, groups = self.requests[index], self.pool, self.settings.full_groups
        if not request.blocks:
            return
        if self.settings.host_blocks:
            self.host.release(index)
        if not self.uses_radix:
            self.register(index, wide(request.blocks) if resumable else 0)
        elif not resumable:
            self.radix.store(index, wide(min(request.num_computed_tokens, request.num_tokens)))
        if self.settings.sliding_groups:
            self.sliding.release(index)
        pool.free += (request.blocks - request.registered) * groups + wide(
            self.settings.state_blocks
        )
        if self.uses_radix:
            self.radix.lock(index, wide(ROOT))
        else:
            private = (self.hashed_blocks(request) - request.registered) * groups
            pool.trail(wide(pool.cached.entries[0].older), private)
            pool.release_stack(wide(request.hold), groups)
        self.held -= request.blocks
        request.blocks = request.registered = request.num_hashed_tokens = request.hold = 0


@allocating
def new_kv_cache(
    settings: Record, requests: Array, prefixes: PrefixIds, states: KvStates
) -> KvCache:
    texts = Texts(settings, requests, prefixes)
    pool, on_host = (
        new_block_pool(texts, settings.blocks),
        new_block_pool(texts, settings.host_blocks),
    )
    sliding = SlidingGroups(settings, pool, states.sliding, no_indices())
    host = HostCache(settings, requests, states.offload, on_host, sliding, no_indices(), 0)
    uses_radix = settings.prefix_caching and settings.policy == SGLANG
    return KvCache(settings, requests, pool, sliding, new_radix_tree(pool), host, uses_radix, 0)
