"""Reading models whose layers keep a state."""

import json
from dataclasses import asdict

import pytest

from planner.catalog import shard
from planner.catalog.memory import GIB, weights_gib
from planner.catalog.model import Model
from planner.catalog.split import Split
from planner.errors import InputError
from planner.files import read_json

DELTA = {
    "model_type": "qwen3_next",
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_conv_kernel_dim": 4,
}
MAMBA = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M*M-",
    "mamba_num_heads": 16,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 2,
    "conv_kernel": 4,
}


@pytest.mark.parametrize(
    ("stem", "billions"),
    [
        ("Qwen3.5-27B", 27),
        ("Qwen--Qwen3.5-397B-A17B", 397),
        ("nvidia--Nemotron-H-56B-Base-8K", 56),
        ("nvidia--NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16", 550),
    ],
)
def test_weights_are_those_in_the_name(published, stem, billions):
    assert weights_gib(published(stem), Split(1)) * GIB / 2e9 == pytest.approx(billions, rel=0.015)


def test_a_checkpoint_can_leave_recurrent_layers_at_16_bits(published):
    model = published("nvidia--Qwen3.5-397B-A17B-NVFP4")
    assert model.unquantized == {"attention", "recurrent", "shared"}


@pytest.mark.parametrize("fields", [DELTA, MAMBA])
def test_tp_must_divide_the_state(configured, fields):
    model = configured(**fields)
    assert (shard.valid_tps(model), model.approximations) == ([1, 2], ())


@pytest.mark.parametrize("stem", ["Qwen--Qwen3.5-35B-A3B", "Nemotron-3-Nano-30B", "DeepSeek-V3"])
def test_a_model_comes_back_from_a_stored_run(published, stem):
    model = published(stem)
    assert read_json(Model, json.dumps(asdict(model)), "the run") == model


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        (DELTA | {"linear_key_head_dim": None}, "has no linear_key_head_dim"),
        (DELTA | {"layer_types": ["linear_attention"] * 4}, "none of its layers has attention"),
        (DELTA | {"layer_types": ["linear_attention"]}, "each of 4 layers"),
        (DELTA | {"model_type": "qwen3_5_text", "mamba_ssm_dtype": "int4"}, "mamba_ssm_dtype"),
        (MAMBA | {"hybrid_override_pattern": "M*"}, "the kind of each layer"),
        (MAMBA | {"hybrid_override_pattern": "M*ME"}, "the kind of each layer"),
        (MAMBA | {"hybrid_override_pattern": "M-M-"}, "none of its layers has attention"),
        (MAMBA | {"model_type": "falcon_h1"}, "unknown Mamba layers"),
    ],
)
def test_refusals_name_the_cause(configured, fields, reason):
    with pytest.raises(InputError, match=reason):
        configured(**fields)
