"""From one run's steps to a measured profile. Runs are never pooled."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from calibration.steps.composed import (
    all_reduce,
    architecture,
    attention_ms,
    bundled_cost,
    side_by_side,
    usual_cost,
    vllm_version,
)
from calibration.steps.live import FIRST_TOKEN, at_the_mean, doubts, with_front_end
from calibration.steps.regression import ATTENTION_TERMS, TERM_WORDS, StepFit, fit_steps
from calibration.steps.windows import with_windows
from planner.catalog.gpus import GPUS
from planner.catalog.split import Split
from planner.cost.profile import Coverage, Profile, Target
from planner.cost.roofline import Rank
from planner.cost.select import scheduler_named
from planner.cost.step import TERMS, StepCost
from planner.cost.work import LARGEST_GRAPH
from planner.errors import InputError
from planner.store.store import Store
from planner.store.tables import Run

FEW_STEPS = 50
POOR_FIT = 0.15
MISLABELLED = 0.1  # with more of its steps beating the roofline, a run is of some other set-up

ONE_RANK = (
    "The steps are those of one data-parallel rank, and hold its waits for the others. A replay "
    "adds its own waits, so it errs on the slow side."
)


@dataclass(frozen=True)
class Calibration:
    run: Run
    profile: Profile
    fit: StepFit
    warnings: tuple[str, ...]  # the profile's caveats, and what matters only to whoever fits it


def all_steps(store: Store, run: Run) -> pd.DataFrame:
    """With the largest CUDA graph of the engine that took them, which is vLLM's own if unknown."""
    return store.steps(run).assign(largest_graph=run.details.get("largest_graph", LARGEST_GRAPH))


def timed_steps(store: Store, run: Run) -> pd.DataFrame:
    steps = all_steps(store, run)
    return with_windows(steps[steps.status == "ok"].reset_index(drop=True), architecture(run))


def fit_run(store: Store, run: Run, composed_attention: bool = False) -> Calibration:
    """With `composed_attention`, vLLM's attention times take the place of the measured ones."""
    steps, tp = timed_steps(store, run), run.tp or 1
    model = architecture(run)
    bundled = bundled_cost(model, run.gpu, tp, vllm_version(run))
    composed = bundled.step if bundled else None
    one_shard = "all_reduce" in run.details  # the harness times neither that nor the host
    engine, caveats = run.engine, list(run.details.get("caveats", ()))
    rank = Rank(model, GPUS[run.gpu], Split(tp)) if composed and model else None
    if rank and 0 < (impossible := _beat_the_roofline(steps, rank)).mean() < MISLABELLED:
        steps = steps[~impossible].reset_index(drop=True)
        caveats.append(
            f"Steps that beat the GPU's roofline were left out: {impossible.sum():,} of them. "
            "Their token counts may include cache hits."
        )
    if composed_attention:
        steps = _with_composed_attention(steps, composed, run)
        engine += ", its attention times replaced by those of vLLM's kernels"

    prior = _with_all_reduce(composed, run, -1)[0] if composed and one_shard else composed
    fit = fit_steps(steps, bool(run.details.get("graph_padding")), prior)
    samples = all_steps(store, run)
    if (samples.status == FIRST_TOKEN).any():
        fit = at_the_mean(fit)
    cost, label = _with_all_reduce(fit.cost, run, 1)
    caveats += [label] if label else []
    band = fit.band()
    if run.gpu == "cpu":
        caveats.append("These are a CPU's times. They say nothing about any GPU.")
    else:
        usual = usual_cost(model, run.gpu, tp)
        cost = _with_overheads(cost, usual.step, host=one_shard)
        if one_shard:  # held-out error says nothing of the difference between engines
            gap = _gap(run, steps) if composed else None
            band = max(band, usual.band, min(abs(gap or 0), 1))
            caveats.append(_not_vllm(engine, gap))
            if model and model.top_p:
                caveats.append(
                    "These steps sort the vocabulary for top-p, as vLLM did before 0.17, so large "
                    "decode steps are slower than a newer release's. --profile bundled has no sort."
                )
    if rank and (least := rank.floored(cost)) != cost:
        cost = least
        caveats.append(
            "Part of the fit beat the GPU's roofline and was raised to it, after the error was "
            "scored. Check the GPU, model, TP and precision that the steps are labelled with."
        )
    lasting, passing = _doubts(fit, lent=composed is not None)
    cost, ttft_error = with_front_end(cost, samples)
    caveats += lasting + doubts(samples, cost)

    errors = fit.errors().set_index("phase")["mean"]
    if ttft_error is not None:
        errors["idle TTFT"] = ttft_error
    target: dict[str, Any] = {
        name: getattr(run, name) for name in ("model", "tp", "quantization", "kv_cache_dtype")
    }
    settings = run.details.get("settings", {})
    ranks = target["data_parallel_size"] = settings.get("data_parallel_size", 1)
    target["enable_expert_parallel"] = (
        bool(settings.get("enable_expert_parallel")) and tp * ranks > 1
    )
    if ranks > 1:
        caveats.append(ONE_RANK)
    profile = Profile(
        name=f"{run.gpu}-{run.model}-tp{tp}-run{run.id}",
        source="measured",
        gpu=run.gpu,
        engine=engine,
        scheduler=scheduler_named(run.engine),
        band=round(min(band, 10), 4),
        coverage=Coverage(
            tokens=int((steps.prefill_tokens + steps.decode_requests).max()),
            sequences=int((steps.prefill_requests + steps.decode_requests).max()),
            kv_tokens=int(steps.kv_tokens.max()),
        ),
        held_out_error={phase: round(float(error), 4) for phase, error in errors.items()},
        provenance=(
            f"Fitted to {len(steps):,} whole steps on {run.device or run.gpu}, from {run.origin}.",
        ),
        caveats=tuple(caveats),
        target=Target(**target),
        step=cost,
    )
    return Calibration(run, profile, fit, (*caveats, *passing))


def _beat_the_roofline(steps: pd.DataFrame, rank: Rank) -> pd.Series:
    tokens = (steps.prefill_tokens + steps.decode_requests).to_numpy(float)
    return steps.step_ms < rank.least_curve_ms(tokens)


def _doubts(fit: StepFit, lent: bool) -> tuple[list[str], list[str]]:
    """Sentences that every plan should repeat, and those for whoever runs the fit."""
    lasting, passing = [], []
    for name in fit.unidentified:
        sentence = f"The samples cannot identify {TERM_WORDS[name]}"
        if name not in ATTENTION_TERMS:
            passing.append(f"{sentence} apart from batch size, so the token curve carries it.")
        elif lent:
            lasting.append(f"{sentence}, so it comes from the bundled profile.")
        else:
            lasting.append(f"{sentence}, so it is zero and long contexts will look too fast.")
    if len(fit.residuals) < FEW_STEPS:
        lasting.append(f"Only {len(fit.residuals)} steps were timed. Measure for longer.")
    passing += [
        f"Held-out error on {phase} steps is {error:.0%}. --plot shows whether a few outliers "
        "cause that, or the fit."
        for phase, error in fit.errors().set_index("phase")["mean"].drop("all").items()
        if error > POOR_FIT
    ]
    return lasting, passing


def _with_composed_attention(
    steps: pd.DataFrame, composed: StepCost | None, run: Run
) -> pd.DataFrame:
    if not composed or steps.attention_ms.isna().any():
        raise InputError(
            "--composed-attention needs a run of the harness on a built-in GPU, "
            f"and run {run.id} is not one. Leave the option out."
        )
    # The least attention time is that of launching its kernels, which vLLM pays too.
    varying = steps.attention_ms - steps.attention_ms.min()
    return steps.assign(
        step_ms=steps.step_ms - varying + attention_ms(composed, steps),
    )


def _with_all_reduce(cost: StepCost, run: Run, sign: int) -> tuple[StepCost, str | None]:
    """All-reduce depends on tokens alone, so it is part of the curve."""
    first, last = cost.curve_tokens[0], cost.curve_tokens[-1]
    powers = [2**power for power in range(last.bit_length()) if 2**power > first]
    tokens = np.union1d(cost.curve_tokens, powers)
    times, label = all_reduce(run, tokens)
    if not times.any():
        return cost, label
    curve = np.maximum.accumulate(np.maximum(cost.curve(tokens) + sign * times, 0))
    sizes = tuple(map(int, tokens))
    return replace(cost, curve_tokens=sizes, curve_ms=tuple(curve.tolist())), label


def _with_overheads(cost: StepCost, usual: StepCost, host: bool) -> StepCost:
    """No step holds the front end's time. An engine's own steps already hold the host's."""
    kinds = ("frontend", "host") if host else ("frontend",)
    return replace(cost, **{name: getattr(usual, name) for name in TERMS if name.startswith(kinds)})


def _gap(run: Run, steps: pd.DataFrame) -> float:
    """How much slower the steps are than composed ones, in the phase where they differ most."""
    both = side_by_side(run, steps)
    return float(max(both.measured_ms / both.composed_ms - 1, key=abs))


def _not_vllm(engine: str, gap: float | None) -> str:
    sentence = f"Steps were timed in {engine}, not in vLLM; host time is from the bundled profile."
    if gap is None:
        return f"{sentence} On this GPU, how far the two differ is not known."
    return (
        f"{sentence} They are up to {abs(gap):.0%} {'slower' if gap > 0 else 'faster'} than steps "
        "composed from vLLM's kernels, and the error band is at least that wide."
    )
