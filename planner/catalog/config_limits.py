"""What a config.json describes that is not modelled: refused if large, and otherwise named."""

import re
from collections.abc import Iterator

from planner.catalog.config_layers import EXPERT_COUNTS
from planner.catalog.config_mixers import has_gated_delta, has_kimi_delta
from planner.catalog.fields import Fields
from planner.errors import InputError

# What cannot be modelled, by the keys and layer types that give it away.
_REFUSED = {
    "unknown linear-attention layers": r"linear_(att|key|num|conv).*|lightning.*|layer_group_size",
    "unknown Mamba layers": r"(mamba|ssm).*|hybrid_override_pattern|state_size",
    "convolution or recurrent layers": r"conv|conv_L_cache|lru_width",
    "shapes that differ by layer": (
        r"block_configs|num_query_heads|num_attention_heads_per_layer"
        r"|swa_(?!(num_(attention|key_value)_heads|(v_)?head_dim|rope_theta)$).*"
        r"|use_double_wide_mlp"
    ),
    "per-layer embeddings": r"hidden_size_per_layer_input|ple_.*",
    "n-gram embeddings": r"ngram_vocab_size.*",
    "unknown sparse attention": r"index(er)?_(topk|budget)|sparse_(.*_)?config|compress_rat.*",
    "layers that share a KV cache": r"num_kv_shared_layers|use_cla",
    "layers that run several times": r"total_ut_steps|num_loops",
    "cross-attention": r"is_encoder_decoder|(add_)?cross_attention(_layers)?",
}
_ATTENTION_TYPES = {"attention", "full_attention", "sliding_attention", "chunked_attention"}

# Parts too small, or too far from the GPU, to refuse a model for.
_LEFT_OUT = {
    "attn_res_block_size": "The time of attention over earlier layers' outputs is left out.",
    "engram_layer_ids": (
        "Engram's lookups and projections are left out. Its tables are taken to be in host "
        "memory, as in vLLM, and may need hundreds of GiB there."
    ),
    "candidate_topk_blocks": "Every indexer is taken to score the whole context.",
}
# Any other key that sounds like a size or a part is named, unless it is known to change neither.
_STRUCTURAL = re.compile(
    r"expert|moe|head|layer|window|rank|dim|size|attn|attention|index|sparse|compress|kv|mlp|ffn"
    r"|gram|conv|hc_|mtp"
)
_HARMLESS = re.compile(
    r".*(norm|eps|bias|drop|theta|rope|rotary|scal|cap(ping)?$|loss|_token_i|_act|multiplier|dtype"
    r"|_group$|^output_|implementation|repeat_ngram|^engram_|^candidate_|^dspark_|^mtp_|_mtp).*"
    r"|(qk_)?head_dim|ep_size|chunk_size(_feed_forward)?|max_window_layers|attn_type_list"
    r"|(num_hash|use_bidirectional|vocab_size_per)_(layers|attention|layer_input)|ignore_index"
    r"|attention_k_eq_v|enable_moe_block|hc_sinkhorn_iters|index_kpool_.*|time_step_rank"
    r"|moe_shared_expert_overlap|full_attention_interval|_?sliding_window(_pattern)?"
    r"|attention_chunk_size|use_head_wise_attn_gate|use_moe|moe_(every_n_layer|layer_offset|layers)"
    r"|index_local_blocks|moe_layer_freq"
    r"|attn_temperature_tuning|attention_softmax_in_fp32|sliding_window_size"
)


def refuse_unsupported(top: Fields, config: Fields) -> None:
    def refusal(reason: str) -> InputError:
        return InputError(
            f"Cannot model {top.origin}: {reason}. servecast derives memory and step costs only "
            "for decoders with full, sliding-window or latent attention, sparse attention as in "
            "DeepSeek, GLM or MiniMax, linear attention as in Qwen or Kimi, or Mamba-2 layers as "
            "in Nemotron-H."
        )

    known = re.compile("|".join(_understood(config)))
    kinds = set(config.items("layer_types", "layers_block_type"))
    layer_types = {kind for kind in kinds if not known.fullmatch(kind)}
    keys = [key for key, value in config.values.items() if value and not known.fullmatch(key)]
    signs = sorted(layer_types) + keys
    if 0 in config.items("attn_type_list", of=int):  # MiniMax
        signs.append("linear_attention")
    for feature, pattern in _REFUSED.items():
        if sign := next((sign for sign in signs if re.fullmatch(pattern, sign)), None):
            raise refusal(f"it has {feature} ({sign})")
    if odd := layer_types - _ATTENTION_TYPES:
        raise refusal(f"it has layers of type {min(odd)!r}")
    classes = top.items("architectures")
    if classes and not re.search("CausalLM|LMHead|ConditionalGeneration|Chat", " ".join(classes)):
        raise refusal(f"{classes[0]} is not a text-generating decoder")
    expert_keys = [sign for sign in signs if re.search("expert|moe_|ffn_config", sign)]
    if expert_keys and not config.first(*EXPERT_COUNTS):
        raise refusal(f"its experts are described in an unknown way ({expert_keys[0]})")


def _understood(config: Fields) -> Iterator[str]:
    """The keys and layer types of those unusual layers that are read."""
    if config.text("model_type") == "nemotron_h":
        yield "(mamba|ssm).*|hybrid_override_pattern|conv_kernel|mlp|moe|linear_attention"
    if has_gated_delta(config):
        yield "linear_(attention|(key|value)_head_dim|num_(key|value)_heads|conv_kernel_dim)"
        yield "mamba_ssm_dtype"
    if has_kimi_delta(config):
        yield "linear_(attention|attn_config|num_heads|conv_kernel_dim)"
    if config.first("o_lora_rank"):
        yield "index_topk|compress_rat(ios|es)|(compressed_sparse|heavily_compressed)_attention"
    elif config.first("kv_lora_rank"):
        yield "index_topk|deepseek_sparse_attention|indexed_attention"
    elif config.section("sparse_attention_config").first("sparse_attention_freq"):
        yield "sparse_attention_config|minimax_m3_sparse"


def left_out(config: Fields) -> Iterator[str]:
    """Sentences about what the layers were read without."""
    yield from (note for key, note in _LEFT_OUT.items() if config.first(key))
    unread = [key for key, value in config.values.items() if value and key not in config.asked]
    if named := [key for key in unread if _STRUCTURAL.search(key) and not _HARMLESS.fullmatch(key)]:
        keys = ", ".join(key[:40] for key in named[:8])
        yield f"These keys of the config are not modelled, and may change memory or time: {keys}."
