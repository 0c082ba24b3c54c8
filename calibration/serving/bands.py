"""Sets the error bands from held-out misses, and checks them on models that did not set them."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np

from planner.cost.evidence import band_name
from planner.deployment import Deployment

QUANTILE = 0.9


class Miss(NamedTuple):
    band: str
    kind: str  # of deployment
    model: str
    size: float

    @classmethod
    def of(cls, deployment: Deployment, model: str, size: float) -> Self:
        return cls(band_name(deployment), kind_of(deployment), model.lower(), size)


def kind_of(deployment: Deployment) -> str:
    assert deployment.model
    if deployment.prefill_replicas or deployment.data_parallel_size > 1:
        return "fleet"
    if deployment.model.experts:
        return "experts"
    return "dense" if deployment.model.quantization == "none" else "quantized"


def width(misses: Iterable[Miss]) -> float:
    return round(float(np.quantile([miss.size for miss in misses] or [0], QUANTILE)), 3)


def bands(misses: Sequence[Miss]) -> dict[str, float]:
    """Each rests on its own runs, and the other engines' is never narrower than vLLM's."""
    vllm, other = (width(m for m in misses if m.band == name) for name in ("vllm", "other"))
    return {"vllm": vllm, "other": max(vllm, other)}


def coverage(scored: Sequence[Miss], misses: Sequence[Miss]) -> float:
    """The share of the scored that are inside the band which the other models' misses set."""
    models = {miss.model for miss in scored}
    without = {model: bands([m for m in misses if m.model != model]) for model in models}
    return fmean(miss.size <= without[miss.model][miss.band] for miss in scored)
