"""What the bundled profiles lend to a run, and how the two compare."""

import re
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from calibration.harness.records import OK
from calibration.steps.importers import known_model, read_architecture
from calibration.steps.regression import ATTENTION_TERMS, phases, predict, work
from planner.catalog.gpus import GPUS
from planner.catalog.model import Model
from planner.catalog.precision import KvCacheDtype, Precision, Quantization
from planner.cost.bundled import bundled_profile
from planner.cost.profile import Cost
from planner.cost.select import Costs, scheduler_named
from planner.cost.step import TERMS, Floats, StepCost, continued
from planner.cost.top_p import SORTING_VLLM
from planner.cost.work import Work, host_time, launch_time
from planner.deployment import Deployment
from planner.engines import deploy
from planner.errors import InputError
from planner.store.tables import Run


def architecture(run: Run) -> Model | None:
    if facts := run.details.get("architecture"):
        return read_architecture(facts, f"The model of run {run.id}")
    if "setup" in run.details:  # timed by servecast, which did not know the model
        return None
    model = known_model(str(run.details.get("label", run.model)))
    if not model:
        return None
    if run.quantization != model.quantization:
        model = model.quantized(Precision(cast(Quantization, run.quantization)), model.unquantized)
    return replace(model, kv_cache_dtype=cast(KvCacheDtype, run.kv_cache_dtype))


def vllm_version(run: Run) -> str | None:
    """The release that samples as the run's engine did, where that is known."""
    if "all_reduce" in run.details:  # the harness, whose first revision sorted for top-p
        return None if "revision" in run.details else SORTING_VLLM
    named = re.search(r"vllm\W*v?(\d+\.\d+)", run.engine.lower())
    return named[1] if named else None


def bundled_cost(
    model: Model | None,
    gpu: str,
    tp: int,
    version: str | None = None,
    scheduler: str = "",
    **layout: Any,
) -> Cost | None:
    """None unless the GPU is built in and the model can run on it."""
    if not model or gpu not in GPUS:
        return None
    engine: dict[str, Any] = {"scheduler": scheduler or "vllm", "engine_version": version}
    try:
        return Costs().of(Deployment(model=model, gpu=GPUS[gpu], tp=tp, **engine, **layout))
    except InputError:
        return None


def layout_of(run: Run) -> dict[str, Any]:
    settings = run.details.get("settings", {})
    ranks = settings.get("data_parallel_size", 1)
    dealt = bool(settings.get("enable_expert_parallel")) and (run.tp or 1) * ranks > 1
    return {"data_parallel_size": ranks, "enable_expert_parallel": dealt}


def bundled_for(run: Run) -> Cost | None:
    """What a plan would use for the run's deployment, had nothing been measured."""
    engine = vllm_version(run), scheduler_named(run.engine)
    return bundled_cost(architecture(run), run.gpu, run.tp or 1, *engine, **layout_of(run))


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


def served_ms(cost: StepCost, done: Work, own_ms: Floats, all_tokens: ArrayLike) -> Floats:
    """A step under asynchronous scheduling, from its rank's GPU time and all ranks' tokens."""
    rates, gpu_ms = cost.rates(), own_ms + cost.shared(all_tokens)
    total: Floats = np.max([gpu_ms, launch_time(rates, done), host_time(rates, done)], axis=0)
    return total


def engine_ms(cost: StepCost, steps: pd.DataFrame, ranks: int) -> Floats:
    """Any other rank is taken to decode as many as the one recorded."""
    tokens = steps.prefill_tokens + ranks * steps.decode_requests
    return served_ms(cost, work(steps), predict(cost, steps), tokens)


def as_timed(cost: StepCost, run: Run, steps: pd.DataFrame) -> Floats:
    """The cost's time for steps of this run. The harness times only the GPU."""
    if "all_reduce" in run.details:
        return predict(cost, steps)
    return engine_ms(cost, steps, layout_of(run)["data_parallel_size"])


def phase_gap(phase: pd.Series, measured_ms: pd.Series, other_ms: Floats) -> float:
    """How much slower the measured steps are, in the phase where they differ most."""
    sums = pd.DataFrame({"measured": measured_ms, "other": other_ms}).groupby(phase).sum()
    return float(max(sums.measured / sums.other - 1, key=abs))


def all_reduce(run: Run, tokens: Floats, as_vllm: bool = False) -> tuple[Floats, str | None]:
    """What a step of the harness's one shard lacks, and a sentence on where that came from."""
    model, tp, none = architecture(run), run.tp or 1, np.zeros(len(tokens))
    if tp == 1 or not model or "all_reduce" not in run.details:
        return none, None
    calls = model.sublayers + 1  # after each mixer and MLP, and after the embedding
    kernels = bundled_profile(GPUS[run.gpu]).kernels if run.gpu in GPUS else None
    if table := run.details["all_reduce"]:
        rising = np.maximum.accumulate(table["ms"])
        times = continued(tokens, table["tokens"], rising)
        label = (
            f"All-reduce was timed between {tp} ranks with {table['backend']}, apart from steps."
        )
        if as_vllm and kernels:
            # The largest message shows this machine's links. vLLM's own kernel is for small ones.
            own = kernels.all_reduce_ms(tp, 2 * model.hidden * np.r_[tokens, table["tokens"][-1]])
            times = np.minimum(times, own[:-1] * rising[-1] / own[-1])
            label += " Small messages take the time of vLLM's own kernel, scaled to these links."
        return calls * times, label
    if not kernels:
        return none, (
            f"All-reduce is missing: it was not timed, and {run.gpu} has no bundled profile. "
            f"Run the harness under torchrun with {tp} ranks."
        )
    times = calls * kernels.all_reduce_ms(tp, 2 * model.hidden * tokens)
    return times, "All-reduce was not timed here: it comes from the bundled profile."


def side_by_side(run: Run, steps: pd.DataFrame, fitted: StepCost | None = None) -> pd.DataFrame:
    """Mean milliseconds by phase, as measured, fitted and composed. NaN where unknown."""
    tokens = (steps.prefill_tokens + steps.decode_requests).to_numpy(float)
    composed = bundled_for(run)
    times = pd.DataFrame(
        {
            "measured_ms": steps.step_ms + all_reduce(run, tokens)[0],
            "measured_attention_ms": steps.attention_ms,
            "fitted_ms": as_timed(fitted, run, steps) if fitted else np.nan,
            "composed_ms": as_timed(composed.step, run, steps) if composed else np.nan,
            "composed_attention_ms": attention_ms(composed.step, steps) if composed else np.nan,
        }
    )
    by_phase = times.groupby(phases(steps).where(steps.status == OK, steps.status).rename("phase"))
    return by_phase.mean().assign(steps=by_phase.size()).reset_index()
