"""Published configs, against the sizes that their makers and vLLM's cache specs state."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from calibration.harness.layout import check_supported
from calibration.steps.importers import read_architecture
from planner.catalog import shard
from planner.catalog.cache import cache_layout, request_cache
from planner.catalog.checkpoints import CHECKPOINTS
from planner.catalog.digest import digest
from planner.catalog.drafter import drafter
from planner.catalog.methods import with_precision
from planner.catalog.models import MODELS, find_model
from planner.catalog.ops import Gemm, HyperConnectionOp, IndexerOp, MoeOp, Op
from planner.catalog.precision import NVFP4, SIXTEEN_BIT, Precision
from planner.catalog.split import Split
from planner.errors import InputError

BLOCK_FP8 = Precision("fp8", 128)


def layer_bytes(model):
    return sum(op.weight_bytes * count for op, count in shard.ops(model, Op, Split()).items())


def precisions(model):
    ops = shard.ops(model, Gemm | MoeOp, Split())
    return {getattr(op, "name", "routed"): op.precision for op in ops}


def test_every_current_config_is_read_whole_and_can_be_stored(reference_data):
    files = set(reference_data.glob("model-configs/current/*.json"))
    files -= set(reference_data.glob("model-configs/current/*.hf_quant_config.json"))
    assert len(files) > 50
    for file in files:
        model = find_model(str(file))
        assert not [note for note in model.approximations if "unknown" in note or "keys" in note]
        assert read_architecture(json.loads(json.dumps(asdict(model))), "a run") == model


# Built-ins whose config is published under another name.
TWINS = {
    "deepseek-r1-0528": "deepseek-ai--DeepSeek-R1",
    "deepseek-r1-nvfp4": "nvidia--DeepSeek-V3.1-NVFP4",
    "deepseek-v3.1": "DeepSeek-V3",
    "kimi-k2.5": "Kimi-K2.5",
    "qwen3-next-80b-a3b": "Qwen--Qwen3-Next-80B-A3B",
    "qwen3.5-27b": "Qwen3.5-27B",
    "gemma-4-26b-a4b": "gemma-4-26B-A4B",
    "nemotron-3-nano-30b-a3b": "Nemotron-3-Nano-30B",
}
# Those for which only a quantized checkpoint's is.
QUANTIZED_TWINS = {
    "gemma-4-31b": "nvidia--Gemma-4-31B-IT-NVFP4",
    "nemotron-3-super-120b-a12b": "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8",
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_built_in_equals_its_published_config(published, name):
    built_in = MODELS[name]
    read = published((TWINS | QUANTIZED_TWINS).get(name, built_in.source.replace("/", "--")))
    if name in QUANTIZED_TWINS:
        read = replace(read.quantized(SIXTEEN_BIT), kv_cache_dtype="auto")
    assert replace(read, name=name, source=built_in.source) == built_in


def test_the_count_of_active_parameters_may_be_left_out():
    assert find_model("Qwen3-Next-80B") == MODELS["qwen3-next-80b-a3b"]
    assert find_model("qwen3.5-397b-nvfp4") == MODELS["qwen3.5-397b-a17b-nvfp4"]


def test_asking_for_another_precision_names_its_checkpoint():
    with pytest.raises(InputError, match=r"deepseek-r1-nvfp4 \(nvidia/DeepSeek-R1"):
        with_precision(MODELS["deepseek-r1"], "nvfp4", None)
    with pytest.raises(InputError, match="a checkpoint in nvfp4"):
        with_precision(MODELS["kimi-k2"], "modelopt_fp4", None)
    assert "glm-5-nvfp4" in with_precision(MODELS["glm-5"], "nvfp4", None).approximations[-1]


@pytest.mark.parametrize(
    ("stem", "billions"),
    [
        ("deepseek-ai--DeepSeek-V3.2", 671),
        ("deepseek-ai--DeepSeek-V4-Flash", 284),
        ("deepseek-ai--DeepSeek-V4-Pro", 1600),
        ("zai-org--GLM-5", 744),
        ("moonshotai--Kimi-K3", 2800),
        ("MiniMaxAI--MiniMax-M2.5", 229),
        ("XiaomiMiMo--MiMo-V2-Flash", 309),
        ("stepfun-ai--Step-3.7-Flash", 196),
        ("nvidia--NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16", 550),
        ("Qwen--Qwen3.5-397B-A17B", 397),
    ],
)
def test_parameters_are_as_advertised(published, stem, billions):
    model = published(stem).quantized(SIXTEEN_BIT)
    parameters = layer_bytes(model) / 2 + 2 * model.vocab * model.hidden
    assert parameters == pytest.approx(billions * 1e9, rel=0.02)


@pytest.mark.parametrize(
    ("stem", "cache", "tp", "block", "token_bytes"),
    [
        ("deepseek-ai--DeepSeek-V3.2", "auto", 8, 64, 61 * (1152 + 132)),
        ("deepseek-ai--DeepSeek-V3.2", "fp8", 8, 64, 61 * (656 + 132)),
        ("zai-org--GLM-5.2", "fp8", 8, 64, 78 * 656 + 21 * 132),
        ("deepseek-ai--DeepSeek-V4-Flash", "auto", 4, 256, 21 * (584 + 132) / 4 + 20 * 584 / 128),
        ("deepseek-ai--DeepSeek-V4.1-Flash", "auto", 4, 256, (3 / 2 + 1) * (584 + 132)),
        ("MiniMaxAI--MiniMax-M3", "fp8", 8, 128, 60 * 256 + 57 * 256),
    ],
)
def test_sparse_models_cache_their_index_keys(published, stem, cache, tp, block, token_bytes):
    layout = cache_layout(with_precision(published(stem), None, cache), tp, 16)
    assert (layout.block_size, layout.block_bytes) == (block, block * token_bytes)


def test_compressed_attention_holds_its_windows_and_compressors_beside_its_entries(published):
    layout = cache_layout(published("deepseek-ai--DeepSeek-V4-Flash"), 1, 16)
    least = 43 * 128 * 584 + 21 * 8 * 4 * (2048 + 512) + 20 * 128 * 4 * 1024
    assert least < layout.buffer_blocks * layout.block_bytes < 1.25 * least


def test_kimi_delta_layers_hold_a_32_bit_state(published):
    cache = request_cache(published("moonshotai--Kimi-K3"), 8)
    assert cache.state_bytes == 69 * (12 * 128 * 128 * 4 + 3 * 12 * 128 * 3 * 2)
    assert cache.full_token_bytes == 24 * 1152


def test_windowed_layers_may_have_their_own_heads_and_narrower_values(published):
    cache = request_cache(published("XiaomiMiMo--MiMo-V2-Flash"), 1)
    assert (cache.full_token_bytes, cache.window_token_bytes) == (9 * 4 * 640, 39 * 8 * 640)


def gemma_saved_again(config):
    own = {"head_dim": config.pop("global_head_dim")}
    own["num_key_value_heads"] = config.pop("num_global_key_value_heads")
    config["per_layer_config"] = {f"{layer:02}": own for layer in range(5, 30, 6)}


def minimax_saved_again(config):
    config |= {"index_n_heads": 4, "index_head_dim": 128, "index_block_size": 128}
    config["layer_types"] = ["full_attention"] * 3 + ["minimax_m3_sparse"] * 57
    config["index_topk_blocks"] = config.pop("sparse_attention_config")["sparse_topk_blocks"]


def v4_saved_again(config):
    kinds = {0: "sliding", 4: "compressed_sparse", 128: "heavily_compressed"}
    config["layer_types"] = [f"{kinds[ratio]}_attention" for ratio in config.pop("compress_ratios")]
    config["compress_rates"] = {f"{kinds[ratio]}_attention": ratio for ratio in (4, 128)}


@pytest.mark.parametrize(
    ("stem", "change"),
    [
        ("gemma-4-26B-A4B", gemma_saved_again),
        ("MiniMaxAI--MiniMax-M3", minimax_saved_again),
        ("deepseek-ai--DeepSeek-V4-Flash", v4_saved_again),
        ("nvidia--GLM-5.3-Flash-NVFP4", lambda config: config.pop("linear_attn_config")),
        ("XiaomiMiMo--MiMo-V2-Flash", lambda config: config.pop("swa_num_key_value_heads")),
        ("zai-org--GLM-5", lambda config: config.update(layer_types=["indexed_attention"] * 78)),
    ],
)
def test_a_config_that_transformers_saved_again_is_the_same_model(
    published, tmp_path, stem, change
):
    model = published(stem)
    config = json.loads(Path(model.source).read_text())
    change(config.get("text_config", config))
    (tmp_path / "config.json").write_text(json.dumps(config))
    again = find_model(str(tmp_path))
    assert (again.groups, again.approximations) == (model.groups, model.approximations)


def test_steps_own_spellings(configured):
    model = configured(
        **{"model_type": "step3p5", "num_key_value_heads": None, "num_attention_groups": 4},
        **{"moe_num_experts": 8, "moe_top_k": 2, "moe_layers_enum": "2,3", "sliding_window": 64},
        layer_types=["full_attention"] + ["sliding_attention"] * 4,
        attention_other_setting={"num_attention_heads": 12, "num_attention_groups": 4},
        num_nextn_predict_layers=1,
    )
    shapes = [(g.layers, g.mixer.heads, g.mixer.kv_heads, g.mlp.PART) for g in model.groups]
    assert shapes == [((0,), 8, 4, "mlp"), ((1,), 12, 4, "mlp"), ((2, 3), 12, 4, "experts")]
    assert not model.approximations


@pytest.mark.parametrize(
    ("stem", "expected"),
    [
        ("deepseek-ai--DeepSeek-V4-Flash", {"routed": Precision("mxfp4"), "o": BLOCK_FP8}),
        ("nvidia--DeepSeek-V4-Flash-NVFP4", {"routed": NVFP4, "o": BLOCK_FP8, "up": BLOCK_FP8}),
        ("sgl-project--DeepSeek-V4-Flash-FP8", {"routed": BLOCK_FP8}),
        ("nvidia--DeepSeek-V3.2-NVFP4", {"o": NVFP4, "q_b": SIXTEEN_BIT, "index_q": SIXTEEN_BIT}),
        ("zai-org--GLM-5.3-Flash", {"in_proj": SIXTEEN_BIT, "q_b": BLOCK_FP8}),
        ("moonshotai--Kimi-K3", {"routed": Precision("mxfp4", 32), "to_latent": SIXTEEN_BIT}),
        (
            "nvidia--Qwen3.6-27B-NVFP4",
            {"qkv": Precision("fp8"), "up": Precision("nvfp4", 16, True)},
        ),
    ],
)
def test_precision_by_part(published, stem, expected):
    assert expected.items() <= precisions(published(stem)).items()


def test_operations_and_window_of_sparse_models(published):
    glm, v4 = published("zai-org--GLM-5.2"), published("deepseek-ai--DeepSeek-V4-Pro")
    assert shard.ops(glm, IndexerOp, Split(8)) == {IndexerOp(32, 128, 2048, 132): 21}
    assert shard.ops(v4, HyperConnectionOp, Split(8)) == {HyperConnectionOp(4, 7168): 2 * 61}
    others = MODELS["gpt-oss-20b"], MODELS["deepseek-v3"]
    assert list(map(shard.work_window, (glm, v4, *others))) == [2048, 4 * 1024, 128, 0]


def test_a_sparse_model_is_not_taken_for_its_dense_twin(published):
    stems = "deepseek-ai--DeepSeek-R1", "deepseek-ai--DeepSeek-V3.2", "zai-org--GLM-5"
    assert len({digest(published(stem)) for stem in (*stems, "zai-org--GLM-5.2")}) == 4


@pytest.mark.parametrize(
    ("stem", "split", "problem"),
    [
        ("deepseek-ai--DeepSeek-R1", Split(16), None),
        ("deepseek-ai--DeepSeek-R1", Split(1, dp=32, ep=32), None),
        ("deepseek-ai--DeepSeek-R1", Split(32), "quantization groups"),
        ("deepseek-ai--DeepSeek-V4-Pro", Split(16, ep=16), "quantization groups"),
        ("deepseek-ai--DeepSeek-V4-Flash", Split(16, ep=16), "8 groups"),
        ("moonshotai--Kimi-K3", Split(16), None),
        ("deepseek-ai--DeepSeek-V4.1-Flash", Split(pp=2), None),
        ("deepseek-ai--DeepSeek-V4.1-Flash", Split(pp=4), "layer 10"),
    ],
)
def test_layouts_beyond_one_node(published, stem, split, problem):
    found = shard.split_problem(published(stem), split)
    assert problem in found if problem else found is None


def test_an_mtp_layer_has_its_published_size_and_its_own_precision(published):
    # DeepSeek gives 11.5 billion parameters, without the shared embeddings and head.
    wide = drafter(published("nvidia--DeepSeek-V3.1-NVFP4"), "mtp")
    assert layer_bytes(wide) / 2 == pytest.approx(11.5e9, rel=0.02)
    assert layer_bytes(drafter(MODELS["deepseek-v3"], "mtp")) == pytest.approx(11.6e9, rel=0.02)


def test_other_drafters():
    llama = MODELS["llama-3.1-8b"]
    assert drafter(llama, "ngram") is None
    head = drafter(with_precision(llama, "fp8", None), "eagle")
    # EAGLE-3's head for this model is a file of 850 MB.
    weights = layer_bytes(head) + shard.head(head, 1).weight_bytes
    assert weights == pytest.approx(850e6, rel=0.05)
    with pytest.raises(InputError, match="no multi-token prediction"):
        drafter(llama, "mtp")


@pytest.mark.parametrize(
    ("stem", "part"),
    [
        ("MiniMaxAI--MiniMax-M3", "sparse attention"),
        ("XiaomiMiMo--MiMo-V2-Flash", "keys and values differ"),
        ("deepseek-ai--DeepSeek-V4-Flash", "compressed attention"),
        ("moonshotai--Kimi-K3", "Kimi delta"),
    ],
)
def test_the_harness_refuses_by_name(published, stem, part):
    with pytest.raises(InputError, match=part):
        check_supported(published(stem), 1)
