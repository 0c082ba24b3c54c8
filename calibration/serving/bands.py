"""Sets the error bands from held-out misses, and checks them on models that did not set them."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from planner.cost.evidence import KINDS

QUANTILE = 0.9


class Miss(NamedTuple):
    kind: str  # of deployment
    model: str
    size: float


def width(misses: Iterable[Miss]) -> float:
    return round(float(np.quantile([miss.size for miss in misses] or [0], QUANTILE)), 3)


def bands(misses: Sequence[Miss]) -> dict[str, float]:
    """A kind's band rests on its own runs, and is never narrower than a simpler kind's."""
    widths = [width(miss for miss in misses if miss.kind == kind) for kind in KINDS]
    return dict(zip(KINDS, np.maximum.accumulate(widths).tolist(), strict=True))


def coverage(misses: Sequence[Miss], kind: str) -> float:
    """The share of a kind's runs that are inside the band which the other models set."""
    models = {miss.model for miss in misses}
    without = {model: bands([m for m in misses if m.model != model])[kind] for model in models}
    return fmean(miss.size <= without[miss.model] for miss in misses if miss.kind == kind)
