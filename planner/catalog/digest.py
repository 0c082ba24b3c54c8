"""A name for a model's shape. Stored profiles hold it, so what goes into it must not change."""

import hashlib
import json
from dataclasses import astuple, fields

from planner.catalog.mixers import Attention, LatentAttention, Mixer
from planner.catalog.mlps import DenseMlp, Experts
from planner.catalog.model import Model
from planner.catalog.sparse import Indexer
from planner.catalog.sublayer import Sublayer


def digest(model: Model) -> str:
    *attention, intermediate = astuple(model.nominal)
    gated = all(part.gated for part in model.parts if isinstance(part, DenseMlp | Experts))
    sizes = model.layers, model.hidden, intermediate, model.vocab, gated
    summaries = _experts(model), _latent(model), _window(model)
    facts: list[object] = [attention, sizes, summaries, sorted(model.unquantized)]
    # The summaries are enough only where every layer is attention and an MLP.
    if not all(group.mlp and _is_plain(group.mixer) for group in model.groups):
        facts.append([(g.count, [_sizes(half) for half in g.sublayers]) for g in model.groups])
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:8]


def _is_plain(mixer: Mixer | None) -> bool:
    return isinstance(mixer, Attention | LatentAttention) and not mixer.indexer


def _experts(model: Model) -> tuple[int, ...] | None:
    if not (moe := model.experts):
        return None
    shared = moe.shared.intermediate if moe.shared else 0
    return moe.count, moe.top_k, moe.intermediate, shared, model.layers - model.moe_layers


def _latent(model: Model) -> tuple[int | None, ...] | None:
    for mla in model.parts:
        if isinstance(mla, LatentAttention):
            return mla.q_rank, mla.kv_rank, mla.rope_dim, mla.nope_dim, mla.v_dim
    return None


def _window(model: Model) -> tuple[int, ...] | None:
    mixers = [group.mixer for group in model.groups for _ in group.layers]
    local = [mixer for mixer in mixers if isinstance(mixer, Attention) and mixer.window]
    return (local[0].window, len(local), local[0].kv_heads, local[0].head_dim) if local else None


def _sizes(half: Sublayer) -> list[object]:
    """Without those at their default, so that a class can gain a field."""
    values = [(field, getattr(half, field.name)) for field in fields(half)]
    sizes = {f.name: value for f, value in values if isinstance(value, int) and value != f.default}
    indexers = [astuple(value) for _, value in values if isinstance(value, Indexer)]
    return [half.PART, sorted(sizes.items()), *indexers]
