"""The small model that proposes tokens under speculative decoding."""

from dataclasses import replace

from planner.catalog.mlps import DenseMlp
from planner.catalog.model import LayerGroup, Model
from planner.catalog.precision import SIXTEEN_BIT
from planner.errors import InputError

_EAGLE_VOCAB = 32_000  # published EAGLE-3 heads draft only the commonest tokens


def drafter(model: Model, method: str) -> Model | None:
    """The one layer that a draft pass runs, before an output head. None if it runs none.

    The embeddings are the target's own, and so is MTP's output head.
    """
    if method == "ngram":
        return None
    if method == "eagle":
        return _eagle(model)
    if not model.mtp:
        raise InputError(
            f"{model.name} has no multi-token prediction (MTP) layer. "
            "Give --speculative-method eagle or ngram."
        )
    return _one_layer(model, model.mtp, fused_inputs=2)  # an embedding and a hidden state


def _eagle(model: Model) -> Model:
    """A head's own config is not known. It is taken to be a dense 16-bit layer of the target's."""
    last = model.with_mtp(1).mtp
    assert last
    mlp = last.mlp if isinstance(last.mlp, DenseMlp) else DenseMlp(4 * model.hidden)
    # It reads three of the target's hidden states, and an embedding.
    head = _one_layer(model, replace(last, mlp=mlp), fused_inputs=4).quantized(SIXTEEN_BIT)
    return replace(head, vocab=min(model.vocab, _EAGLE_VOCAB))


def _one_layer(model: Model, like: LayerGroup, fused_inputs: int) -> Model:
    assert like.mixer
    layer = LayerGroup((0,), replace(like.mixer, fused_inputs=fused_inputs), like.mlp)
    return replace(model, groups=(layer,), mtp=None, vision_params=0, top_p=False)
