"""Fits the serving terms to reference runs: to all of them, and without each fold."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple
from functools import cache

from calibration.serving.descent import Descent
from calibration.serving.predict import Pricing, shortened
from calibration.serving.reference import ReferenceRun
from planner.cost.bundled import Overheads
from planner.cost.compose import composed_cost
from planner.cost.profile import Cost, Profile
from planner.cost.step import Floats, StepCost
from planner.deployment import Deployment

# Every fit starts here and is pulled back here. These come from counting, not from a served run,
# and must not be moved towards a fit's result.
KERNEL_MS = 0.002  # the least that a kernel takes inside a CUDA graph
LAUNCH_MS = 0.005  # a launch from the host
CALL_MS = 0.0001  # a Python call; the counts of calls are powers of ten
START = Overheads(
    layer_ms=5 * KERNEL_MS,  # two norms, the rotary embedding, the activation and the KV write
    activation_passes=1,  # the least that they need
    # vLLM's sampler reads or writes them to widen, find the greedy token, apply the temperature,
    # take the softmax, draw noise, divide by it, and find the largest.
    logit_passes=1.5 + 1 + 2 + 2 + 1 + 3 + 1,
    prefill_layer_ms=2 * LAUNCH_MS,  # a piece of the graph, and attention
    attention_setup=0.5,  # the middle of a share's range
    throttling=1980 / 1830 - 1,  # an H100's top clock, over the one that its rated FLOP/s imply
    host_ms=10_000 * CALL_MS,  # scheduling a step, and preparing its inputs
    host_workers_ms=10_000 * CALL_MS,  # as much again, to send it to workers and collect it
    host_sequence_ms=100 * CALL_MS,
    frontend_ms=100_000 * CALL_MS,  # a request's way through two HTTP stacks and the API server
    frontend_token_ms=10 * CALL_MS,  # the tokenizer
    frontend_sequence_ms=1_000 * CALL_MS,  # a token's way out, as an event of a stream
)
PRIOR = 0.1  # doubling a term costs as much as one run's TPOT being 5% off
ROUNDS = 2
FITTED_REQUESTS = 1000
# Runs of quantized and expert models lack too many settings to fit to. They only test.
FITTED_KIND = "dense"


def pricing(profiles: Mapping[str, Profile], overheads: Overheads) -> Pricing:
    @cache
    def cost(deployment: Deployment) -> Cost:
        assert deployment.gpu
        return composed_cost(profiles[deployment.gpu.name], deployment, overheads)

    return cost


def fitter(
    runs: Sequence[ReferenceRun], profiles: Mapping[str, Profile]
) -> Callable[[str | None], Overheads]:
    """A function that fits the terms from scratch, given the fold to leave out."""
    fitted = [
        (run.fold, shortened(run.guessed, FITTED_REQUESTS))
        for run in runs
        if run.kind == FITTED_KIND
    ]
    replayed: dict[tuple[int, StepCost], dict[str, float]] = {}

    def priced(multipliers: Floats) -> Pricing:
        return pricing(profiles, Overheads(*(multipliers * astuple(START)).tolist()))

    def fit(without: str | None) -> Overheads:
        seen = [run for fold, run in fitted if fold != without]
        best = Descent(seen, priced, PRIOR, replayed=replayed).fit(len(astuple(START)), ROUNDS)
        return Overheads(*(float(f"{term:.3g}") for term in best * astuple(START)))

    return fit
