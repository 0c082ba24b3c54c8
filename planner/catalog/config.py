"""Reading a model's architecture from its Hugging Face config.json."""

import re
from typing import Any

from planner.catalog.fields import Fields
from planner.catalog.model import Experts, Latent, Model, Window
from planner.errors import InputError

_MOST_LAYERS = 2_000
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")

# Model types whose layout is known. Any other is read like Llama, and the result says so.
_GATED = re.compile(
    r"llama|llama4_text|mistral|mixtral|qwen[23](_moe)?|qwen(2|2_5|3)_vl(_moe)?(_text)?"
    r"|gemma[23]?|gemma[34]_text|deepseek_v[23]|kimi_k2|gpt_oss|granite|phi3|cohere2?|glm4_moe"
)
_UNGATED = ("gpt2", "gpt_bigcode", "gpt_neox", "opt", "phi", "starcoder2", "nemotron")

# Configs omit what equals their family's default.
_TIED = {"tie_word_embeddings": True}
_GEMMA = {**_TIED, "head_dim": 256}
_DEFAULTS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("gpt2", "gpt_bigcode", "opt", "starcoder2", "cohere", "gemma4_text"), _TIED),
    "cohere2": {**_TIED, "sliding_window_pattern": 4},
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
    "linear-attention layers": r"linear_(att|key|num|conv).*|lightning.*|layer_group_size",
    "Mamba (state-space) layers": r"(mamba|ssm).*|hybrid_override_pattern|state_size",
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

    layers = config.count("num_hidden_layers", "n_layer", high=_MOST_LAYERS)
    hidden = config.count("hidden_size", "n_embd")
    heads = config.count("num_attention_heads", "n_head")
    latent = _latent(config)
    kv_heads = _kv_heads(config, heads, "num_key_value_heads")
    head_dim = latent.nope_dim + latent.rope_dim if latent else _head_dim(config, hidden, heads)
    intermediate = config.count(
        *("intermediate_size_mlp", "intermediate_size", "ffn_dim", "n_inner"),
        default=4 * hidden if family.startswith(("gpt2", "gpt_bigcode")) else None,
    )
    positions = _max_positions(config)
    window = None if latent else _window(config, layers, kv_heads, head_dim, positions)
    if config.first("num_global_key_value_heads"):
        kv_heads = _kv_heads(config, heads, "num_global_key_value_heads")
    vision_params = _vision_params(top.section("vision_config"))

    notes = []
    if not (_GATED.fullmatch(family) or family in _UNGATED):
        notes.append(f"Model type {family!r} is unknown, and is taken to be laid out like Llama.")
    if window and config.first("attention_chunk_size"):
        notes.append("Chunked attention is treated as a sliding window of the same length.")
    if top.first("vision_config", "audio_config"):
        notes.append(
            "Only text is modelled. Image and audio encoders are "
            f"taken to weigh {vision_params / 2**29:.1f} GiB and to need no working memory."
        )
    return Model(
        name=name,
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=config.count("global_head_dim", default=head_dim),
        intermediate=intermediate,
        vocab=config.count("vocab_size"),
        max_positions=positions,
        tied_embeddings=config.flag("tie_word_embeddings"),
        experts=_experts(config, layers),
        latent=latent,
        window=window,
        gated=family not in _UNGATED,
        vision_params=vision_params,
        approximations=tuple(notes),
    )


def language_section(top: Fields) -> Fields:
    """Multimodal configs nest the language model."""
    return top.section("text_config", "llm_config", "language_config") or top


def _refuse_unsupported(top: Fields, config: Fields) -> None:
    def refusal(reason: str) -> InputError:
        return InputError(
            f"Cannot model {top.origin}: {reason}. servecast derives memory and step costs only "
            "for decoder-only transformers with full, sliding-window or latent attention."
        )

    layer_types = set(config.items("layer_types", "layers_block_type"))
    signs = sorted(layer_types) + [key for key, value in config.values.items() if value]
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
    if expert_keys and not config.first(*_EXPERT_COUNTS):
        raise refusal(f"its experts are described in an unknown way ({expert_keys[0]})")


def _kv_heads(config: Fields, heads: int, key: str) -> int:
    kv_heads = config.count(key, default=1 if config.flag("multi_query") else heads)
    if heads % kv_heads:
        raise config.wrong(key, f"a divisor of the {heads} attention heads")
    return kv_heads


def _head_dim(config: Fields, hidden: int, heads: int) -> int:
    if not config.first("head_dim") and hidden % heads:
        raise config.wrong("head_dim", f"given, as {heads} heads do not divide the width {hidden}")
    return config.count("head_dim", default=hidden // heads)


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


def _latent(config: Fields) -> Latent | None:
    if not config.count("kv_lora_rank", default=0):
        return None
    return Latent(
        q_rank=config.count("q_lora_rank", default=0) or None,
        kv_rank=config.count("kv_lora_rank"),
        rope_dim=config.count("qk_rope_head_dim"),
        nope_dim=config.count("qk_nope_head_dim"),
        v_dim=config.count("v_head_dim"),
    )


def _window(
    config: Fields, layers: int, kv_heads: int, head_dim: int, positions: int
) -> Window | None:
    tokens = config.count("sliding_window", "attention_chunk_size", default=0, high=100_000_000)
    if not config.flag("use_sliding_window", not config.text("model_type").startswith("qwen")):
        return None
    if kinds := config.items("layer_types"):
        if len(kinds) != layers:
            raise config.wrong("layer_types", f"a list with one entry for each of {layers} layers")
        local = kinds.count("sliding_attention") + kinds.count("chunked_attention")
    elif config.first("attention_chunk_size"):  # Llama 4: layers without RoPE attend to everything
        local = layers - layers // config.count("no_rope_layer_interval", default=4)
    elif config.first("sliding_window_pattern"):
        local = layers - layers // config.count("sliding_window_pattern")
    else:
        local = layers - config.count("max_window_layers", default=0)
    # A window as long as the context changes nothing, unless its layers have their own shape.
    matters = tokens < positions or config.first("global_head_dim")
    return Window(tokens, local, kv_heads, head_dim) if tokens and local > 0 and matters else None


def _experts(config: Fields, layers: int) -> Experts | None:
    count = config.count(*_EXPERT_COUNTS, default=0, high=100_000)
    if not count:
        return None
    top_k = config.count("num_experts_per_tok", "experts_per_token", "top_k_experts", high=count)
    width = config.count("moe_intermediate_size", "intermediate_size")
    shared = config.count("shared_expert_intermediate_size", "shared_intermediate_size", default=0)
    shared = shared or width * config.count("n_shared_experts", "num_shared_experts", default=0)
    if config.text("model_type") in ("gemma4_text", "llama4_text"):  # an MLP beside the experts
        shared = config.count("intermediate_size")

    first = config.count("first_k_dense_replace", "num_dense_layers", default=0, high=layers)
    period = config.count("moe_layer_freq", default=1)  # counts from 0, the other spellings from 1
    step = config.count("decoder_sparse_step", "interleave_moe_layer_step", default=1)
    sparse = {i for i in range(first, layers) if i % period == 0 and (i + 1) % step == 0}
    sparse -= set(config.items("mlp_only_layers", of=int))
    return Experts(count, top_k, width, shared, layers - len(sparse)) if sparse else None


def _vision_params(vision: Fields) -> int:
    """The encoder's transformer layers, which are nearly all of it."""
    layers = vision.count("num_hidden_layers", "vt_num_hidden_layers", "depth", default=0)
    width = vision.count("embed_dim", "hidden_size", "vt_hidden_size", default=0)
    mlp = vision.count("intermediate_size", "vt_intermediate_size", default=0) or 4 * width
    return layers * width * (4 * width + 2 * mlp)
