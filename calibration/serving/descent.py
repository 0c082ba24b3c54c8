"""Fits a few multipliers so that replays match measured runs.

Replays are slow and a little rough, so this is Gauss-Newton on wide finite differences, with each
Jacobian used for several steps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from calibration.serving.predict import Pricing, predict_all
from calibration.serving.runs import Load, Run
from planner.cost.step import Floats

PROBE = 0.15  # all in logarithms
LONGEST_STEP = 1.0
TYPICAL_ERROR, OUTLIER = 0.02, 0.3  # below one an error counts squared; beyond the other, hardly
STEPS_PER_JACOBIAN = 3


def weights(run: Run) -> dict[str, float]:
    """How far each figure of a run is to be trusted as a measure of step cost."""
    if run.saturated:
        trust = {"throughput_rps": 1.0, "tpot_mean_ms": 0.2}
    elif isinstance(run.load, Load) and run.load.arrival == "closed" and not run.load.duration_s:
        trust = {"tpot_mean_ms": 0.3}  # its TTFT depends on how long it ran
    else:
        trust = {"tpot_mean_ms": 1.0, "ttft_mean_ms": 0.6}
    known = {metric: weight for metric, weight in trust.items() if metric in run.measured}
    return known or dict.fromkeys(run.measured, 0.3)


@dataclass
class Descent:
    runs: Sequence[Run]
    pricing: Callable[[Floats], Pricing]  # of the multipliers
    prior: float  # the pull of each multiplier towards 1
    tick: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        rows = [(i, *item) for i, run in enumerate(self.runs) for item in weights(run).items()]
        self.figures = [(index, metric) for index, metric, _ in rows]
        self.owners = np.array([index for index, *_ in rows])
        self.trust = np.array([weight for *_, weight in rows])

    def residuals(self, logs: Floats) -> Floats:
        predicted = predict_all(self.runs, self.pricing(np.exp(logs)))
        self.tick()
        ratios = [predicted[i].get(m, 0) / self.runs[i].measured[m] for i, m in self.figures]
        return np.log(np.clip(ratios, 0.01, 100))

    def jacobian(self, logs: Floats) -> Floats:
        here = self.residuals(logs)
        probes = [self.residuals(logs + step) for step in PROBE * np.eye(len(logs))]
        return np.transpose(np.subtract(probes, here)) / PROBE

    def improve(
        self, logs: Floats, jacobian: Floats, among: Sequence[bool] | None = None
    ) -> Floats:
        """Step downhill on the runs marked in `among`, or on all."""
        trust = self.trust * (1 if among is None else np.array(among)[self.owners])
        here, length = self.residuals(logs), 1.0
        for _ in range(STEPS_PER_JACOBIAN):
            trial = logs + length * self._step(logs, here, jacobian, trust)
            there = self.residuals(trial)
            if self._loss(trial, there, trust) < self._loss(logs, here, trust):
                logs, here = trial, there
            else:
                length /= 3
        return logs

    def fit(self, size: int, rounds: int) -> Floats:
        logs = np.zeros(size)
        for _ in range(rounds):
            logs = self.improve(logs, self.jacobian(logs))
        return logs

    def _loss(self, logs: Floats, residuals: Floats, trust: Floats) -> float:
        sizes = OUTLIER * np.arctan(np.hypot(residuals, TYPICAL_ERROR) / OUTLIER)
        return float(trust @ sizes + self.prior * logs @ logs / 2)

    def _step(self, logs: Floats, residuals: Floats, jacobian: Floats, trust: Floats) -> Floats:
        """The least of `_loss` if residuals were linear, by reweighted least squares."""
        step = np.zeros(len(logs))
        for _ in range(30):
            sizes = np.hypot(residuals + jacobian @ step, TYPICAL_ERROR)
            pull = jacobian.T * (trust / sizes / (1 + (sizes / OUTLIER) ** 2))
            curvature = pull @ jacobian + self.prior * np.eye(len(logs))
            step = np.linalg.solve(curvature, -pull @ residuals - self.prior * logs)
        return step / max(1.0, np.abs(step).max() / LONGEST_STEP)
