"""What the bundled profiles lend to a run, and how the two compare."""

import re
from dataclasses import replace
from typing import cast

import numpy as np
import pandas as pd

from calibration.steps.importers import known_model, read_architecture
from calibration.steps.regression import ATTENTION_TERMS, phases, predict
from planner.catalog.gpus import GPUS
from planner.catalog.model import Model
from planner.catalog.precision import KvCacheDtype, Precision, Quantization
from planner.cost.bundled import bundled_profile
from planner.cost.profile import Cost
from planner.cost.select import Costs
from planner.cost.step import TERMS, Floats, StepCost, continued
from planner.cost.top_p import SORTING_VLLM
from planner.deployment import Deployment
from planner.engines import deploy
from planner.errors import InputError
from planner.store.tables import Run


def architecture(run: Run) -> Model | None:
    if facts := run.details.get("architecture"):
        return read_architecture(facts, f"The model of run {run.id}")
    model = known_model(str(run.details.get("label", run.model)))
    if not model:
        return None
    if run.quantization != model.quantization:
        model = model.quantized(Precision(cast(Quantization, run.quantization)), model.unquantized)
    return replace(model, kv_cache_dtype=cast(KvCacheDtype, run.kv_cache_dtype))


def vllm_version(run: Run) -> str | None:
    """The release that samples as the run's engine did, where that is known."""
    if "all_reduce" in run.details:  # the harness, which sorts for top-p
        return SORTING_VLLM
    named = re.search(r"vllm\W*v?(\d+\.\d+)", run.engine.lower())
    return named[1] if named else None


def bundled_cost(model: Model | None, gpu: str, tp: int, version: str | None = None) -> Cost | None:
    """None unless the GPU is built in and the model can run on it."""
    if not model or gpu not in GPUS:
        return None
    try:
        return Costs().of(Deployment(model=model, gpu=GPUS[gpu], tp=tp, engine_version=version))
    except InputError:
        return None


def usual_cost(model: Model | None, gpu: str, tp: int) -> Cost:
    """The bundled cost, or a stand-in for purposes that hardly depend on the GPU or the model."""
    return (
        bundled_cost(model, gpu, tp)
        or bundled_cost(model, "h100", tp)
        or Costs().of(deploy({"model": "llama-3.1-8b", "gpu": "h100", "tp": min(tp, 2)}))
    )


def attention_ms(cost: StepCost, steps: pd.DataFrame) -> Floats:
    others = {name: 0.0 for name in TERMS if name not in ATTENTION_TERMS}
    alone = replace(cost, curve_tokens=(0, 1), curve_ms=(0.0, 0.0), **others)  # type: ignore[arg-type]
    return predict(alone, steps)


def all_reduce(run: Run, tokens: Floats) -> tuple[Floats, str | None]:
    """What a step of the harness's one shard lacks, and a sentence on where that came from."""
    model, tp, none = architecture(run), run.tp or 1, np.zeros(len(tokens))
    if tp == 1 or not model or "all_reduce" not in run.details:
        return none, None
    calls = model.sublayers + 1  # after each mixer and MLP, and after the embedding
    if table := run.details["all_reduce"]:
        rising = np.maximum.accumulate(table["ms"])
        label = (
            f"All-reduce was timed between {tp} ranks with {table['backend']}, apart from steps."
        )
        return calls * continued(tokens, table["tokens"], rising), label
    kernels = bundled_profile(GPUS[run.gpu]).kernels if run.gpu in GPUS else None
    if not kernels:
        return none, (
            f"All-reduce is missing: it was not timed, and {run.gpu} has no bundled profile. "
            f"Run the harness under torchrun with {tp} ranks."
        )
    times = calls * kernels.all_reduce_ms(tp, 2 * model.hidden * tokens)
    return times, "All-reduce was not timed here: it comes from the bundled profile."


def side_by_side(run: Run, steps: pd.DataFrame) -> pd.DataFrame:
    """Mean milliseconds by phase, as measured and as composed. NaN where unknown."""
    tokens = (steps.prefill_tokens + steps.decode_requests).to_numpy(float)
    composed = bundled_cost(architecture(run), run.gpu, run.tp or 1, vllm_version(run))
    times = pd.DataFrame(
        {
            "measured_ms": steps.step_ms + all_reduce(run, tokens)[0],
            "measured_attention_ms": steps.attention_ms,
            "composed_ms": predict(composed.step, steps) if composed else np.nan,
            "composed_attention_ms": attention_ms(composed.step, steps) if composed else np.nan,
        }
    )
    by_phase = times.groupby(phases(steps).rename("phase"))
    return by_phase.mean().assign(steps=by_phase.size()).reset_index()
