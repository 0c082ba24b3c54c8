"""Whether a fit should become the default for plans."""

import numpy as np
import pandas as pd

from calibration.steps.composed import architecture, phase_gap
from calibration.steps.regression import StepFit
from calibration.steps.substitute import has_substitutes
from planner.catalog.gpus import GPUS
from planner.cost.bundled import bundled_profile
from planner.cost.profile import SAME_ERROR, Profile, Withheld
from planner.cost.step import Floats
from planner.store.tables import Run

FEWEST_OF_A_KIND = 3


def incomplete(steps: pd.DataFrame) -> Withheld | None:
    prompts = steps.prefill_tokens > steps.prefill_requests
    for kind, count in {
        "with a prefill": prompts.sum(),
        "of decodes alone": (~prompts).sum(),
    }.items():
        if count < FEWEST_OF_A_KIND:
            held = f"only {count}" if count else "none"
            return Withheld(f"It needs steps {kind}, and its run has {held}.", final=True)
    return None


def unlike_an_engine(run: Run, raw: bool) -> Withheld | None:
    """Runs of the harness that timed something else than an engine would run."""
    model = architecture(run)
    if "all_reduce" not in run.details or not model or run.gpu == "cpu":
        return None
    if failed := [check["name"] for check in run.details.get("checks", ()) if check["fallback"]]:
        reason = f"PyTorch fell back on a slow path for {' and '.join(failed)}."
    elif model.experts and "revision" not in run.details:
        reason = "Its prompts went to a few experts, so its prefills are too fast."
    elif any(part.precision.scale_group for part in model.parts):
        reason = "The checkpoint scales fp8 by blocks, and PyTorch timed one scale for each matrix."
    elif raw and has_substitutes(run):
        reason = "It keeps the times of PyTorch's kernels, where vLLM runs faster ones."
    else:
        return None
    return Withheld(f"{reason} `calibrate run --engine vllm` times the engine itself.")


def worse(
    fit: StepFit, band: float, bundled_band: float, bundled_ms: Floats | None
) -> Withheld | None:
    """`bundled_ms` is the bundled profile's time for each step, if the steps are an engine's own.

    Such steps test the bundled profile too, whose band means nothing where it misses them by more.
    """
    steps, gap = fit.residuals, 0.0
    if bundled_ms is not None:
        gap = abs(phase_gap(steps.phase, steps.step_ms, bundled_ms))
    if round(band, 2) > round(max(bundled_band, gap), 2):
        return Withheld(
            f"Its band of ±{band:.0%} is wider than the bundled profile's ±{bundled_band:.0%}."
        )
    if bundled_ms is None:
        return None
    return _less_exact(
        "steps", steps.error.abs().mean(), abs(bundled_ms / steps.step_ms - 1).mean()
    )


def worse_kernels(profile: Profile) -> Withheld | None:
    if profile.gpu not in GPUS:
        return None
    own, theirs = (
        each.held_out_error
        for each in (profile, bundled_profile(GPUS[profile.gpu], profile.scheduler))
    )
    shared = [(own[table], theirs[table]) for table in own.keys() & theirs.keys()]
    error, bundled = np.mean(shared, axis=0) if shared else (0, 0)
    return _less_exact("kernels", error, bundled)


def _less_exact(what: str, error: float, bundled: float) -> Withheld | None:
    if error <= bundled + SAME_ERROR:
        return None
    return Withheld(
        f"It misses held-out {what} by {error:.0%}, and the bundled profile by {bundled:.0%}."
    )
