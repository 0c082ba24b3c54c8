"""Guesses what a server's runs do not record, and says what the guess does to their error."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from calibration.serving.predict import Pricing, shortened
from calibration.serving.runs import BenchmarkRun, Load
from calibration.serving.validation import compare, errors
from planner.cost.top_p import SORTING_VLLM
from planner.engines import deploy
from planner.engines.vllm import VLLM
from planner.errors import InputError

# A guess rests on at least so many runs, and is made only if the defaults are clearly at odds.
FEWEST_TO_INFER, MAX_TO_INFER, CLEARLY_BETTER = 5, 32, 0.7

# With async scheduling, a request that meets a busy engine waits a step longer for its first token.
_SYNCHRONOUS = {"async_scheduling": False}
_SORTING = {"engine_version": SORTING_VLLM}
_WORDS = {
    "async_scheduling": "without it",
    "engine_version": f"as vLLM {SORTING_VLLM}, which sorts the vocabulary for top-p",
}
_QUESTIONS = {
    "async_scheduling": "whether async scheduling was on",
    "engine_version": "which version served them",
}


def infer_settings(
    runs: Sequence[BenchmarkRun], pricing: Pricing
) -> tuple[list[BenchmarkRun], list[str]]:
    """The runs with any guesses filled in, and a sentence for each server that has some."""
    telling = defaultdict(list)
    modelled = [run for run in runs if _is_modelled(run, pricing)]
    for run in modelled:
        open_loop = isinstance(run.load, Load) and run.load.arrival != "closed"
        if open_loop and "ttft_mean_ms" in run.measured and run.scored and not run.saturated:
            telling[run.server].append(run)
    notes, settled = [], list(runs)
    for server, evidence in telling.items():
        guesses = _guesses(evidence[0], pricing)
        if len(evidence) < FEWEST_TO_INFER or not guesses:
            continue
        sample = [shortened(run, 500) for run in evidence[:: 1 + len(evidence) // MAX_TO_INFER]]
        as_recorded, *found = (_latency_error(sample, guess, pricing) for guess in ({}, *guesses))
        if min(found) < CLEARLY_BETTER * as_recorded:
            guess = guesses[found.index(min(found))]
            settled = [_with(run, guess) if run.server == server else run for run in settled]
            notes.append(
                f"The runs of {server or 'this server'} do not say "
                f"{', nor '.join(_QUESTIONS[name] for name in guess)}. They were replayed "
                f"{' and '.join(_WORDS[name] for name in guess)}. That guess was chosen by these "
                f"same runs, so it flatters their errors: TTFT and TPOT are off by "
                f"{min(found):.0%} with it, and by {as_recorded:.0%} as recorded. "
                "--async-scheduling and --engine-version override it."
            )
    names = {run.name for run in modelled}
    if any(_version_matters(run, pricing) for run in settled if run.name in names):
        notes.append(
            f"Runs that name no engine version were replayed as vLLM {VLLM.version}, which is a "
            "guess. Before 0.17, top-p made large batches slower. Give --engine-version."
        )
    return settled, notes


def _is_modelled(run: BenchmarkRun, pricing: Pricing) -> bool:
    try:
        return not run.unmodelled and bool(pricing(deploy(run.settings)))
    except InputError:
        return False


def _guesses(run: BenchmarkRun, pricing: Pricing) -> list[dict[str, Any]]:
    guesses: list[dict[str, Any]] = [] if "async_scheduling" in run.settings else [_SYNCHRONOUS]
    if _version_matters(run, pricing):
        guesses += [guess | _SORTING for guess in ({}, *guesses)]
    return guesses


def _version_matters(run: BenchmarkRun, pricing: Pricing) -> bool:
    """Whether it is unrecorded, and decides the price of top-p."""
    if "engine_version" in run.settings:
        return False
    deployment = deploy(run.settings)
    top_p = deployment.scheduler == VLLM.name and deployment.model and deployment.model.top_p
    return bool(top_p and pricing(deployment).profile.kernels)


def _latency_error(runs: Sequence[BenchmarkRun], guess: dict[str, Any], pricing: Pricing) -> float:
    try:
        found = errors(compare([_with(run, guess) for run in runs], pricing))
    except InputError:
        if not guess:
            raise
        return math.inf  # such a server could not have served them
    means = [found[m]["error"] for m in ("ttft_mean_ms", "tpot_mean_ms") if m in found]
    return sum(means) / len(means)


def _with(run: BenchmarkRun, guess: dict[str, Any]) -> BenchmarkRun:
    return replace(run, settings={**guess, **run.settings})
