import csv
from dataclasses import replace

import pytest

from planner.catalog import shard
from planner.catalog.memory import kv_bytes_per_token, weights_gib, with_precision
from planner.catalog.model import Experts
from planner.catalog.models import MODELS
from planner.errors import InputError


def shapes(name, tp):
    return {m.name: (m.n, m.k, m.layers) for m in shard.linears(MODELS[name], tp)}


def test_dense_matrices():
    assert shapes("llama-3.1-70b", 4) == {
        "qkv": (2560, 8192, 80),
        "o": (8192, 2048, 80),
        "gate_up": (14336, 8192, 80),
        "down": (8192, 7168, 80),
    }
    assert shard.head(MODELS["llama-3.1-70b"], 4) == shard.Linear("head", 32064, 8192, 1, "none")


def test_latent_and_expert_matrices():
    assert shapes("deepseek-v3", 8) == {
        "qkv_a": (2112, 7168, 61),
        "q_b": (3072, 1536, 61),
        "kv_b": (4096, 512, 61),
        "o": (7168, 2048, 61),
        "gate_up": (4608, 7168, 3),
        "down": (7168, 2304, 3),
        "router": (256, 7168, 58),
        "shared_gate_up": (512, 7168, 58),
        "shared_down": (7168, 256, 58),
    }


def test_matrices_add_up_to_the_parameter_count(reference_data):
    for row in csv.DictReader((reference_data / "models.csv").read_text().splitlines()):
        model = MODELS[row["model"].lower()]
        count = sum(m.n * m.k * m.layers for m in shard.linears(model, 1))
        count += model.vocab * model.hidden * (1 if model.tied_embeddings else 2)
        if moe := shard.experts(model, 1):
            count += 3 * moe.count * moe.intermediate * model.hidden * moe.layers
        # The rest is norms and biases.
        assert count == pytest.approx(int(row["params_computed"]), rel=4e-4), model.name


def test_experts_are_sliced_or_dealt_out_but_never_copied():
    model = MODELS["qwen3-30b-a3b"]
    assert shard.experts(model, 4, False) == shard.ExpertShard(128, 192, 48, "none")
    assert shard.experts(model, 4, True) == shard.ExpertShard(32, 768, 48, "none")
    assert weights_gib(model, 4, True) == pytest.approx(56.88 / 4, rel=0.01)
    assert shard.experts(MODELS["qwen3-8b"], 4, False) is None


def test_uneven_experts_size_the_fullest_gpu():
    model = replace(MODELS["qwen3-30b-a3b"], experts=Experts(60, 4, 1408))
    assert shard.experts(model, 8, True).count == 8


def test_kv_heads_are_copied_once_tp_exceeds_them():
    sizes = [kv_bytes_per_token(MODELS["qwen3-30b-a3b"], tp) for tp in (1, 2, 4, 8)]
    assert sizes == [98_304, 49_152, 24_576, 24_576]


@pytest.mark.parametrize(
    ("model", "tp", "reason"),
    [
        (MODELS["qwen2.5-7b"], 8, "28 attention heads.*Valid TP: 1, 2, 4[.]"),
        (MODELS["llama-3.1-70b"], 3, "64 attention heads"),
        (MODELS["qwen3-14b"], 5, "151,936 padded vocabulary"),
        (replace(MODELS["qwen3-8b"], heads=24, kv_heads=6), 4, "6 KV heads"),
        (replace(MODELS["qwen3-8b"], intermediate=12290), 4, "12,290 MLP features"),
        (with_precision(MODELS["qwen2.5-72b"], "awq", None), 2, "groups of 128"),
        (MODELS["qwen3-8b"], 0, "at least 1"),
    ],
)
def test_tp_that_vllm_refuses(model, tp, reason):
    assert tp not in shard.valid_tps(model)
    with pytest.raises(InputError, match=reason):
        shard.check_tp(model, tp)


def test_expert_parallelism_needs_enough_experts():
    shard.check_tp(MODELS["mixtral-8x7b"], 16)
    with pytest.raises(InputError, match="only 8 experts"):
        shard.check_tp(MODELS["mixtral-8x7b"], 16, expert_parallel=True)
    with pytest.raises(InputError, match="has no experts"):
        shard.check_tp(MODELS["qwen3-8b"], 2, expert_parallel=True)
