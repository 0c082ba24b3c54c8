"""The KV cache as vLLM plans it: one pool of equal blocks, shared by groups of layers."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

from planner.catalog.model import Model
from planner.catalog.ops import round_up
from planner.catalog.shard import stages, sublayers
from planner.catalog.sublayer import LayerCache, Shard

_KERNEL_BLOCK = 16  # attention kernels take blocks in multiples of this many tokens


@dataclass(frozen=True)
class CacheLayout:
    """A block holds `block_size` tokens of one attention group, or one recurrent group's state."""

    block_size: int
    stage_block_bytes: tuple[int, ...]  # one block on a GPU of each pipeline stage
    full_groups: int
    window_groups: int
    recurrent_groups: int
    window: int  # tokens, or 0
    buffer_blocks: int = 0  # that every request also holds, whatever its length

    @property
    def block_bytes(self) -> int:
        """On the fullest GPU."""
        return max(self.stage_block_bytes)

    @property
    def token_bytes(self) -> int:
        """What a token takes of the pool there while it is inside the window."""
        return (self.full_groups + self.window_groups) * self.block_bytes // self.block_size


@dataclass(frozen=True)
class RequestCache:
    """What a request's cache weighs on one TP rank, over all stages and without padding."""

    full_token_bytes: int
    window_token_bytes: int
    window: int
    state_bytes: int


def kv_element_bytes(model: Model) -> int:
    return 1 if model.kv_cache_dtype == "fp8" else 2


@lru_cache(maxsize=1024)
def request_cache(model: Model, tp: int) -> RequestCache:
    shard, size = Shard(model.hidden, tp), kv_element_bytes(model)
    caches = [half.cache(shard) for half in sublayers(model).elements()]
    return RequestCache(
        full_token_bytes=math.ceil(sum(c.token_bytes(size) for c in caches if not c.window)),
        window_token_bytes=math.ceil(sum(c.token_bytes(size) for c in caches if c.window)),
        window=max((cache.window for cache in caches), default=0),
        state_bytes=sum(cache.state_bytes + cache.buffer_bytes for cache in caches),
    )


@lru_cache(maxsize=256)
def cache_layout(model: Model, tp: int, block_size: int, pp: int = 1) -> CacheLayout:
    shard = Shard(model.hidden, tp)
    caches = {i: g.mixer.cache(shard) for g in model.groups if g.mixer for i in g.layers}
    block_size = round_up(block_size, max(cache.kernel_block for cache in caches.values()))
    hybrid = any(cache.window or cache.state_bytes for cache in caches.values())
    arrange = _equal_groups if hybrid else _one_group
    return arrange(caches, kv_element_bytes(model), block_size, stages(model, pp))


def _one_group(
    caches: dict[int, LayerCache], element_bytes: int, block_size: int, stages: list[range]
) -> CacheLayout:
    """Layers that all keep every token share a block, each with a page of its own size."""
    held = [[cache for layer, cache in caches.items() if layer in stage] for stage in stages]
    sizes = [math.ceil(block_size * sum(c.token_bytes(element_bytes) for c in h)) for h in held]
    buffers = max(sum(cache.buffer_bytes for cache in each) for each in held)
    return CacheLayout(block_size, tuple(sizes), 1, 0, 0, 0, math.ceil(buffers / max(sizes)))


def _equal_groups(
    by_layer: dict[int, LayerCache], element_bytes: int, block_size: int, stages: list[range]
) -> CacheLayout:
    def width(cache: LayerCache) -> int:
        return math.ceil(cache.token_bytes(element_bytes))

    groups = _cache_groups(by_layer)
    widths = [width(cache) for cache, _ in groups if cache.kv_elements]
    widest, narrowest = max(widths), min(widths)
    if widest % narrowest:  # vLLM pads the smaller page
        narrowest = widest

    # A layer's page must be able to hold a layer's state.
    if state := max(cache.state_bytes for cache, _ in groups):
        block_size = max(block_size, _KERNEL_BLOCK)
        block_size = round_up(state, block_size * widest) // widest

    # vLLM fits more tokens of a narrower layer in a page. With one block size for all, that is
    # the narrow layers' size, and a group of wider ones counts as several.
    def pages(cache: LayerCache) -> int:
        return max(1, width(cache) // narrowest)

    def most_layers(stage: range) -> int:
        return max(len([layer for layer in layers if layer in stage]) for _, layers in groups)

    caches = [cache for cache, _ in groups]
    page_bytes = block_size * widest
    return CacheLayout(
        block_size=block_size * widest // narrowest,
        stage_block_bytes=tuple(most_layers(stage) * page_bytes for stage in stages),
        full_groups=sum(pages(cache) for cache in caches if cache.kv_elements and not cache.window),
        window_groups=sum(pages(cache) for cache in caches if cache.window),
        recurrent_groups=len([cache for cache in caches if cache.state_bytes]),
        window=max(cache.window for cache in caches),
    )


def _cache_groups(caches: dict[int, LayerCache]) -> list[tuple[LayerCache, list[int]]]:
    """Layers that cache alike, dealt in turn into groups of one size."""
    alike: dict[LayerCache, list[int]] = defaultdict(list)
    for layer, cache in caches.items():
        alike[cache].append(layer)
    fewest, most = min(map(len, alike.values())), max(map(len, alike.values()))
    size = most if most < 1.5 * fewest else fewest
    groups = []
    for cache, layers in alike.items():
        count = round_up(len(layers), size) // size
        groups += [(cache, sorted(layers)[first::count]) for first in range(count)]
    return groups
