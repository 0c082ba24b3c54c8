"""Reading a model's architecture from its Hugging Face config.json."""

import re
from typing import Any

from planner.catalog.config_layers import EXPERT_COUNTS, read_layers, understood
from planner.catalog.fields import Fields
from planner.catalog.mixers import Attention
from planner.catalog.model import Model
from planner.errors import InputError

# Model types whose layout is known. Any other is read like Llama, and the result says so.
_GATED = re.compile(
    r"llama|llama4_text|mistral|mixtral|qwen[23](_moe)?|qwen(2|2_5|3)_vl(_moe)?(_text)?"
    r"|gemma[23]?|gemma[34]_text|deepseek_v[23]|kimi_k2|gpt_oss|granite|phi3|cohere2?|glm4_moe"
    r"|qwen3_next|qwen3_5(_moe)?(_text)?"
)
_UNGATED = ("gpt2", "gpt_bigcode", "gpt_neox", "opt", "phi", "starcoder2", "nemotron", "nemotron_h")

# Configs omit what equals their family's default.
_TIED = {"tie_word_embeddings": True}
_GEMMA = {**_TIED, "head_dim": 256}
_QWEN_HYBRID = {"attn_output_gate": True, "full_attention_interval": 4}
_DEFAULTS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("gpt2", "gpt_bigcode", "opt", "starcoder2", "cohere", "gemma4_text"), _TIED),
    "cohere2": {**_TIED, "sliding_window_pattern": 4},
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), _QWEN_HYBRID),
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

# What cannot be modelled, by the keys and layer types that give it away.
_REFUSED = {
    "unknown linear-attention layers": r"linear_(att|key|num|conv).*|lightning.*|layer_group_size",
    "unknown Mamba layers": r"(mamba|ssm).*|hybrid_override_pattern|state_size",
    "convolution or recurrent layers": r"conv|conv_L_cache|lru_width",
    "shapes that differ by layer": r"block_configs|swa_.*|num_query_heads",
    "per-layer embeddings": r"hidden_size_per_layer_input",
    "sparse attention": r"index_topk|sparse_(attention_)?config",
    "layers that share a KV cache": r"num_kv_shared_layers|use_cla",
    "cross-attention": r"is_encoder_decoder|(add_)?cross_attention(_layers)?",
}


def parse_config(top: Fields, name: str) -> Model:
    """The model at 16 bits."""
    config = language_section(top)
    family = config.text("model_type")
    tied = {key: top.values[key] for key in _TIED if top.first(key)}
    given = {key: value for key, value in config.values.items() if value is not None}
    config = Fields({**_DEFAULTS.get(family, {}), **tied, **given}, config.origin)
    _refuse_unsupported(top, config)

    positions = _max_positions(config)
    nominal, groups = read_layers(config, positions, gated=family not in _UNGATED)
    vision_params = _vision_params(top.section("vision_config"))

    notes = []
    if not (_GATED.fullmatch(family) or family in _UNGATED):
        notes.append(f"Model type {family!r} is unknown, and is taken to be laid out like Llama.")
    windowed = any(isinstance(group.mixer, Attention) and group.mixer.window for group in groups)
    if windowed and config.first("attention_chunk_size"):
        notes.append("Chunked attention is treated as a sliding window of the same length.")
    if top.first("vision_config", "audio_config"):
        notes.append(
            "Only text is modelled. Image and audio encoders are "
            f"taken to weigh {vision_params / 2**29:.1f} GiB and to need no working memory."
        )
    return Model(
        name=name,
        groups=groups,
        hidden=config.count("hidden_size", "n_embd"),
        vocab=config.count("vocab_size"),
        max_positions=positions,
        nominal=nominal,
        tied_embeddings=config.flag("tie_word_embeddings"),
        vision_params=vision_params,
        approximations=tuple(notes),
    ).with_mtp(
        config.count(
            "num_nextn_predict_layers",
            "mtp_num_hidden_layers",
            "num_mtp_modules",
            default=0,
            high=64,
        )
    )


def language_section(top: Fields) -> Fields:
    """Multimodal configs nest the language model."""
    return top.section("text_config", "llm_config", "language_config") or top


def _refuse_unsupported(top: Fields, config: Fields) -> None:
    def refusal(reason: str) -> InputError:
        return InputError(
            f"Cannot model {top.origin}: {reason}. servecast derives memory and step costs only "
            "for decoders with full, sliding-window or latent attention, gated-delta linear "
            "attention as in Qwen3-Next, or Mamba-2 layers as in Nemotron-H."
        )

    kinds = set(config.items("layer_types", "layers_block_type"))
    layer_types = {kind for kind in kinds if not understood(config, kind)}
    keys = [key for key, value in config.values.items() if value and not understood(config, key)]
    signs = sorted(layer_types) + keys
    if 0 in config.items("attn_type_list", of=int):  # MiniMax
        signs.append("linear_attention")
    for feature, pattern in _REFUSED.items():
        if sign := next((sign for sign in signs if re.fullmatch(pattern, sign)), None):
            raise refusal(f"it has {feature} ({sign})")
    if odd := layer_types - {
        "attention",
        "full_attention",
        "sliding_attention",
        "chunked_attention",
    }:
        raise refusal(f"it has layers of type {min(odd)!r}")
    classes = top.items("architectures")
    if classes and not re.search("CausalLM|LMHead|ConditionalGeneration|Chat", " ".join(classes)):
        raise refusal(f"{classes[0]} is not a text-generating decoder")
    expert_keys = [sign for sign in signs if re.search("expert|moe_|ffn_config", sign)]
    if expert_keys and not config.first(*EXPERT_COUNTS):
        raise refusal(f"its experts are described in an unknown way ({expert_keys[0]})")


def _max_positions(config: Fields) -> int:
    """The default --max-model-len. Only the older kinds of RoPE scaling stretch the stated one."""
    keys = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
    positions = config.count("model_max_length", *keys, high=100_000_000)
    rope = config.section("rope_scaling", "rope_parameters")
    if rope.text("rope_type", "type") not in ("linear", "dynamic"):
        return positions
    factor = rope.values.get("factor") or 1
    if type(factor) not in (int, float) or not 1 <= factor <= 1024:
        raise rope.wrong("factor", "a number from 1 to 1,024")
    return positions if "gemma3" in config.text("model_type") else int(positions * factor)


def _vision_params(vision: Fields) -> int:
    """The encoder's transformer layers, which are nearly all of it."""
    layers = vision.count("num_hidden_layers", "vt_num_hidden_layers", "depth", default=0)
    width = vision.count("embed_dim", "hidden_size", "vt_hidden_size", default=0)
    mlp = vision.count("intermediate_size", "vt_intermediate_size", default=0) or 4 * width
    return layers * width * (4 * width + 2 * mlp)
