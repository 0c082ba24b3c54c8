"""Fits a few multipliers so that replays match measured runs.

Replays are slow and a little rough, so this is Gauss-Newton on wide finite differences, with each
Jacobian used for several steps.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from scipy.optimize import lsq_linear

from calibration.serving.predict import Pricing, predict_all
from calibration.serving.runs import BenchmarkRun, Load
from planner.cost.step import Floats, StepCost
from planner.engines import deploy

PROBE = 0.15
SMALLEST_MULTIPLIER = 0.05
TYPICAL_ERROR, OUTLIER = 0.02, 0.3  # below one an error counts squared; beyond the other, hardly
STEPS_PER_JACOBIAN = 3


def weights(run: BenchmarkRun) -> dict[str, float]:
    """How far each figure of a run is to be trusted as a measure of step cost."""
    if run.saturated:
        trust = {"throughput_rps": 1.0, "tpot_mean_ms": 0.2}
    elif isinstance(run.load, Load) and run.load.arrival == "closed" and not run.load.duration_s:
        trust = {"tpot_mean_ms": 0.2}  # its TTFT depends on how long it ran
    else:
        trust = {"tpot_mean_ms": 1.0, "ttft_mean_ms": 0.6}
    known = {metric: weight for metric, weight in trust.items() if metric in run.measured}
    return known or dict.fromkeys(run.measured, 0.3)


@dataclass
class Descent:
    runs: Sequence[BenchmarkRun]
    pricing: Callable[[Floats], Pricing]  # of the multipliers
    prior: float  # the pull of each multiplier towards 1
    tick: Callable[[], None] = lambda: None
    # By the run's id and its step cost. Fits that share runs may share it.
    replayed: dict[tuple[int, StepCost], dict[str, float]] = field(default_factory=dict)
    weights: Callable[[BenchmarkRun], Mapping[str, float]] = weights
    outlier: float = OUTLIER

    def __post_init__(self) -> None:
        rows = [(i, *item) for i, run in enumerate(self.runs) for item in self.weights(run).items()]
        self.figures = [(index, metric) for index, metric, _ in rows]
        self.deployments = [deploy(run.settings) for run in self.runs]
        self.trust = np.array([weight for *_, weight in rows])

    def residuals(self, multipliers: Floats) -> Floats:
        pricing = cache(self.pricing(multipliers))
        runs = zip(self.runs, self.deployments, strict=True)
        keyed = [((id(run), pricing(deployment).step), run) for run, deployment in runs]
        new = {key: run for key, run in keyed if key not in self.replayed}
        self.replayed.update(zip(new, predict_all(list(new.values()), pricing), strict=True))
        predicted = [self.replayed[key] for key, _ in keyed]
        self.tick()
        ratios = [predicted[i].get(m, 0) / self.runs[i].measured[m] for i, m in self.figures]
        logs: Floats = np.log(np.clip(ratios, 0.01, 100))
        return logs

    def jacobian(self, multipliers: Floats) -> Floats:
        here, steps = self.residuals(multipliers), PROBE * np.eye(len(multipliers))
        probes = np.array([self.residuals(multipliers + step) for step in steps])
        return np.divide(probes - here, PROBE).T

    def _improve(
        self, best: Floats, jacobian: Floats, errors: Callable[[Floats], Floats], steps: int
    ) -> Floats:
        here, length = errors(best), 1.0
        for _ in range(steps):
            trial = best + length * self._step(best, here, jacobian)
            there = errors(trial)
            if self._loss(trial, there) < self._loss(best, here):
                best, here = trial, there
            else:
                length /= 3
        return best

    def fit(self, size: int, rounds: int) -> Floats:
        multipliers: Floats = np.ones(size)
        for _ in range(rounds):
            jacobian = self.jacobian(multipliers)
            multipliers = self._improve(multipliers, jacobian, self.residuals, STEPS_PER_JACOBIAN)
        return multipliers

    def fit_relative_error(self, size: int, steps: int) -> Floats:
        """On one Jacobian, for terms that add to a latency, and so to its relative error."""

        def errors(multipliers: Floats) -> Floats:
            return np.expm1(self.residuals(multipliers))

        start: Floats = np.ones(size)
        # Each is doubled, so that one which is a floor is felt where it comes to bind.
        jacobian = (np.array([errors(start + step) for step in np.eye(size)]) - errors(start)).T
        return self._improve(start, jacobian, errors, steps)

    def _loss(self, multipliers: Floats, residuals: Floats) -> float:
        sizes = self.outlier * np.arctan(np.hypot(residuals, TYPICAL_ERROR) / self.outlier)
        return float(self.trust @ sizes + self.prior * np.square(multipliers - 1).sum() / 2)

    def _step(self, start: Floats, residuals: Floats, jacobian: Floats) -> Floats:
        """Towards the least `_loss` if residuals were linear, by reweighted least squares."""
        design = np.vstack((jacobian, np.eye(len(start))))
        target = np.concatenate((-residuals, 1 - start))
        bounds = (SMALLEST_MULTIPLIER - start, np.inf)
        step: Floats = np.zeros(len(start))
        for _ in range(30):
            sizes = np.hypot(residuals + jacobian @ step, TYPICAL_ERROR)
            pull = self.trust / sizes / (1 + (sizes / self.outlier) ** 2)
            scale = np.sqrt(np.concatenate((pull, np.full(len(start), self.prior))))
            step = lsq_linear(design * scale[:, None], target * scale, bounds).x
        return step
