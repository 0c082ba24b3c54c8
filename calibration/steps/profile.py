"""From one run's steps to a measured profile. Runs are never pooled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd

from calibration.harness.records import OK, REPLAYED
from calibration.steps.composed import (
    architecture,
    as_timed,
    bundled_cost,
    bundled_for,
    layout_of,
    phase_gap,
    usual_cost,
    vllm_version,
)
from calibration.steps.live import at_the_mean, doubts, with_front_end
from calibration.steps.regression import (
    ATTENTION_TERMS,
    TERM_WORDS,
    StepFit,
    fit_steps,
    phases,
    predict,
    require_enough,
)
from calibration.steps.substitute import as_engine, has_substitutes, lent_top_p
from calibration.steps.verdict import incomplete, unlike_an_engine, worse
from calibration.steps.windows import with_windows
from planner.catalog.gpus import GPUS
from planner.catalog.split import Split
from planner.cost.profile import Coverage, Profile, Target
from planner.cost.roofline import Rank
from planner.cost.select import scheduler_named
from planner.cost.step import TERMS, StepCost
from planner.cost.work import LARGEST_GRAPH
from planner.store.store import Store
from planner.store.tables import Run

FEW_STEPS = 50
POOR_FIT = 0.15
MISLABELLED = 0.1  # with more of its steps beating the roofline, a run is of some other set-up
RAW = "-raw"  # ends the name of a profile that keeps PyTorch's times

SORTED = (
    "These steps sort the vocabulary for top-p, as vLLM did before 0.17, so large decode steps are "
    "slower than a newer release's. A new run has no sort."
)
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


def timed_steps(store: Store, run: Run, statuses: Sequence[str] = (OK,)) -> pd.DataFrame:
    steps = all_steps(store, run)
    steps = steps[steps.status.isin(statuses)].reset_index(drop=True)
    return with_windows(steps, architecture(run))


def fit_run(store: Store, run: Run, raw: bool = False) -> Calibration:
    """With `raw`, a run of the harness keeps PyTorch's times where they are not vLLM's."""
    steps, tp = timed_steps(store, run), run.tp or 1
    model, layout, bundled = architecture(run), layout_of(run), bundled_for(run)
    in_pytorch = "all_reduce" in run.details  # which times neither that nor the host
    engine, caveats = run.engine, list(run.details.get("caveats", ()))
    one_rank = bundled_cost(model, run.gpu, tp, vllm_version(run))
    rank = Rank(model, GPUS[run.gpu], Split(tp)) if one_rank and model else None
    if rank and 0 < (impossible := _beat_the_roofline(steps, rank)).mean() < MISLABELLED:
        steps = steps[~impossible].reset_index(drop=True)
        caveats.append(
            f"Steps that beat the GPU's roofline were left out: {impossible.sum():,} of them. "
            "Their token counts may include cache hits."
        )
    require_enough(steps)
    steps, substitutions = as_engine(run, steps, raw)
    caveats += substitutions
    if replaced := not raw and has_substitutes(run):
        engine += ", its own kernels replaced by vLLM's"

    prior = one_rank.step if one_rank else None
    fit = fit_steps(steps, bool(run.details.get("graph_padding")), prior)
    samples = all_steps(store, run)
    if not in_pytorch and "setup" in run.details:  # taken here from a running engine
        fit = at_the_mean(fit)
    cost, band, errors = fit.cost, fit.band(), fit.errors().set_index("phase")["mean"]
    if len(replayed := timed_steps(store, run, [REPLAYED])):
        misses = abs(predict(cost, replayed) / as_engine(run, replayed, raw)[0].step_ms - 1)
        errors[REPLAYED], band = misses.mean(), max(band, misses.quantile(0.9))
    bundled_ms = as_timed(bundled.step, run, steps) if bundled else None
    if run.gpu == "cpu":
        caveats.append("These are a CPU's times. They say nothing about any GPU.")
    else:
        usual = usual_cost(model, run.gpu, tp)
        cost = _with_overheads(cost, usual.step, host=in_pytorch, launches=replaced)
        if in_pytorch:  # held-out error says nothing of the difference between engines
            gap = (
                None if bundled_ms is None else phase_gap(phases(steps), steps.step_ms, bundled_ms)
            )
            band = max(band, usual.band, min(abs(gap or 0), 1))
            caveats.append(_not_vllm(run.engine, gap))
            if model and model.top_p and "revision" not in run.details:
                caveats.append(SORTED)
    if rank and (least := rank.floored(cost)) != cost:
        cost = least
        caveats.append(
            "Part of the fit beat the GPU's roofline and was raised to it, after the error was "
            "scored. Check the GPU, model, TP and precision that the steps are labelled with."
        )
    lasting, passing = _doubts(fit, lent=prior is not None)
    cost, ttft_error = with_front_end(cost, samples)
    caveats += lasting + doubts(samples, cost)
    if ttft_error is not None:
        errors["idle TTFT"] = ttft_error
    if layout["data_parallel_size"] > 1:
        caveats.append(ONE_RANK)

    withheld = incomplete(steps) or unlike_an_engine(run, raw)
    if bundled and not withheld:
        withheld = worse(fit, band, bundled.band, None if in_pytorch else bundled_ms)
    labels = {
        name: getattr(run, name) for name in ("model", "tp", "quantization", "kv_cache_dtype")
    }
    profile = Profile(
        name=f"{run.gpu}-{run.model}-tp{tp}-run{run.id}{RAW if raw else ''}",
        source="measured",
        gpu=run.gpu,
        engine=engine,
        scheduler="vllm" if replaced else scheduler_named(run.engine),
        band=round(min(float(band), 10), 4),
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
        target=Target(**labels, **layout),
        step=cost,
        withheld=withheld,
        top_p=lent_top_p(run) if replaced else None,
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


def _with_overheads(cost: StepCost, usual: StepCost, host: bool, launches: bool) -> StepCost:
    """No step holds the front end's time. An engine's own steps already hold the host's."""
    kinds = ("frontend", "host") if host else ("frontend",)
    names = [name for name in TERMS if name.startswith(kinds)]
    names += ["launch_ms", "graphed_tokens"] if launches else []
    return replace(cost, **{name: getattr(usual, name) for name in names})


def _not_vllm(engine: str, gap: float | None) -> str:
    sentence = f"Steps were timed in {engine}, not in vLLM; host time is from the bundled profile."
    if gap is None:
        return f"{sentence} On this GPU, how far the two differ is not known."
    return (
        f"{sentence} They are up to {abs(gap):.0%} {'slower' if gap > 0 else 'faster'} than steps "
        "composed from vLLM's kernels, and the error band is at least that wide."
    )
