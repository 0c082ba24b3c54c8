"""The many ways in which configs state one fact, or leave it to their family's default."""

from typing import Any

from planner.catalog.fields import Fields

_TIED = {"tie_word_embeddings": True}
_GEMMA = {**_TIED, "head_dim": 256}
_QWEN_HYBRID = {"attn_output_gate": True, "full_attention_interval": 4}
_DEFAULTS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("gpt2", "gpt_bigcode", "opt", "starcoder2", "cohere", "gemma4_text"), _TIED),
    "cohere2": {**_TIED, "sliding_window_pattern": 4},
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), _QWEN_HYBRID),
    "qwen3_next": {**_QWEN_HYBRID, "num_nextn_predict_layers": 1},
    "gemma": _GEMMA,
    "gemma2": {**_GEMMA, "sliding_window_pattern": 2},
    "gemma3_text": {
        **_GEMMA,
        "sliding_window_pattern": 6,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
    },
}

_STEP = {
    "moe_num_experts": "num_experts",
    "moe_top_k": "num_experts_per_tok",
    "num_attention_groups": "num_key_value_heads",
}


def respelled(top: Fields, config: Fields) -> Fields:
    """The language model's config, complete and in the words that the readers know."""
    family = config.text("model_type")
    spellings = _STEP if family.startswith("step3p") else {}
    tied = {key: top.values[key] for key in _TIED if top.first(key)}
    given = {spellings.get(k, k): value for k, value in config.values.items() if value is not None}
    values = {**_DEFAULTS.get(family, {}), **_as_first_published(config), **tied, **given}
    return Fields(values, config.origin, config.asked)


def _as_first_published(config: Fields) -> dict[str, Any]:
    """Transformers flattens or drops these keys when it saves a model again."""
    family = config.text("model_type")
    if family == "mimo_v2_flash":
        return {"swa_num_key_value_heads": 2 * config.count("num_key_value_heads")}
    if family in ("kimi_linear", "glm5_next_text") and config.first("linear_num_heads"):
        linear = {
            "num_heads": config.count("linear_num_heads"),
            "head_dim": config.count("linear_head_dim"),
            "short_conv_kernel_size": config.count("linear_conv_kernel_dim"),
            "kda_layers": [],  # `layer_types` has them
        }
        return {"linear_attn_config": linear}
    if config.first("index_topk_blocks"):
        kinds = config.items("layer_types")
        sparse = {
            "sparse_attention_freq": [int(kind == "minimax_m3_sparse") for kind in kinds],
            "sparse_num_index_heads": config.count("index_n_heads"),
            "sparse_index_dim": config.count("index_head_dim"),
            "sparse_block_size": config.count("index_block_size"),
            "sparse_topk_blocks": config.count("index_topk_blocks"),
        }
        return {"sparse_attention_config": sparse}
    return {}
