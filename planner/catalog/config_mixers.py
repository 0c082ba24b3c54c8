"""Reading the mixer of each layer from a config.json."""

import re
from dataclasses import replace

from planner.catalog.config_sparse import compressed_layers, with_indexers
from planner.catalog.fields import Fields
from planner.catalog.mixers import Attention, LatentAttention, Mixer
from planner.catalog.recurrent import GatedDelta, KimiDelta, Mamba2

_STATE_BYTES = {"auto": 2, "bfloat16": 2, "float16": 2, "float32": 4}
_OWN_SHAPE = {"num_attention_heads", "num_key_value_heads", "head_dim"}


def read_mixers(config: Fields, layers: int, positions: int) -> list[Mixer]:
    if config.first("o_lora_rank"):
        return list(compressed_layers(config, layers))
    mixers: list[Mixer]
    if config.count("kv_lora_rank", default=0):
        mixers = [_latent(config)] * layers
    else:
        mixers = [full_attention(config)] * layers
        window, places = _window(config, layers, positions)
        for place in places:
            mixers[place] = _windowed(config, window)
    for place in _gated_delta_layers(config, layers):
        mixers[place] = _gated_delta(config)
    for place in _kimi_delta_layers(config, layers):
        mixers[place] = _kimi_delta(config)
    return with_indexers(config, _with_own_shapes(config, mixers))


def _with_own_shapes(config: Fields, mixers: list[Mixer]) -> list[Mixer]:
    """Apply what `per_layer_config` says of single layers."""
    listed, shaped = config.section("per_layer_config"), list(mixers)
    for key in listed.values:
        own = listed.section(key)
        layer = int(key) if re.fullmatch("[0-9]{1,9}", key) else len(mixers)
        mixer = mixers[layer] if layer < len(mixers) else None
        if not isinstance(mixer, Attention) or own.values.keys() - _OWN_SHAPE:
            expected = "the attention heads of single layers: no other shapes may differ by layer"
            raise config.wrong("per_layer_config", expected)
        heads = own.count("num_attention_heads", default=mixer.heads)
        kv_heads = _kv_heads(own, heads, "num_key_value_heads", mixer.kv_heads)
        head_dim = own.count("head_dim", default=mixer.head_dim)
        shaped[layer] = replace(mixer, heads=heads, kv_heads=kv_heads, head_dim=head_dim)
    return shaped


def full_attention(config: Fields) -> Attention:
    """As the config states it, even if its layers have another kind."""
    usual = _attention(config)
    kv_heads = _kv_heads(config, usual.heads, "num_global_key_value_heads", usual.kv_heads)
    head_dim = config.count("global_head_dim", default=usual.head_dim)
    return replace(usual, kv_heads=kv_heads, head_dim=head_dim)


def _attention(config: Fields) -> Attention:
    hidden = config.count("hidden_size", "n_embd")
    heads = config.count("num_attention_heads", "n_head")
    kv_heads = _kv_heads(
        config, heads, "num_key_value_heads", 1 if config.flag("multi_query") else heads
    )
    if config.count("kv_lora_rank", default=0):
        latent = _latent(config)
        return Attention(heads, kv_heads, latent.nope_dim + latent.rope_dim)
    if not config.first("head_dim", "attention_head_dim") and hidden % heads:
        raise config.wrong("head_dim", f"given, as {heads} heads do not divide the width {hidden}")
    head_dim = config.count("head_dim", "attention_head_dim", default=hidden // heads)
    v_dim = config.count("v_head_dim", default=head_dim)
    gate = config.flag("attn_output_gate") or config.flag("attention_output_gate")
    return Attention(heads, kv_heads, head_dim, 0, gate, 0 if v_dim == head_dim else v_dim)


def _windowed(config: Fields, window: int) -> Attention:
    """MiMo and Step give these layers a shape of their own."""
    usual, other = _attention(config), config.section("attention_other_setting")
    heads = other.count("num_attention_heads", default=usual.heads)
    heads = config.count("swa_num_attention_heads", "num_sliding_attention_heads", default=heads)
    kv_heads = other.count("num_attention_groups", default=usual.kv_heads)
    kv_heads = _kv_heads(config, heads, "swa_num_key_value_heads", kv_heads)
    head_dim = config.count("swa_head_dim", default=other.count("head_dim", default=usual.head_dim))
    v_dim = config.count("swa_v_head_dim", default=usual.v_dim or head_dim)
    v_dim = 0 if v_dim == head_dim else v_dim
    return Attention(heads, kv_heads, head_dim, window, usual.output_gate, v_dim)


def _kv_heads(config: Fields, heads: int, key: str, default: int) -> int:
    kv_heads = config.count(key, default=default)
    if heads % kv_heads:
        raise config.wrong(key, f"a divisor of the {heads} attention heads")
    return kv_heads


def _latent(config: Fields) -> LatentAttention:
    return LatentAttention(
        config.count("num_attention_heads"),
        q_rank=config.count("q_lora_rank", default=0) or None,
        kv_rank=config.count("kv_lora_rank"),
        rope_dim=config.count("qk_rope_head_dim", low=0),
        nope_dim=config.count("qk_nope_head_dim"),
        v_dim=config.count("v_head_dim"),
        output_gate=config.flag("mla_use_output_gate"),
    )


def _all_but_every(period: int, layers: int) -> list[int]:
    return [place for place in range(layers) if (place + 1) % period]


def _window(config: Fields, layers: int, positions: int) -> tuple[int, list[int]]:
    """The sliding window's length, and the layers that have it."""
    keys = "sliding_window", "sliding_window_size", "attention_chunk_size"
    tokens = config.count(*keys, default=0, high=100_000_000)
    if not config.flag("use_sliding_window", not config.text("model_type").startswith("qwen")):
        return 0, []
    if config.items("layer_types"):
        places = config.places("layer_types", layers, "sliding_attention", "chunked_attention")
    elif config.first("hybrid_layer_pattern"):
        places = config.places("hybrid_layer_pattern", layers, 1)
    elif config.first("attention_chunk_size"):  # Llama 4: layers without RoPE attend to everything
        places = _all_but_every(config.count("no_rope_layer_interval", default=4), layers)
    elif config.first("sliding_window_pattern"):
        places = _all_but_every(config.count("sliding_window_pattern"), layers)
    else:
        places = list(range(config.count("max_window_layers", default=0), layers))
    # A window as long as the context changes nothing, unless its layers have their own shape.
    if tokens and (tokens < positions or _windowed(config, 0) != full_attention(config)):
        return tokens, places
    return 0, []


def has_gated_delta(config: Fields) -> bool:
    placed = config.items("layer_types") or config.first("full_attention_interval")
    return bool(placed and config.first("linear_num_value_heads"))


def _gated_delta_layers(config: Fields, layers: int) -> list[int]:
    if not has_gated_delta(config):
        return []
    if config.items("layer_types"):
        return config.places("layer_types", layers, "linear_attention")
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


def has_kimi_delta(config: Fields) -> bool:
    return bool(config.section("linear_attn_config").first("kda_layers"))


def _kimi_delta_layers(config: Fields, layers: int) -> list[int]:
    if not has_kimi_delta(config):
        return []
    if config.items("layer_types"):
        return config.places("layer_types", layers, "linear_attention")
    linear = config.section("linear_attn_config")
    places = [number - 1 for number in linear.items("kda_layers", of=int)]
    if not all(0 <= place < layers for place in places):
        raise linear.wrong("kda_layers", f"a list of numbers from 1 to {layers}")
    return places


def _kimi_delta(config: Fields) -> KimiDelta:
    linear = config.section("linear_attn_config")
    return KimiDelta(
        heads=linear.count("num_heads"),
        head_dim=linear.count("head_dim"),
        full_rank_gate=linear.flag("use_full_rank_gate"),
        conv_kernel=linear.count("short_conv_kernel_size"),
        state_element_bytes=4,
    )


def mamba2(config: Fields) -> Mamba2:
    return Mamba2(
        heads=config.count("mamba_num_heads"),
        head_dim=config.count("mamba_head_dim"),
        state_size=config.count("ssm_state_size"),
        groups=config.count("n_groups", "mamba_n_groups"),
        conv_kernel=config.count("conv_kernel", "mamba_d_conv"),
        state_element_bytes=_state_bytes(config, "mamba_ssm_cache_dtype", "float32"),
    )


def _state_bytes(config: Fields, key: str, default: str) -> int:
    dtype = config.text(key) or default
    if dtype not in _STATE_BYTES:
        raise config.wrong(key, f"one of {', '.join(_STATE_BYTES)}")
    return _STATE_BYTES[dtype]
