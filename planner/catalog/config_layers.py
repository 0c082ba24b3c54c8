"""Reading each layer's mixer and MLP from a config.json."""

import re
from dataclasses import replace

from planner.catalog.fields import Fields
from planner.catalog.mixers import Attention, GatedDelta, LatentAttention, Mamba2, Mixer
from planner.catalog.mlps import DenseMlp, Experts, SharedExperts
from planner.catalog.model import Halves, LayerGroup, Nominal, grouped
from planner.errors import InputError

EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
MOST_LAYERS = 2_000
_NEMOTRON_LETTERS = {"mamba": "M", "attention": "*", "mlp": "-", "moe": "E"}
_STATE_BYTES = {"auto": 2, "bfloat16": 2, "float16": 2, "float32": 4}


def read_layers(
    config: Fields, positions: int, *, gated: bool
) -> tuple[Nominal, tuple[LayerGroup, ...]]:
    hidden = config.count("hidden_size", "n_embd")
    heads = config.count("num_attention_heads", "n_head")
    kv_heads = _kv_heads(config, heads, "num_key_value_heads")
    latent = _latent(config, heads)
    head_dim = latent.nope_dim + latent.rope_dim if latent else _head_dim(config, hidden, heads)
    local = Attention(heads, kv_heads, head_dim, output_gate=config.flag("attn_output_gate"))
    if config.first("num_global_key_value_heads"):
        kv_heads = _kv_heads(config, heads, "num_global_key_value_heads")
    head_dim = config.count("global_head_dim", default=head_dim)
    full = replace(local, kv_heads=kv_heads, head_dim=head_dim)
    dense, experts = DenseMlp(_intermediate(config, hidden), gated), _experts(config, gated)

    if _is_nemotron_h(config):
        layers = _nemotron_h_layers(config, full, dense, experts)
    else:
        count = config.count("num_hidden_layers", "n_layer", high=MOST_LAYERS)
        mixers: list[Mixer] = [latent or full] * count
        if not latent:
            window, places = _window(config, count, positions)
            for place in places:
                mixers[place] = replace(local, window=window)
        for place in _gated_delta_layers(config, count):
            mixers[place] = _gated_delta(config)
        routed = _routed_layers(config, count) if experts else set()
        layers = [(mixer, experts if i in routed else dense) for i, mixer in enumerate(mixers)]
    if not any(isinstance(mixer, Attention | LatentAttention) for mixer, _ in layers):
        raise InputError(
            f"Cannot model {config.origin}: none of its layers has attention, so its cache is not "
            "held in blocks of tokens. Give a model with at least one attention layer."
        )
    return Nominal(heads, kv_heads, head_dim, dense.intermediate), grouped(layers)


def understood(config: Fields, sign: str) -> bool:
    """Whether a key or a layer type describes recurrent layers that are read here."""
    if _is_nemotron_h(config):
        known = "(mamba|ssm).*|hybrid_override_pattern|conv_kernel|mlp|moe"
    elif _has_gated_delta(config):
        known = "linear_(attention|(key|value)_head_dim|num_(key|value)_heads|conv_kernel_dim)"
        known += "|mamba_ssm_dtype"
    else:
        return False
    return bool(re.fullmatch(known, sign))


def _kv_heads(config: Fields, heads: int, key: str) -> int:
    kv_heads = config.count(key, default=1 if config.flag("multi_query") else heads)
    if heads % kv_heads:
        raise config.wrong(key, f"a divisor of the {heads} attention heads")
    return kv_heads


def _head_dim(config: Fields, hidden: int, heads: int) -> int:
    if not config.first("head_dim") and hidden % heads:
        raise config.wrong("head_dim", f"given, as {heads} heads do not divide the width {hidden}")
    return config.count("head_dim", default=hidden // heads)


def _intermediate(config: Fields, hidden: int) -> int:
    keys = ["intermediate_size_mlp", "intermediate_size", "ffn_dim", "n_inner"]
    if config.text("model_type").startswith(("gpt2", "gpt_bigcode")):
        return config.count(*keys, default=4 * hidden)
    if config.text("model_type").startswith("qwen3_5_moe"):  # it has no dense layers
        keys.append("moe_intermediate_size")
    return config.count(*keys)


def _latent(config: Fields, heads: int) -> LatentAttention | None:
    if not config.count("kv_lora_rank", default=0):
        return None
    return LatentAttention(
        heads,
        q_rank=config.count("q_lora_rank", default=0) or None,
        kv_rank=config.count("kv_lora_rank"),
        rope_dim=config.count("qk_rope_head_dim"),
        nope_dim=config.count("qk_nope_head_dim"),
        v_dim=config.count("v_head_dim"),
    )


def _listed(config: Fields, layers: int, *wanted: str) -> list[int]:
    kinds = config.items("layer_types")
    if len(kinds) != layers:
        raise config.wrong("layer_types", f"a list with one entry for each of {layers} layers")
    return [place for place, kind in enumerate(kinds) if kind in wanted]


def _all_but_every(period: int, layers: int) -> list[int]:
    return [place for place in range(layers) if (place + 1) % period]


def _window(config: Fields, layers: int, positions: int) -> tuple[int, list[int]]:
    """The sliding window's length, and the layers that have it."""
    tokens = config.count("sliding_window", "attention_chunk_size", default=0, high=100_000_000)
    if not config.flag("use_sliding_window", not config.text("model_type").startswith("qwen")):
        return 0, []
    if config.items("layer_types"):
        places = _listed(config, layers, "sliding_attention", "chunked_attention")
    elif config.first("attention_chunk_size"):  # Llama 4: layers without RoPE attend to everything
        places = _all_but_every(config.count("no_rope_layer_interval", default=4), layers)
    elif config.first("sliding_window_pattern"):
        places = _all_but_every(config.count("sliding_window_pattern"), layers)
    else:
        places = list(range(config.count("max_window_layers", default=0), layers))
    # A window as long as the context changes nothing, unless its layers have their own shape.
    matters = tokens < positions or config.first("global_head_dim")
    return (tokens, places) if tokens and matters else (0, [])


def _has_gated_delta(config: Fields) -> bool:
    placed = config.items("layer_types") or config.first("full_attention_interval")
    return bool(placed and config.first("linear_num_value_heads"))


def _gated_delta_layers(config: Fields, layers: int) -> list[int]:
    if not _has_gated_delta(config):
        return []
    if config.items("layer_types"):
        return _listed(config, layers, "linear_attention")
    return _all_but_every(config.count("full_attention_interval"), layers)


def _gated_delta(config: Fields) -> GatedDelta:
    # vLLM reads the state's type from the config of Qwen3.5, and not from that of Qwen3-Next.
    stated = config.text("model_type") != "qwen3_next"
    return GatedDelta(
        key_heads=config.count("linear_num_key_heads"),
        value_heads=config.count("linear_num_value_heads"),
        key_dim=config.count("linear_key_head_dim"),
        value_dim=config.count("linear_value_head_dim"),
        conv_kernel=config.count("linear_conv_kernel_dim"),
        state_element_bytes=_state_bytes(config, "mamba_ssm_dtype", "auto") if stated else 2,
    )


def _state_bytes(config: Fields, key: str, default: str) -> int:
    dtype = config.text(key) or default
    if dtype not in _STATE_BYTES:
        raise config.wrong(key, f"one of {', '.join(_STATE_BYTES)}")
    return _STATE_BYTES[dtype]


def _is_nemotron_h(config: Fields) -> bool:
    return config.text("model_type") == "nemotron_h"


def _nemotron_h_layers(
    config: Fields, attention: Attention, dense: DenseMlp, experts: Experts | None
) -> list[Halves]:
    """Each layer is a mixer or an MLP, and a letter of the pattern says which."""
    mamba = Mamba2(
        heads=config.count("mamba_num_heads"),
        head_dim=config.count("mamba_head_dim"),
        state_size=config.count("ssm_state_size"),
        groups=config.count("n_groups", "mamba_n_groups"),
        conv_kernel=config.count("conv_kernel", "mamba_d_conv"),
        state_element_bytes=_state_bytes(config, "mamba_ssm_cache_dtype", "float32"),
    )
    kinds: dict[str, Halves] = {"M": (mamba, None), "*": (attention, None), "-": (None, dense)}
    if experts:
        kinds["E"] = None, experts
    key = config.first("layers_block_type") or "hybrid_override_pattern"
    listed = [_NEMOTRON_LETTERS.get(kind, "?") for kind in config.items("layers_block_type")]
    pattern = "".join(listed) or config.text("hybrid_override_pattern")
    layers = config.count("num_hidden_layers", default=len(pattern), high=MOST_LAYERS)
    if not 0 < len(pattern) == layers <= MOST_LAYERS or set(pattern) - kinds.keys():
        raise config.wrong(key, "the kind of each layer: Mamba, attention, an MLP or its experts")
    return [kinds[letter] for letter in pattern]


def _experts(config: Fields, gated: bool) -> Experts | None:
    count = config.count(*EXPERT_COUNTS, default=0, high=100_000)
    if not count:
        return None
    top_k = config.count("num_experts_per_tok", "experts_per_token", "top_k_experts", high=count)
    width = config.count("moe_intermediate_size", "intermediate_size")
    each = config.count("moe_shared_expert_intermediate_size", default=0) or width
    shared = config.count("shared_expert_intermediate_size", "shared_intermediate_size", default=0)
    shared = shared or each * config.count("n_shared_experts", "num_shared_experts", default=0)
    if config.text("model_type") in ("gemma4_text", "llama4_text"):  # an MLP beside the experts
        shared = config.count("intermediate_size")
    beside = SharedExperts(shared, gated) if shared else None
    return Experts(count, top_k, width, beside, gated, config.count("moe_latent_size", default=0))


def _routed_layers(config: Fields, layers: int) -> set[int]:
    first = config.count("first_k_dense_replace", "num_dense_layers", default=0, high=layers)
    period = config.count("moe_layer_freq", default=1)  # counts from 0, the other spellings from 1
    step = config.count("decoder_sparse_step", "interleave_moe_layer_step", default=1)
    routed = {i for i in range(first, layers) if i % period == 0 and (i + 1) % step == 0}
    return routed - set(config.items("mlp_only_layers", of=int))
