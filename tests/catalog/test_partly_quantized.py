"""Lists of modules in each quantizer's dialect, against weights counted by hand."""

import json
from pathlib import Path

import pytest

from planner.catalog.memory import kv_bytes_per_token, weights_gib
from planner.catalog.models import find_model
from planner.catalog.split import Split

CASE = Path(__file__).parents[1] / "cases" / "experts-only-nvfp4"
# Weights in one of the small Llama's four layers.
QKV, OUT, UP, DOWN = 1024 * 1536, 1024 * 1024, 2 * 1024 * 2816, 1024 * 2816
ATTENTION, MLP = QKV + OUT, UP + DOWN
LAYER = ATTENTION + MLP
# Bytes that each format saves on a weight.
EIGHT, INT4, NVFP4, MXFP4 = 1, 1.5 - 2 / 128, 1.5 - 1 / 16, 1.5 - 1 / 32


def groups(*schemes, **more):
    listed = {
        f"group_{i}": {"weights": {"num_bits": bits, "type": "int"}, "targets": targets}
        for i, (bits, targets) in enumerate(schemes)
    }
    return {"quant_method": "compressed-tensors", "config_groups": listed, **more}


def saved(configured, declared, **shape):
    plain, quantized = configured(**shape), configured(quantization_config=declared, **shape)
    assert kv_bytes_per_token(plain, 1) == kv_bytes_per_token(quantized, 1)
    return (weights_gib(plain, Split(1)) - weights_gib(quantized, Split(1))) * 2**30


def test_gemma_4s_mlp_does_not_contain_its_experts():
    assert 17.4 <= weights_gib(find_model(str(CASE)), Split(1)) <= 17.9


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        (
            {"quant_algo": "NVFP4", "exclude_modules": ["model.layers.0*", "*.self_attn.*"]},
            3 * MLP * NVFP4,
        ),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {
                    "model.layers.1.mlp": {"quant_algo": "NVFP4"},
                    "model.layers.2.self_attn.o_proj": {"quant_algo": "FP8"},
                },
            },
            MLP * NVFP4 + OUT * EIGHT,
        ),
        (groups((8, ["Linear"]), ignore=["re:.*down_proj"]), 4 * (LAYER - DOWN) * EIGHT),
        (groups((8, [r"re:.*layers\.[01]\.mlp\..*"])), 2 * MLP * EIGHT),
        (groups((4, ["Linear"]), (8, ["re:.*self_attn.*"])), 4 * (MLP * INT4 + ATTENTION * EIGHT)),
        (
            {
                "quant_method": "fp8",
                "ignored_layers": [f"model.layers.3.self_attn.{x}_proj" for x in "qkv"],
                "modules_to_not_convert": ["gate", "model.layers.1"],
            },
            (3 * LAYER - QKV) * EIGHT,
        ),
        ({"quant_method": "awq", "modules_to_not_convert": ["layers.0."]}, 3 * LAYER * INT4),
        (
            {"quant_method": "gptq", "dynamic": {"-:.*attn.*": {}, r"+:.*\.0\..*": {"bits": 8}}},
            MLP * (EIGHT + 3 * INT4),
        ),
        (
            {"quant_method": "gptq", "modules_in_block_to_quantize": [["mlp.down_proj"]]},
            4 * DOWN * INT4,
        ),
        (
            {"quant_method": "auto-round", "extra_config": {"model.layers.2.mlp": {"bits": 16}}},
            (4 * LAYER - MLP) * INT4,
        ),
        (
            {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
            4 * MLP * MXFP4,
        ),
    ],
)
def test_each_matrix_has_the_precision_that_the_lists_give_it(configured, declared, expected):
    assert saved(configured, declared) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("family", "entry", "experts_left"),
    [
        ("qwen3_moe", "mlp", True),
        ("qwen3_moe", "mlp.gate", False),
        ("mixtral", "block_sparse_moe", True),
        ("llama4_text", "feed_forward.experts", True),
        ("llama4_text", "re:.*mlp.*", False),  # in Llama 4 only the image encoder has an `mlp`
        ("gemma4_text", "mlp", False),
        ("gemma4_text", "model.layers.*.experts", True),
    ],
)
def test_families_name_their_experts_differently(configured, family, entry, experts_left):
    model = configured(
        model_type=family,
        num_local_experts=4,
        num_experts_per_tok=2,
        quantization_config={"quant_method": "fp8", "ignore": [entry]},
    )
    assert ("experts" in model.unquantized) == experts_left


def test_targets_that_name_nothing_known_are_reported(configured):
    model = configured(quantization_config=groups((4, ["SomeOtherModule"])))
    assert model.quantization == "none"
    assert "quantize no known matrix" in model.approximations[0]


def test_a_config_is_read_in_any_encoding(tmp_path, small_config):
    text = json.dumps(small_config | {"note": "réglé à la main"}, ensure_ascii=False)
    (tmp_path / "config.json").write_text(text, encoding="cp1252")
    assert find_model(str(tmp_path)).layers == 4
