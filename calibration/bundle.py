"""Regenerates the bundled profiles: `python -m calibration.bundle REFERENCE_DATA`."""

import json
import sys
import tempfile
from collections import defaultdict
from dataclasses import asdict, astuple, replace
from pathlib import Path

import numpy as np

from calibration.kernels.fit import composed_band, fit_kernels
from calibration.kernels.tables import import_kernels
from calibration.serving.descent import Descent
from calibration.serving.predict import Pricing, shortened
from calibration.serving.runs import BenchmarkRun
from calibration.serving.table import read_runs
from calibration.serving.validation import Compared, compare, errors
from planner.catalog.gpus import GPUS
from planner.cost.bundled import FOLDER, Overheads, Serving
from planner.cost.compose import KINDS, composed_cost, kind_of
from planner.cost.profile import Profile
from planner.cost.step import Floats
from planner.engines import deploy
from planner.store.store import open_store

COMMAND = "Regenerate with `make profiles`."
KERNEL_CREDIT = "Kernel times: NVIDIA, ai-dynamo/aiconfigurator at 095f58a5, Apache-2.0."
TABLES = {
    "h100_sweeps": "llm-inferno/model-trainer at 047f0ae0, Apache-2.0",
    "h100_cache_hits": "inference-sim/training at ed5c1d26",
    "closed_loop": "NVIDIA, ai-dynamo/aiconfigurator at 095f58a5, Apache-2.0",
}
# Its TTFT rises by half a step once the engine is busy; with async scheduling, by one and a half.
SYNCHRONOUS_SERVER = "llm-inferno meta-llama/Llama-3.1-8B"
# Orders of magnitude, from which the fit starts.
GUESS = Overheads(
    layer_ms=0.01,
    activation_passes=2,
    logit_passes=10,
    top_p_ms=0.3,
    top_p_passes=80,
    prefill_layer_ms=0.01,
    attention_setup=0.5,
    throttling=0.1,
    host_ms=0.3,
    host_workers_ms=1,
    host_sequence_ms=0.004,
    frontend_ms=6,
    frontend_token_ms=0.001,
    frontend_sequence_ms=0.05,
)
ROUNDS, PRIOR = 2, 0.1
BAND_QUANTILE = 0.9
# A run that is off by more had some unrecorded setting, which no band on step cost describes.
UNEXPLAINED = 0.5


def main(data: Path) -> None:
    profiles = {gpu: _kernel_profile(data, gpu) for gpu in GPUS}

    def pricing(multipliers: Floats) -> Pricing:
        overheads = Overheads(*(multipliers * astuple(GUESS)).tolist())
        return lambda d: composed_cost(profiles[d.gpu.name if d.gpu else ""], d, overheads)

    size = len(astuple(GUESS))
    tables = {name: _scored_runs(data, name) for name in TABLES}
    runs = [run for table in tables.values() for run in table]
    # Runs of quantized and expert models lack too many settings to fit to. They only test.
    fitted = [run for run in runs if kind_of(deploy(run.settings)) in KINDS[:2]]
    descent = Descent([shortened(run, 1000) for run in fitted], pricing, PRIOR)
    best = descent.fit(size, ROUNDS)

    # Each model is predicted with terms fitted on the others alone.
    jacobian, held_out = descent.jacobian(best), []
    for model in dict.fromkeys(map(_model, runs)):
        others = [_model(run) != model for run in fitted]
        without = best if all(others) else descent.improve(best, jacobian, others)
        held_out += compare([run for run in runs if _model(run) == model], pricing(without))

    serving = Serving(
        Overheads(*(float(f"{term:.3g}") for term in best * astuple(GUESS))),
        _bands(held_out),
        _held_out_errors(tables, held_out),
        (*(f"Fitted to {name}.csv: {credit}." for name, credit in TABLES.items()), COMMAND),
    )
    (FOLDER / "serving.json").write_text(json.dumps(asdict(serving), indent=1) + "\n")
    for gpu, profile in profiles.items():
        banded = replace(profile, band=composed_band(gpu, serving.bands[KINDS[0]]))
        (FOLDER / f"{gpu}.json").write_text(banded.to_json())


def _kernel_profile(data: Path, gpu: str) -> Profile:
    (folder,) = (data / "kernels").glob(f"{gpu}*")
    with tempfile.TemporaryDirectory() as scratch, open_store(f"{scratch}/kernels.db") as store:
        import_kernels(store, folder)
        profile = fit_kernels(store, gpu)
    return replace(profile, name=gpu, provenance=(KERNEL_CREDIT, *profile.provenance, COMMAND))


def _scored_runs(data: Path, name: str) -> list[BenchmarkRun]:
    return [
        replace(run, settings={**run.settings, "async_scheduling": False})
        if run.server == SYNCHRONOUS_SERVER
        else run
        for run in read_runs(data / "serving" / f"{name}.csv", {}) or []
        if run.scored
    ]


def _model(run: BenchmarkRun) -> str:
    model = deploy(run.settings).model
    return model.name if model else ""


def _bands(held_out: list[Compared]) -> dict[str, float]:
    """A kind of deployment with less evidence never gets a narrower band."""
    misses = [(kind_of(deploy(c.run.settings)), c.miss) for c in held_out]
    quantiles = [
        np.quantile(
            [miss for of, miss in misses if of == kind and miss < UNEXPLAINED], BAND_QUANTILE
        )
        for kind in KINDS
    ]
    return dict(zip(KINDS, np.maximum.accumulate(quantiles).round(3).tolist(), strict=True))


def _held_out_errors(
    tables: dict[str, list[BenchmarkRun]], held_out: list[Compared]
) -> dict[str, dict[str, float]]:
    bands, found = _bands(held_out), {}
    for name, runs in tables.items():
        rows = [one for one in held_out if one.run in runs]
        for group in dict.fromkeys(one.group for one in rows):
            members = [one for one in rows if one.group == group]
            models = defaultdict(list, all=members)
            for one in members:
                models[_model(one.run)].append(one)
            for model, chosen in models.items():
                inside = [c.miss <= bands[kind_of(deploy(c.run.settings))] for c in chosen]
                figures = {metric: e["error"] for metric, e in errors(chosen).items()}
                figures |= {"runs": len(chosen), "inside_band": sum(inside) / len(inside)}
                found[f"{name}/{group}/{model}"] = {k: round(v, 3) for k, v in figures.items()}
    return found


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
