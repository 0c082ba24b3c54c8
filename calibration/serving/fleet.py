"""Fits the terms of other engines and newer models to the fleet table, without each model."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from calibration.serving.descent import Descent
from calibration.serving.predict import Pricing
from calibration.serving.runs import BenchmarkRun, Load
from calibration.serving.table import read_runs
from calibration.serving.terms import PRIOR, START, pricing
from calibration.serving.validation import compare_or_pass
from planner.cost.bundled import ENGINES, Overheads
from planner.cost.step import Floats, StepCost

CREDIT = (
    "Fitted to fleet/runs.csv: SemiAnalysis's InferenceX runs and NVIDIA's, from "
    "ai-dynamo/aiconfigurator at 095f58a5 and SemiAnalysisAI/InferenceX-app at cac6246 and 528c414."
)
Terms = Mapping[str, Overheads]  # by engine

# Each term, and the engines that share one value of it. vLLM keeps its others from the H100 runs,
# and the other engines keep theirs at the start.
_OTHERS = ENGINES[1:]
FITTED = (
    *((name, _OTHERS) for name in ("layer_ms", "activation_passes")),
    *((name, _OTHERS) for name in ("frontend_ms", "frontend_token_ms")),
    *(("eager_launch_ms", (engine,)) for engine in ENGINES),
    *((name, ENGINES) for name in ("mixer_layer_ms", "routing_variety")),
)
WEIGHTS = {"tpot_mean_ms": 1.0, "ttft_mean_ms": 0.4}  # as repeats of a run agree
STEPS, OUTLIER = 3, 1.0
# No model may outvote the others, and the largest runs take too long to replay so often.
MOST_OF_A_GROUP, MOST_TOKENS = 32, 300_000


@dataclass(frozen=True)
class FleetRun:
    run: BenchmarkRun
    model: str  # the runs of one are held out together
    gpu: str
    engine: str
    two_pools: bool
    peer: dict[str, float]  # AISimulate's estimates; none where it refused

    @property
    def nvidia(self) -> bool:
        return not self.gpu.startswith("mi")


def fleet_runs(data: Path) -> list[FleetRun]:
    """The scored ones."""
    path = data / "fleet" / "runs.csv"
    peer = pd.read_csv(path.with_name("peer_estimates.csv"), index_col="run_id")[list(WEIGHTS)]
    estimates = peer.dropna().to_dict("index")
    rows = pd.read_csv(path).to_dict("records")
    labels = ("model", "gpu", "engine", "disaggregated")
    return [
        FleetRun(run, *map(row.__getitem__, labels), estimates.get(run.name, {}))  # type: ignore[call-arg]
        for run, row in zip(read_runs(path, {}) or [], rows, strict=True)
        if run.scored
    ]


def sample(runs: Sequence[FleetRun], most: int = MOST_OF_A_GROUP) -> list[FleetRun]:
    """Small NVIDIA runs of each model, engine and number of pools, in the order of random ids."""
    groups = defaultdict(list)
    for one in sorted(runs, key=lambda one: one.run.name):
        load = one.run.load
        assert isinstance(load, Load) and load.concurrency
        if one.nvidia and load.concurrency * load.output_tokens <= MOST_TOKENS:
            groups[one.model, one.engine, one.two_pools].append(one)
    return [one for group in groups.values() for one in group[:most]]


def fitter(runs: Sequence[FleetRun]) -> Callable[[Overheads, str | None], Terms]:
    """A function that fits from scratch, given vLLM's terms and the model to leave out."""
    replayed: dict[tuple[int, StepCost], dict[str, float]] = {}
    answered, _ = compare_or_pass([one.run for one in runs], pricing(dict.fromkeys(ENGINES, START)))
    names = {one.run.name for one in answered}

    def fit(vllm: Overheads, without: str | None) -> Terms:
        def priced(multipliers: Floats) -> Pricing:
            return pricing(_terms(vllm, multipliers))

        seen = [one.run for one in runs if one.model != without and one.run.name in names]
        descent = Descent(
            seen, priced, PRIOR, replayed=replayed, weights=lambda _: WEIGHTS, outlier=OUTLIER
        )
        return _terms(vllm, descent.fit_relative_error(len(FITTED), STEPS))

    return fit


def _terms(vllm: Overheads, multipliers: Floats) -> Terms:
    terms = dict.fromkeys(ENGINES, START) | {ENGINES[0]: vllm}
    for (name, engines), multiplier in zip(FITTED, multipliers, strict=True):
        value = float(f"{multiplier * getattr(START, name):.3g}")
        terms |= {engine: replace(terms[engine], **{name: value}) for engine in engines}
    return terms
