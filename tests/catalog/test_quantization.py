import json

import pytest

from planner.catalog.memory import kv_bytes_per_token, weights_gib
from planner.catalog.methods import with_precision
from planner.catalog.models import MODELS, find_model
from planner.catalog.precision import Precision
from planner.catalog.split import Split
from planner.errors import InputError

LLAMA = MODELS["llama-3.1-8b"]


def compressed(bits, kind, group=None, activations=True, **more):
    weights = {"num_bits": bits, "type": kind, "group_size": group}
    scheme = {"weights": weights, "input_activations": weights if activations else None}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": scheme}, **more}


@pytest.mark.parametrize(
    ("stem", "weights", "cache", "unquantized"),
    [
        ("Qwen3-32B", "none", "auto", ()),
        ("Qwen3-32B-FP8", "fp8", "auto", ()),
        ("DeepSeek-V3", "fp8", "auto", ()),
        ("Llama-3.1-70B-FP8-nvidia", "fp8", "fp8", ()),
        ("gpt-oss-120b", "mxfp4", "auto", ("attention",)),
        ("Kimi-K2.5", "int4", "auto", ("attention", "mlp", "shared")),
    ],
)
def test_published_precision(published, stem, weights, cache, unquantized):
    model = published(stem)
    assert (model.quantization, model.kv_cache_dtype) == (weights, cache)
    assert model.unquantized == set(unquantized)


def test_partly_quantized_weights_match_the_log(published):
    assert weights_gib(published("gpt-oss-120b"), Split(1)) == pytest.approx(64.38, abs=0.5)


@pytest.mark.parametrize(
    ("declared", "weights", "group", "caveat"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 64}, "int4", 64, None),
        ({"quant_method": "gptq", "bits": 4, "group_size": -1}, "int4", 0, None),
        ({"quant_method": "gptq", "bits": 8}, "int8", 0, "16-bit activations"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4", 16, None),
        (compressed(8, "float"), "fp8", 0, None),
        (compressed(8, "int"), "int8", 0, None),
        (compressed(8, "int", activations=False), "int8", 0, "16-bit activations"),
        (compressed(4, "int", 32, activations=False), "int4", 32, None),
        (compressed(8, "float", ignore=["lm_head", "mlp.gate", "re:vision.*"]), "fp8", 0, None),
    ],
)
def test_dialects(configured, declared, weights, group, caveat):
    model = configured(quantization_config=declared)
    assert model.quantization == weights
    assert {part.precision for part in model.parts} == {Precision(weights, group)}
    assert [caveat in note for note in model.approximations] == ([True] if caveat else [])


def test_checkpoint_can_ask_for_an_fp8_cache(configured):
    declared = compressed(8, "float", kv_cache_scheme={"num_bits": 8, "type": "float"})
    model = configured(quantization_config=declared)
    assert with_precision(model, None, "auto").kv_cache_dtype == "fp8"
    assert with_precision(model, None, "bfloat16").kv_cache_dtype == "auto"


def test_quantization_file_in_the_folder(tmp_path, small_config):
    (tmp_path / "config.json").write_text(json.dumps(small_config))
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    model = find_model(str(tmp_path))
    assert (model.quantization, model.kv_cache_dtype) == ("fp8", "auto")


def test_quantized_name_without_a_declaration_is_flagged(tmp_path, small_config):
    (path := tmp_path / "mine-FP8.json").write_text(json.dumps(small_config))
    assert "declares no quantization" in find_model(str(path)).approximations[0]


@pytest.mark.parametrize(
    ("declared", "reason"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "gptq", "bits": 3}, "3-bit gptq"),
        ({"group_size": 64, "bits": 4}, "unnamed method"),
        (compressed(2, "int"), "2-bit"),
        (compressed(8, "int", ignore=["re:("]), "valid patterns"),
    ],
)
def test_other_formats_are_refused(configured, declared, reason):
    with pytest.raises(InputError, match=reason):
        configured(quantization_config=declared)


def test_weight_and_cache_precision_are_separate():
    weights, cache = with_precision(LLAMA, "fp8", None), with_precision(LLAMA, None, "fp8_e4m3")
    assert kv_bytes_per_token(weights, 1) == 2 * kv_bytes_per_token(cache, 1) == 131_072
    assert (
        weights_gib(weights, Split(1))
        < weights_gib(cache, Split(1))
        == weights_gib(LLAMA, Split(1))
    )
    assert weights.approximations == ()


@pytest.mark.parametrize("method", ["awq", "awq_marlin", "gptq", "GPTQ_Marlin"])
def test_four_bits_on_a_16_bit_model_say_that_a_checkpoint_is_needed(method):
    model = with_precision(LLAMA, method, None)
    assert model.quantization == "int4"
    assert "checkpoint" in model.approximations[0]


@pytest.mark.parametrize("method", [None, "mxfp4", "fp4", "compressed-tensors"])
def test_restating_the_checkpoints_precision_changes_nothing(method):
    assert with_precision(MODELS["gpt-oss-120b"], method, "auto") == MODELS["gpt-oss-120b"]


@pytest.mark.parametrize(
    ("name", "weights", "cache", "reason"),
    [
        ("deepseek-v3", "awq", None, "already quantized to fp8"),
        ("qwen3-8b", "compressed-tensors", None, "names a file format"),
        ("qwen3-8b", "fp88", None, "Did you mean 'fp8'"),
        ("qwen3-8b", None, "int4", "Unknown --kv-cache-dtype"),
    ],
)
def test_bad_precision_options(name, weights, cache, reason):
    with pytest.raises(InputError, match=reason):
        with_precision(MODELS[name], weights, cache)
