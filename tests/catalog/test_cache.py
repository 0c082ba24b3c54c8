"""The layout of the KV cache, against vLLM's start-up logs and its rules."""

from dataclasses import astuple

import pytest

from planner.catalog.cache import cache_layout, request_cache
from planner.catalog.gpus import GPUS
from planner.catalog.memory import GIB, kv_memory, weights_gib
from planner.catalog.models import MODELS
from planner.catalog.split import Split

LIMITS = {"gpu_memory_utilization": 0.9, "max_num_batched_tokens": 8192, "max_num_seqs": 256}


def request_bytes(model, tp, tokens):
    cache = request_cache(model, tp)
    windowed = cache.window_token_bytes * min(tokens, cache.window)
    return cache.full_token_bytes * tokens + windowed + cache.state_bytes


def groups(layout):
    return layout.full_groups, layout.window_groups, layout.recurrent_groups


def test_a_plain_model_has_one_group():
    layout = cache_layout(MODELS["llama-3.1-8b"], 2, 16)
    assert astuple(layout) == (16, (16 * 64 * 1024,), 1, 0, 0, 0, 0)


def test_window_layers_are_padded_to_whole_groups_but_only_in_the_pool():
    model, layer = MODELS["gemma-3-27b"], 2 * 16 * 128 * 2
    layout = cache_layout(model, 1, 16)
    assert (groups(layout), layout.window, layout.block_bytes) == ((1, 6, 0), 1024, 160 * layer)
    assert request_bytes(model, 1, 5000) == (10 * 5000 + 52 * 1024) * layer
    assert request_bytes(model, 1, 100) == 62 * 100 * layer


@pytest.mark.parametrize(
    ("tp", "block_size", "counts"), [(1, 32, (1, 10, 0)), (4, 16, (1, 5, 0)), (8, 32, (2, 5, 0))]
)
def test_pages_of_two_sizes_waste_nothing(published, tp, block_size, counts):
    model = published("gemma-4-26B-A4B")
    layout = cache_layout(model, tp, 16)
    assert (layout.block_size, groups(layout)) == (block_size, counts)
    assert sum(counts) * layout.block_bytes == request_bytes(model, tp, block_size)


def test_qwen3_next_as_logged_on_two_h200s(published):
    model = published("Qwen--Qwen3-Next-80B-A3B")
    layout = cache_layout(model, 2, 16)
    assert (layout.block_size, groups(layout)) == (544, (1, 0, 3))
    assert 44.59 * GIB / layout.block_bytes == pytest.approx(7160, abs=4)
    assert weights_gib(model, Split(2)) == pytest.approx(74.28, abs=0.15)


def test_a_state_in_32_bits_raises_the_block_further_and_nothing_lowers_it(published):
    model = published("Qwen3.5-27B")
    assert [cache_layout(model, 1, size).block_size for size in (16, 64, 1024)] == [784, 832, 1024]


def test_mamba_layers_hold_a_state_and_mlp_layers_nothing(published):
    model = published("Nemotron-3-Nano-30B")
    assert request_bytes(model, 1, 1000) == 23 * 2_134_016 + 1000 * 6 * 1024
    assert groups(cache_layout(model, 1, 16)) == (1, 0, 4)


def test_the_stage_with_the_most_layers_can_set_the_pool():
    model = MODELS["llama-3.1-405b"]  # 126 layers: 31, 32, 32 and 31
    memory = kv_memory(model, GPUS["h200"], Split(8, pp=4), **LIMITS)
    layout = cache_layout(model, 8, 16, 4)
    assert layout.block_bytes == 32 * 16 * 512
    assert memory.kv_bytes == int(memory.kv_gib * GIB)
    assert memory.kv_bytes // layout.block_bytes == memory.tokens // 16


def test_a_stage_with_fewer_layers_can_set_the_pool():
    model = MODELS["llama-3.1-405b"]  # the last stage holds the head and runs the sampler
    memory = kv_memory(model, GPUS["h200"], Split(8, pp=4), **LIMITS | {"max_num_seqs": 8192})
    layout = cache_layout(model, 8, 16, 4)
    blocks = int(memory.kv_gib * GIB) // (31 * 16 * 512)
    assert memory.kv_bytes // layout.block_bytes == blocks


def test_each_end_of_a_pipeline_holds_a_tied_table():
    model = MODELS["qwen3-0.6b"]
    table_gib = 151_936 * 1024 * 2 / GIB
    layers_gib = weights_gib(model, Split(1)) - table_gib
    assert weights_gib(model, Split(1, pp=2)) == pytest.approx(table_gib + layers_gib / 2, abs=0.01)
