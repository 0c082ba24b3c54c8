import csv
from dataclasses import replace

import pytest

from planner.catalog import shard
from planner.catalog.flat import FlatExperts, FlatModel
from planner.catalog.memory import kv_bytes_per_token, weights_gib
from planner.catalog.methods import with_precision
from planner.catalog.models import MODELS
from planner.catalog.ops import Gemm, MoeOp
from planner.catalog.split import Split
from planner.engines import deploy
from planner.errors import InputError


def shapes(name, tp):
    return {
        (m.name, m.n, m.k, layers) for m, layers in shard.ops(MODELS[name], Gemm, Split(tp)).items()
    }


def qwen(**changes):
    return replace(FlatModel("qwen", 36, 4096, 32, 8, 128, 12288, 151936, 40960), **changes).model()


def test_dense_matrices():
    assert shapes("llama-3.1-70b", 4) == {
        ("qkv", 2560, 8192, 80),
        ("o", 8192, 2048, 80),
        ("up", 14336, 8192, 80),
        ("down", 8192, 7168, 80),
    }
    assert shard.head(MODELS["llama-3.1-70b"], 4) == Gemm("head", 32064, 8192)


def test_latent_and_expert_matrices():
    assert shapes("deepseek-v3", 8) == {
        ("qkv_a", 2112, 7168, 61),
        ("q_b", 3072, 1536, 61),
        ("kv_b", 4096, 512, 61),
        ("o", 7168, 2048, 61),
        ("up", 4608, 7168, 3),
        ("down", 7168, 2304, 3),
        ("router", 256, 7168, 58),
        ("up", 512, 7168, 58),
        ("down", 7168, 256, 58),
    }


def test_matrices_add_up_to_the_parameter_count(reference_data):
    for row in csv.DictReader((reference_data / "models.csv").read_text().splitlines()):
        model = MODELS[row["model"].lower()]
        count = sum(m.n * m.k for m in shard.ops(model, Gemm, Split()).elements())
        count += model.vocab * model.hidden * (1 if model.tied_embeddings else 2)
        count += sum(
            m.experts * m.expert_weights for m in shard.ops(model, MoeOp, Split()).elements()
        )
        # The rest is norms and biases.
        assert count == pytest.approx(int(row["params_computed"]), rel=4e-4), model.name


def experts(model, tp, expert_parallel):
    found = shard.ops(model, MoeOp, Split(tp, ep=tp if expert_parallel else 1))
    return [(moe.local_experts, moe.intermediate, layers) for moe, layers in found.items()]


def test_experts_are_sliced_or_dealt_out_but_never_copied():
    model = MODELS["qwen3-30b-a3b"]
    assert experts(model, 4, False) == [(128, 192, 48)]
    assert experts(model, 4, True) == [(32, 768, 48)]
    assert weights_gib(model, Split(4, ep=4)) == pytest.approx(56.88 / 4, rel=0.01)
    assert experts(MODELS["qwen3-8b"], 4, False) == []


def test_uneven_experts_size_the_fullest_gpu():
    assert experts(qwen(experts=FlatExperts(60, 4, 1408)), 8, True) == [(8, 1408, 36)]


@pytest.mark.parametrize(
    ("layers", "sizes"),
    [(32, [8, 8, 8, 8]), (61, [15, 15, 16, 15]), (62, [15, 16, 16, 15]), (7, [2, 2, 2, 1])],
)
def test_spare_layers_go_to_the_middle_stages_first(layers, sizes):
    stages = shard.stages(qwen(layers=layers), 4)
    assert [len(stage) for stage in stages] == sizes
    assert [layer for stage in stages for layer in stage] == list(range(layers))


def test_a_stage_needs_a_layer():
    with pytest.raises(InputError, match="cannot fill 4 pipeline stages"):
        shard.stages(qwen(layers=3), 4)


def test_kv_heads_are_copied_once_tp_exceeds_them():
    sizes = [kv_bytes_per_token(MODELS["qwen3-30b-a3b"], tp) for tp in (1, 2, 4, 8)]
    assert sizes == [98_304, 49_152, 24_576, 24_576]


@pytest.mark.parametrize(
    ("model", "tp", "reason"),
    [
        (MODELS["qwen2.5-7b"], 8, "28 attention heads.*Valid TP: 1, 2, 4[.]"),
        (MODELS["llama-3.1-70b"], 3, "64 attention heads"),
        (qwen(heads=40, kv_heads=10, intermediate=12800), 5, "151,936 padded vocabulary"),
        (qwen(heads=24, kv_heads=6), 4, "6 KV heads"),
        (qwen(intermediate=12290), 4, "12,290 MLP features"),
        (with_precision(MODELS["qwen2.5-72b"], "awq", None), 2, "groups of 128"),
        (MODELS["qwen3-8b"], 0, "at least 1"),
    ],
)
def test_tp_that_vllm_refuses(model, tp, reason):
    assert tp not in shard.valid_tps(model)
    with pytest.raises(InputError, match=reason):
        shard.check_split(model, Split(tp))


def test_expert_parallelism_needs_enough_experts():
    shard.check_split(MODELS["mixtral-8x7b"], Split(16))
    with pytest.raises(InputError, match="only 8 experts"):
        shard.check_split(MODELS["mixtral-8x7b"], Split(16, ep=16))
    with pytest.raises(InputError, match="has no experts"):
        deploy({"model": "qwen3-8b", "tp": 2, "enable_expert_parallel": True})
