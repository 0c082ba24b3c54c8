"""Non-negative least squares that outliers cannot drag."""

import numpy as np
from scipy.optimize import nnls

from planner.cost.step import Floats


def robust_fit(design: Floats, target: Floats, outlier: float, rounds: int) -> Floats:
    """Weights under Huber's loss: a row that is off by more than `outlier` pulls no harder."""
    sizes = np.linalg.norm(design, axis=0)
    sizes[sizes == 0] = 1
    design, trust = design / sizes, np.ones(len(design))
    for _ in range(rounds):
        root = np.sqrt(trust)
        fitted = nnls(design * root[:, None], target * root)[0]
        trust = outlier / np.maximum(np.abs(design @ fitted - target), outlier)
    weights: Floats = fitted / sizes
    return weights
