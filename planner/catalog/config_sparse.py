"""Reading sparse and compressed attention from a config.json."""

from collections.abc import Iterator
from dataclasses import replace

from planner.catalog.fields import Fields
from planner.catalog.mixers import Attention, LatentAttention, Mixer
from planner.catalog.sparse import CompressedAttention, Indexer


def with_indexers(config: Fields, mixers: list[Mixer]) -> list[Mixer]:
    """Each layer's mixer, with an indexer where its attention is sparse."""
    indexers = _block_indexers(config, len(mixers)) or _token_indexers(config, len(mixers))
    return [
        replace(mixer, indexer=indexers.get(layer))
        if isinstance(mixer, Attention | LatentAttention)
        else mixer
        for layer, mixer in enumerate(mixers)
    ]


def _indexer(config: Fields) -> Indexer:
    sizes = map(config.count, ("index_n_heads", "index_head_dim", "index_topk"))
    heads, head_dim, top_k = sizes
    return Indexer(heads, head_dim, top_k, config.count("index_kpool", default=1))


def _token_indexers(config: Fields, layers: int) -> dict[int, Indexer]:
    """DeepSeek-V3.2's, which GLM-5.2 runs in only some of its layers."""
    if not config.count("index_topk", default=0):
        return {}
    period = config.count("index_topk_freq", default=1)
    first = config.count("index_skip_topk_offset", default=2, low=0) - 1
    shared = [layer for layer in range(layers) if max(layer - first, 0) % period]
    if pattern := config.text("index_topk_pattern"):
        shared = [layer for layer, letter in enumerate(pattern) if letter == "S"]
    elif config.first("indexer_types"):
        shared = config.places("indexer_types", layers, "shared")
    return {layer: replace(_indexer(config), shared=layer in shared) for layer in range(layers)}


def _block_indexers(config: Fields, layers: int) -> dict[int, Indexer]:
    """MiniMax-M3's."""
    sparse = config.section("sparse_attention_config")
    if not sparse or not sparse.flag("use_sparse_attention", default=True):
        return {}
    top_k = sparse.count("sparse_topk_blocks") * sparse.count("sparse_block_size")
    indexer = Indexer(
        sparse.count("sparse_num_index_heads"), sparse.count("sparse_index_dim"), top_k
    )
    return dict.fromkeys(sparse.places("sparse_attention_freq", layers, 1), indexer)


def compressed_layers(config: Fields, layers: int) -> Iterator[CompressedAttention]:
    """DeepSeek-V4's. In V4.1 a few layers compress and index for those after them."""
    keys = "num_attention_heads", "head_dim", "qk_rope_head_dim", "q_lora_rank", "o_lora_rank"
    heads, head_dim, rope_dim, q_rank, o_rank = map(config.count, keys)
    groups, window = config.count("o_groups"), config.count("sliding_window")
    plain = CompressedAttention(heads, head_dim, rope_dim, q_rank, o_rank, groups, window)
    compressing = config.items("kv_source_layer_ids", of=int)
    indexing = config.items("index_source_layer_ids", of=int)
    for layer, ratio in enumerate(_ratios(config, layers)):
        indexer = None
        if ratio and indexing:
            indexer = replace(_indexer(config), shared=layer not in indexing)
        elif ratio == 4:
            indexer = _indexer(config)
        borrows = bool(ratio and compressing) and layer not in compressing
        yield replace(plain, ratio=ratio, indexer=indexer, shares_cache=borrows)


def _ratios(config: Fields, layers: int) -> list[int]:
    """The list goes on to the layers for drafting."""
    ratios: list[int] = config.items("compress_ratios", of=int)[:layers]
    if not ratios:
        rates = config.section("compress_rates")
        ratios = [rates.count(kind, default=0) for kind in config.items("layer_types")[:layers]]
    if len(ratios) < layers or min(ratios) < 0:
        raise config.wrong("compress_ratios", f"a list with a ratio for each of {layers} layers")
    return ratios
