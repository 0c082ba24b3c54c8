"""Non-negative least squares that outliers cannot drag."""

import numpy as np
from sklearn.linear_model import LinearRegression

from planner.cost.step import Floats


def robust_fit(design: Floats, target: Floats, outlier: float, rounds: int) -> Floats:
    """Weights under Huber's loss: a row that is off by more than `outlier` pulls no harder."""
    sizes = np.linalg.norm(design, axis=0)
    sizes[sizes == 0] = 1
    design, trust = design / sizes, np.ones(len(design))
    model = LinearRegression(positive=True, fit_intercept=False)
    for _ in range(rounds):
        errors = np.abs(design @ model.fit(design, target, trust).coef_ - target)
        trust = outlier / np.maximum(errors, outlier)
    weights: Floats = model.coef_ / sizes
    return weights
