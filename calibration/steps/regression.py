"""Fit `StepCost` to whole steps, and score it on blocks of steps that the fit did not see."""

from bisect import bisect, insort
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from calibration.robust import robust_fit
from planner.cost.step import Floats, StepCost, plain_work
from planner.cost.work import LARGEST_GRAPH, Work, padded
from planner.errors import InputError

FEWEST_STEPS = 10
FOLDS, BLOCKS = 5, 25
STEPS_PER_SEGMENT = 4
STEPS_PER_CELL = 20  # a cell is a quarter of a doubling, in tokens and in KV tokens
OUTLIER = 0.02  # beyond this relative error, a step pulls no harder (Huber's loss)
REWEIGHTINGS = 15

# In the order in which they may claim a variation that they share.
TERM_WORDS = {
    "kv_token_ms": "the cost of reading KV",
    "pair_ms": "the cost of prefill attention",
    "window_kv_token_ms": "the cost of reading KV in a sliding window",
    "window_pair_ms": "the cost of prefill attention in a sliding window",
    "prefill_ms": "the overhead of a prefill",
    "sequence_ms": "the cost of a sequence",
}
ATTENTION_TERMS = ("kv_token_ms", "pair_ms", "window_kv_token_ms", "window_pair_ms")
# A term needs variation of its own: this share of its size, spread over this many steps.
OWN_SHARE, OWN_STEPS = 0.03, 2.5


@dataclass(frozen=True)
class StepFit:
    cost: StepCost
    unidentified: tuple[str, ...]  # terms that the steps cannot tell: zero, or the prior's
    # For each step: phase, tokens, kv_tokens, step_ms, and its held-out predicted_ms and error.
    residuals: pd.DataFrame

    def errors(self) -> pd.DataFrame:
        """Absolute held-out error, by phase and over all steps."""
        sizes = self.residuals.error.abs()
        groups = {**dict(list(sizes.groupby(self.residuals.phase))), "all": sizes}
        return pd.DataFrame(
            {"phase": phase, "steps": len(e), "mean": e.mean(), "p90": e.quantile(0.9)}
            for phase, e in groups.items()
        )

    def band(self) -> float:
        """The held-out error within which nine tenths of the steps' time falls."""
        sizes, times = self.residuals.error.abs(), self.residuals.predicted_ms
        return float(np.quantile(sizes, 0.9, weights=times, method="inverted_cdf"))


def fit_steps(steps: pd.DataFrame, graph_padding: bool, prior: StepCost | None = None) -> StepFit:
    """Fit `step_ms` in a frame of `StepSample`'s columns, which is in the order of measurement.

    A column `largest_graph` holds the most tokens that the measured engine padded.
    `prior` supplies what the steps cannot: unidentified attention terms, and the curve's growth
    beyond the largest step.
    """
    require_enough(steps)
    tokens, terms = features(steps, graph_padding)
    measured = steps.step_ms.to_numpy(float)
    # Neighbouring steps of a live server are nearly identical, so they are held out together.
    folds = np.arange(len(steps)) * min(BLOCKS, len(steps)) // len(steps) % FOLDS
    predicted = np.empty(len(steps))
    for fold in range(FOLDS):
        held = folds == fold
        cost, _ = _fit(tokens[~held], terms[~held], measured[~held], graph_padding, prior)
        predicted[held] = predict(cost, steps[held])
    residuals = pd.DataFrame(
        {
            "phase": phases(steps),
            "tokens": steps.prefill_tokens + steps.decode_requests,
            "kv_tokens": steps.kv_tokens,
            "step_ms": measured,
            "predicted_ms": predicted,
            "error": predicted / measured - 1,
        }
    )
    return StepFit(*_fit(tokens, terms, measured, graph_padding, prior), residuals)


def require_enough(steps: pd.DataFrame) -> None:
    if len(steps) < FEWEST_STEPS:
        raise InputError(
            f"A fit needs at least {FEWEST_STEPS} timed steps, and there are {len(steps)}. "
            "Measure for longer, or import more."
        )


def phases(steps: pd.DataFrame) -> pd.Series:
    kinds = np.select(
        [steps.prefill_requests == 0, steps.decode_requests == 0], ["decode", "prefill"], "mixed"
    )
    return pd.Series(kinds, steps.index)


def work(steps: pd.DataFrame) -> Work:
    counts = steps.reindex(columns=Work._fields[4:]).fillna(0).to_numpy(float).T
    tokens = (steps.prefill_tokens + steps.decode_requests).to_numpy()
    return plain_work(tokens, (steps.prefill_requests + steps.decode_requests).to_numpy(), *counts)


def features(steps: pd.DataFrame, graph_padding: bool) -> tuple[Floats, pd.DataFrame]:
    """The tokens at which the curve is read, and what each other term multiplies."""
    done = work(steps)
    # Asking the cost itself keeps each feature defined in one place.
    terms = {
        name: StepCost(
            (0, 1), (0.0, 0.0), graph_padding=False, shared_ms=(), graphed_tokens=0, **{name: 1.0}
        ).gpu_ms(done)
        for name in TERM_WORDS
        if not name.startswith("window") or np.any(done.window_kv_tokens)
    }
    return curve_tokens(steps, graph_padding), pd.DataFrame(terms)


def predict(cost: StepCost, steps: pd.DataFrame) -> Floats:
    """As in the engine, padding moves a step along the curve and changes nothing else."""
    done = work(steps)
    tokens = curve_tokens(steps, cost.graph_padding)
    return cost.gpu_ms(done) - cost.curve(done.tokens) + cost.curve(tokens)


def curve_tokens(steps: pd.DataFrame, graph_padding: bool) -> Floats:
    tokens = steps.prefill_tokens + steps.decode_requests
    if graph_padding:
        tokens = np.vectorize(padded)(tokens, steps.get("largest_graph", LARGEST_GRAPH))
    return np.asarray(tokens, float)


def _fit(
    tokens: Floats, terms: pd.DataFrame, measured: Floats, padding: bool, prior: StepCost | None
) -> tuple[StepCost, tuple[str, ...]]:
    kept = _thinned(tokens, terms.kv_token_ms.to_numpy())
    tokens, terms, measured = tokens[kept], terms.iloc[kept], measured[kept]
    knots = _knots(tokens)
    # A constant and one ramp for each segment. No weight is negative, so the curve cannot fall.
    ramps = np.clip((tokens[:, None] - knots[:-1]) / np.diff(knots), 0, 1)
    # Dividing each row by its time makes errors relative.
    basis = np.column_stack([np.ones(len(tokens)), ramps]) / measured[:, None]
    terms = terms.div(measured, axis=0)

    evidence: dict[str, float] = {}
    for name in terms:
        if size := _own_variation(terms[name].to_numpy(), np.c_[basis, terms[list(evidence)]]):
            evidence[name] = size
    while True:
        lent = [name for name in terms if name in ATTENTION_TERMS and name not in evidence]
        values = {name: getattr(prior, name) if prior else 0.0 for name in lent}
        target = 1 - terms[lent].to_numpy() @ list(values.values())
        design = np.c_[basis, terms[list(evidence)]]
        weights = robust_fit(design, target, OUTLIER, REWEIGHTINGS)
        noise = 1.48 * np.median(np.abs(design @ weights - target))  # a robust deviation
        values |= dict(zip(evidence, map(float, weights[len(knots) :]), strict=True))
        # Attention is never free: within two standard errors of zero, it is lost in the noise.
        faint = [
            n for n in ATTENTION_TERMS if n in evidence and values[n] * evidence[n] < 2 * noise
        ]
        if not faint:
            break
        del evidence[faint[-1]]

    sizes, times = _continued(knots, np.cumsum(weights[: len(knots)]), prior)
    cost = StepCost(sizes, times, graph_padding=padding, shared_ms=(), graphed_tokens=0, **values)
    return cost, tuple(name for name in terms if name not in evidence)


def _thinned(tokens: Floats, kv_tokens: Floats) -> NDArray[np.intp]:
    """Keep a few steps of each size. A server's favourite batch would outvote all the others."""
    cells = pd.DataFrame(np.round(4 * np.log2(1 + np.c_[tokens, kv_tokens])))
    chosen = cells.sample(frac=1, random_state=0).groupby([0, 1]).head(STEPS_PER_CELL)
    return np.array(chosen.index)


def _continued(
    knots: Floats, curve: Floats, prior: StepCost | None
) -> tuple[tuple[int, ...], tuple[float, ...]]:
    """Carry the curve past the largest step. Its last segment is too short to trust for that."""
    last = knots[-1]
    if prior:
        beyond = np.array([size for size in prior.curve_tokens if size > last] or [2 * last])
        rise = prior.curve(beyond) - prior.curve(last)
    else:
        beyond = np.array([2 * last])
        half = curve[-1] - np.interp(last / 2, knots, curve)
        rise = np.array([max(2 * half, curve[-1] - curve[0])])
    return tuple(map(int, np.r_[knots, beyond])), tuple(map(float, np.r_[curve, curve[-1] + rise]))


def _knots(tokens: Floats) -> Floats:
    """Split the range at ever finer sizes, wherever both sides keep enough steps."""
    ordered = np.sort(tokens)
    powers = [2**power for power in range(21)]
    # Time jumps just past a tile's edge, so the first size measured beyond one is a knot too.
    past = [ordered[ordered > edge][0] for edge in powers[6:12] if ordered[-1] > edge]
    candidates = [*powers[1::2], *powers[::2], *(3 * power for power in powers[3:]), *past]
    knots = sorted({ordered[0], ordered[-1]})
    for knot in candidates:
        if knots[0] < knot < knots[-1] and knot not in knots:
            index = bisect(knots, knot)
            ends = np.searchsorted(ordered, [knots[index - 1], knot, knots[index]], side="right")
            if np.diff(ends).min() >= STEPS_PER_SEGMENT:
                insort(knots, knot)
    return np.array(knots, float)


def _own_variation(column: Floats, design: Floats) -> float:
    """The size of what the other columns leave of this one, or zero if it is too little to use."""
    design = design / np.linalg.norm(design, axis=0)
    own = column - design @ np.linalg.lstsq(design, column)[0]
    size = float(np.linalg.norm(own))
    if size <= OWN_SHARE * np.linalg.norm(column) or size**4 / (own**4).sum() < OWN_STEPS:
        return 0.0
    return size
