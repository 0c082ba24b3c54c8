import contextlib
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from planner.catalog import shard
from planner.catalog.memory import kv_bytes_per_token, weights_gib
from planner.catalog.mixers import Attention
from planner.catalog.mlps import Experts, SharedExperts
from planner.catalog.models import MODELS, find_model
from planner.catalog.split import Split
from planner.errors import InputError


def test_built_ins_equal_their_published_configs(reference_data):
    files = (reference_data / "model-configs").rglob("*.json")
    pairs = [(MODELS[file.stem.lower()], file) for file in files if file.stem.lower() in MODELS]
    assert len(pairs) >= 16
    for built_in, file in pairs:
        assert (
            replace(find_model(str(file)), name=built_in.name, source=built_in.source) == built_in
        )


@pytest.mark.parametrize(
    ("stem", "head_dim"),
    [("Qwen3-32B", 128), ("Qwen3-30B-A3B", 128), ("Mistral-Nemo", 128), ("gpt-oss-120b", 64)],
)
def test_stated_head_size_wins_over_the_quotient(published, stem, head_dim):
    model = published(stem)
    assert model.groups[0].mixer.head_dim == head_dim != model.hidden // model.nominal.heads


def test_latent_cache_is_small_and_not_split(published):
    assert [kv_bytes_per_token(published("DeepSeek-V3"), tp) for tp in (1, 8)] == [70_272] * 2
    lite = published("DeepSeek-V2-Lite")
    assert lite.groups[0].mixer.q_rank is None
    assert [kv_bytes_per_token(lite, tp) for tp in (1, 2)] == [31_104] * 2


def test_nested_config_ignores_vision_heads_but_counts_vision_weights(published):
    model = published("Kimi-K2.5")
    assert (model.layers, model.groups[0].mixer.heads) == (61, 64)
    assert model.vision_params == pytest.approx(400e6, rel=0.05)  # MoonViT's published size
    assert "Only text" in model.approximations[0]


def test_tying_stated_only_at_the_top_counts_the_table_once(configured, small_config):
    tied = configured(text_config=small_config, tie_word_embeddings=True)
    assert (
        weights_gib(configured(), Split(1)) - weights_gib(tied, Split(1))
    ) * 2**30 == 32000 * 1024 * 2


def test_gemma_4_gives_full_layers_their_own_heads(published):
    model = published("gemma-4-26B-A4B")
    shapes = [(group.count, group.mixer) for group in model.groups]
    assert shapes == [(25, Attention(16, 8, 256, 1024)), (5, Attention(16, 2, 512))]
    assert model.experts == Experts(128, 8, 704, SharedExperts(2112))
    assert weights_gib(model, Split(1)) * 2**30 / 2 == pytest.approx(26e9, rel=0.02)


@pytest.mark.parametrize(
    ("fields", "layers"),
    [
        ({"model_type": "mistral"}, 4),
        ({"model_type": "gemma2"}, 2),
        ({"sliding_window_pattern": 4}, 3),
        ({"layer_types": ["sliding_attention"] + ["full_attention"] * 3}, 1),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 3}, 1),
        ({"model_type": "qwen2", "use_sliding_window": False}, 0),
        ({"model_type": "qwen2"}, 0),
        ({"sliding_window": 8192}, 0),
        ({"sliding_window": None}, 0),
    ],
)
def test_window_layers(configured, fields, layers):
    model = configured(**{"sliding_window": 512, "head_dim": 128} | fields)
    found = shard.sublayers(model)
    assert found[Attention(8, 2, 128, 512)] == layers
    assert found[Attention(8, 2, 128)] == 4 - layers


@pytest.mark.parametrize(
    ("fields", "expected", "layers"),
    [
        ({"num_local_experts": 8}, Experts(8, 2, 2816), 4),
        ({"num_experts": 8, "moe_intermediate_size": 256}, Experts(8, 2, 256), 4),
        (
            {"n_routed_experts": 8, "n_shared_experts": 2, "first_k_dense_replace": 1},
            Experts(8, 2, 2816, SharedExperts(5632)),
            3,
        ),
        (
            {"num_experts": 8, "shared_expert_intermediate_size": 512},
            Experts(8, 2, 2816, SharedExperts(512)),
            4,
        ),
        (
            {"num_experts": 8, "decoder_sparse_step": 2, "mlp_only_layers": [1]},
            Experts(8, 2, 2816),
            1,
        ),
    ],
)
def test_expert_spellings(configured, fields, expected, layers):
    model = configured(num_experts_per_tok=2, **fields)
    assert (model.experts, model.moe_layers) == (expected, layers)


@pytest.mark.parametrize(("kind", "length"), [("linear", 32768), ("yarn", 8192), ("llama3", 8192)])
def test_rope_scaling_stretches_the_context_as_in_vllm(configured, kind, length):
    assert configured(rope_scaling={"rope_type": kind, "factor": 4.0}).max_positions == length


def test_a_size_that_is_not_read_is_named(configured):
    (note,) = configured(zero_expert_rank=0, gate_lora_rank=64, rms_norm_eps=1e-5).approximations
    assert note.endswith("may change memory or time: gate_lora_rank.")


def test_unknown_model_type_is_flagged(configured):
    assert configured().approximations == ()
    assert "'novel' is unknown" in configured(model_type="novel").approximations[0]


def test_a_published_model_is_refused_by_the_name_of_its_part(published):
    with pytest.raises(InputError, match="differ by layer"):
        published("Nemotron-Super-49B")


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"mamba_d_state": 16}, "Mamba"),
        ({"layer_types": ["mamba", "attention"] * 2}, "Mamba"),
        ({"attn_type_list": [0, 0, 0, 1]}, "linear-attention"),
        ({"layer_types": ["hyena"] * 4}, "'hyena'"),
        ({"index_topk": 2048}, "sparse attention"),
        ({"linear_attn_config": {"num_heads": 4}}, "linear-attention"),
        ({"swa_kv_lora_rank": 64}, "differ by layer"),
        ({"per_layer_config": {"1": {"intermediate_size": 64}}}, "differ by layer"),
        ({"total_ut_steps": 4}, "run several times"),
        ({"num_kv_shared_layers": 2}, "share a KV cache"),
        ({"is_encoder_decoder": True}, "cross-attention"),
        ({"architectures": ["BertForMaskedLM"]}, "not a text-generating decoder"),
        ({"moe_num_experts": 64}, "moe_num_experts"),
        ({"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"hidden_size": -1}, "hidden_size is -1"),
        ({"hidden_size": "1024"}, 'hidden_size is "1024"'),
        ({"vocab_size": True}, "vocab_size is true"),
        ({"vocab_size": None}, "has no vocab_size"),
        ({"intermediate_size": [1, 2, 3, 4]}, "intermediate_size is"),
        ({"num_key_value_heads": 3}, "divisor of the 8"),
        ({"hidden_size": 1025}, "head_dim"),
        ({"tie_word_embeddings": "false"}, "true or false"),
        ({"num_experts": 4, "num_experts_per_tok": 5}, "from 1 to 4"),
        ({"sliding_window": 8, "layer_types": ["sliding_attention"]}, "each of 4 layers"),
        ({"rope_scaling": {"type": "linear", "factor": float("nan")}}, "factor is NaN"),
    ],
)
def test_refusals_name_the_cause(configured, fields, reason):
    with pytest.raises(InputError, match=reason):
        configured(**fields)


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"\xff\xfe\x00", b"[" * 100_000])
def test_files_that_are_no_config(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(InputError, match="JSON"):
        find_model(str(tmp_path))


KEYS = st.sampled_from(
    """num_hidden_layers hidden_size num_attention_heads num_key_value_heads head_dim model_type
    intermediate_size vocab_size max_position_embeddings architectures text_config vision_config
    sliding_window sliding_window_pattern max_window_layers layer_types global_head_dim
    num_experts num_experts_per_tok first_k_dense_replace mlp_only_layers kv_lora_rank
    o_lora_rank compress_ratios hc_mult index_topk indexer_types sparse_attention_config v_head_dim
    linear_attn_config kda_layers swa_head_dim hybrid_layer_pattern moe_layer_freq mlp_layer_types
    num_nextn_predict_layers
    linear_num_value_heads full_attention_interval attn_output_gate moe_latent_size
    rope_scaling quantization_config quant_method bits group_size ignore""".split()  # noqa: SIM905
)
SCALARS = st.sampled_from([None, True, -1, 0, 1, 2, 4, 2.5, 10**30, "", "awq", "fp8", "re:("])
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(KEYS, SCALARS, max_size=3)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(changes=st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_config_is_refused_or_can_be_sized(configured, changes):
    with contextlib.suppress(InputError):
        model = configured(**changes)
        for tp in shard.valid_tps(model):
            assert weights_gib(model, Split(tp)) > 0
            assert kv_bytes_per_token(model, tp) > 0
