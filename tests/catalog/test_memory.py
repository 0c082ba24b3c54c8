import pytest
from hypothesis import given
from hypothesis import strategies as st

from planner.catalog import shard
from planner.catalog.gpus import GPUS, Gpu
from planner.catalog.memory import kv_memory
from planner.catalog.models import MODELS
from planner.catalog.split import Split
from planner.errors import InputError

ROOMY = Gpu("roomy", "Roomy", 2000, 1, 1, None, 1)
TINY = Gpu("tiny", "Tiny", 4, 1, 1, None, 1)


def memory(name, gpu=GPUS["h100"], tp=1, utilization=0.92, tokens=8192, seqs=1024):
    return kv_memory(
        MODELS[name],
        gpu,
        Split(tp),
        gpu_memory_utilization=utilization,
        max_num_batched_tokens=tokens,
        max_num_seqs=seqs,
    )


@given(st.sampled_from(sorted(MODELS)), st.integers(1, 65536), st.integers(1, 4096), st.data())
def test_parts_fill_the_budget_and_higher_limits_cost_cache(name, tokens, seqs, data):
    tp = data.draw(st.sampled_from(shard.valid_tps(MODELS[name])))
    base = memory(name, ROOMY, tp, 0.9, tokens, seqs)
    parts = base.weights_gib + base.activation_gib + base.other_gib + base.kv_gib
    assert parts == pytest.approx(1800)
    assert memory(name, ROOMY, tp, 0.9, 2 * tokens, seqs).tokens <= base.tokens
    assert memory(name, ROOMY, tp, 0.9, tokens, 2 * seqs).tokens <= base.tokens


def test_a_72b_model_at_tp_2_loads_with_little_room():
    assert 0 < memory("qwen2.5-72b", tp=2, utilization=0.95).tokens < 3 * 8192


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"name": "llama-3.1-70b"}, "131.4 GiB for weights.*Try TP 2, or TP 1 with --quantization"),
        ({"name": "deepseek-v3", "gpu": GPUS["l40s"], "tp": 8}, "Try TP 8 with --pipeline"),
        ({"name": "deepseek-v3", "utilization": 1, "gpu": TINY}, "Try a GPU with more memory"),
        ({"name": "llama-3.1-8b", "utilization": 0.1}, "higher --gpu-memory-utilization"),
        ({"name": "llama-3.1-8b", "tokens": 2**20}, "lower --max-num-seqs"),
        ({"name": "llama-3.1-8b", "utilization": 1.5}, "--gpu-memory-utilization is 1.5"),
        ({"name": "qwen2.5-7b", "tp": 8}, "28 attention heads"),
    ],
)
def test_refusals_say_what_would_fit(arguments, reason):
    with pytest.raises(InputError, match=reason):
        memory(**arguments)
