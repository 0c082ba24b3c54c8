"""Reading each layer's mixer and MLP from a config.json."""

import re
from dataclasses import replace

from planner.catalog.config_mixers import full_attention, mamba2, read_mixers
from planner.catalog.fields import Fields
from planner.catalog.mlps import DenseMlp, Experts, SharedExperts
from planner.catalog.model import Halves, LayerGroup, Nominal, grouped
from planner.catalog.sublayer import Shard
from planner.errors import InputError

EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
MOST_LAYERS = 2_000
_NEMOTRON_LETTERS = {"mamba": "M", "attention": "*", "mlp": "-", "moe": "E"}
_NEMOTRON_LETTERS |= {"linear_attention": "M", "full_attention": "*"}


def read_layers(
    config: Fields, positions: int, *, gated: bool
) -> tuple[Nominal, tuple[LayerGroup, ...]]:
    hidden, full = config.count("hidden_size", "n_embd"), full_attention(config)
    dense, experts = DenseMlp(_intermediate(config, hidden), gated), _experts(config, gated)
    if config.text("model_type") == "nemotron_h":
        layers = _nemotron_h_layers(config, dense, experts)
    else:
        count = config.count("num_hidden_layers", "n_layer", high=MOST_LAYERS)
        routed = _routed_layers(config, count) if experts else set()
        streams = config.count("hc_mult", default=1, high=64) if config.flag("mhc", True) else 1
        mlps = [experts if experts and layer in routed else dense for layer in range(count)]
        layers = [
            (replace(mixer, streams=streams), replace(mlp, streams=streams))
            for mixer, mlp in zip(read_mixers(config, count, positions), mlps, strict=True)
        ]
    if not any(mixer and mixer.cache(Shard(hidden)).kv_elements for mixer, _ in layers):
        raise InputError(
            f"Cannot model {config.origin}: none of its layers has attention, so its cache is not "
            "held in blocks of tokens. Give a model with at least one attention layer."
        )
    return Nominal(full.heads, full.kv_heads, full.head_dim, dense.intermediate), grouped(layers)


def _intermediate(config: Fields, hidden: int) -> int:
    keys = ["intermediate_size_mlp", "dense_intermediate_size", "intermediate_size"]
    keys += ["ffn_dim", "n_inner"]
    if config.text("model_type").startswith(("gpt2", "gpt_bigcode")):
        return config.count(*keys, default=4 * hidden)
    if config.text("model_type").startswith("qwen3_5_moe") or config.first("o_lora_rank"):
        keys.append("moe_intermediate_size")  # it has no dense layers
    return config.count(*keys)


def _nemotron_h_layers(config: Fields, dense: DenseMlp, experts: Experts | None) -> list[Halves]:
    """Each layer is a mixer or an MLP, and a letter of the pattern says which."""
    mamba, attention = mamba2(config), full_attention(config)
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
    keys = "num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts"
    top_k = config.count(*keys, high=count)
    width = config.count("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")
    each = config.count("moe_shared_expert_intermediate_size", default=0) or width
    copies = config.count("n_shared_experts", "num_shared_experts", default=0)
    sizes = "shared_expert_intermediate_size", "shared_intermediate_size", "share_expert_dim"
    shared = config.count(*sizes, default=0) or each * copies
    if config.text("model_type") in ("gemma4_text", "llama4_text"):  # an MLP beside the experts
        shared = config.count("intermediate_size")
    beside = SharedExperts(shared, gated) if shared else None
    latent = config.count("moe_latent_size", "routed_expert_hidden_size", default=0)
    return Experts(count, top_k, width, beside, gated, latent)


def _routed_layers(config: Fields, layers: int) -> set[int]:
    first = config.count("first_k_dense_replace", "num_dense_layers", default=0, high=layers)
    if config.first("mlp_layer_types"):
        return set(range(layers)) - set(config.places("mlp_layer_types", layers, "dense"))
    if listed := config.text("moe_layers_enum"):
        return set(map(int, re.findall(r"\d{1,9}", listed)))
    if isinstance(config.values.get("moe_layer_freq"), list):
        return set(config.places("moe_layer_freq", layers, 1))
    period = config.count("moe_layer_freq", default=1)  # counts from 0, the other spellings from 1
    step = config.count("decoder_sparse_step", "interleave_moe_layer_step", default=1)
    routed = {i for i in range(first, layers) if i % period == 0 and (i + 1) % step == 0}
    return routed - set(config.items("mlp_only_layers", of=int))
