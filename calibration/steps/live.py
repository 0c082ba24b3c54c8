"""What samples from a live server add to a fit: the front end's time, and reasons for doubt."""

from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from calibration.robust import robust_fit
from calibration.steps.regression import FOLDS, OUTLIER, REWEIGHTINGS, StepFit, predict
from planner.cost.step import Floats, StepCost

# Statuses of samples. The time of a FIRST_TOKEN is a lone prompt's step plus the front end's.
FIRST_TOKEN = "first token"
DISTURBED, UNEVEN, MISFIT = "disturbed", "uneven", "out of step"
DOUBTS = {
    DISTURBED: "the server had other traffic. Calibrate a replica that is out of service.",
    UNEVEN: "tokens arrived unevenly. Other traffic does that, and so does a client that cannot "
    "keep up: use an idle replica, a nearer machine or a lower --concurrency.",
    MISFIT: "prompts did not join the decodes where expected. Check --max-num-batched-tokens, and "
    "that the URL leads to one engine, which has no other traffic and mixes prefills with decodes.",
}
ELSEWHERE = (
    "Much of a prompt's time did not show in the decodes beside it, so prefills will look too "
    "cheap. Check that the URL leads to one engine, and not to a router or a separate prefill pool."
)
WILD = 2.0  # a step that is off by more than this factor counts as off by that
TOLERATED = {DISTURBED: 0.0, UNEVEN: 0.05, MISFIT: 0.1}  # share of the samples


def doubts(samples: pd.DataFrame, cost: StepCost | None = None) -> list[str]:
    counts, lone = samples.status.value_counts(), samples[samples.status == FIRST_TOKEN]
    found = [
        f"{counts[status]:,} of {len(samples):,} samples were left out because {reason}"
        for status, reason in DOUBTS.items()
        if counts.get(status, 0) > TOLERATED[status] * len(samples)
    ]
    if cost and len(lone):
        longest = lone.nlargest(FOLDS, "prefill_tokens")
        if cost.frontend_token_ms * longest.prefill_tokens.sum() > predict(cost, longest).sum() / 2:
            found.append(ELSEWHERE)
    return found


def at_the_mean(fit: StepFit) -> StepFit:
    """A robust fit finds the typical step. Requests wait for a server's slow steps too."""
    steps = fit.residuals
    factor = float((steps.step_ms / steps.predicted_ms).clip(1 / WILD, WILD).mean())
    predicted = steps.predicted_ms * factor
    residuals = steps.assign(predicted_ms=predicted, error=predicted / steps.step_ms - 1)
    return replace(fit, cost=fit.cost.scaled(factor), residuals=residuals)


def with_front_end(cost: StepCost, samples: pd.DataFrame) -> tuple[StepCost, float | None]:
    """Fit what lone prompts took beyond their step. Also gives their TTFT's held-out error."""
    lone = samples[samples.status == FIRST_TOKEN]
    if len(lone) < FOLDS:
        return cost, None
    ttft = lone.step_ms.to_numpy(float)
    design = np.c_[np.ones(len(lone)), lone.prefill_tokens] / ttft[:, None]
    beyond = 1 - predict(cost, lone) / ttft

    def fit(rows: NDArray[np.bool_]) -> Floats:
        return robust_fit(design[rows], beyond[rows], OUTLIER, REWEIGHTINGS)

    folds = np.arange(len(lone)) % FOLDS
    weights = np.array([fit(folds != fold) for fold in range(FOLDS)])
    error = np.abs((design * weights[folds]).sum(axis=1) - beyond).mean()
    fixed, per_token = fit(np.ones(len(lone), bool)).tolist()
    # The prompts were sent as token ids, so tokenizing them is not in these times.
    per_token = max(per_token, cost.frontend_token_ms)
    return replace(cost, frontend_ms=fixed, frontend_token_ms=per_token), float(error)
