"""Fits the serving terms to reference runs: to all of them, and without each fold."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache

from calibration.serving.descent import Descent
from calibration.serving.predict import Pricing, shortened
from calibration.serving.reference import ReferenceRun
from planner.cost.bundled import ENGINES, Overheads, bundled_profile
from planner.cost.compose import composed_cost
from planner.cost.profile import Cost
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
    eager_launch_ms=1_000 * CALL_MS,  # a module's way through PyTorch and the engine's wrappers
    mixer_layer_ms=10 * KERNEL_MS,  # twice a plain layer's small kernels
    routing_variety=1,  # every token chooses for itself
)
PRIOR = 0.1  # doubling a term costs as much as one run's TPOT being 5% off
ROUNDS = 2
FITTED_REQUESTS = 1000
# Runs of quantized and expert models lack too many settings to fit to. They only test.
FITTED_KIND = "dense"
FITTED = tuple(asdict(START))[:12]  # the others play no part in vLLM's dense steps


def pricing(terms: Mapping[str, Overheads]) -> Pricing:
    """With the bundled kernels, and these terms for each engine."""

    @cache
    def cost(pool: Deployment) -> Cost:
        assert pool.gpu
        own = composed_cost(bundled_profile(pool.gpu, pool.scheduler), pool, terms[pool.scheduler])
        return replace(own, prefill=cost(pool.prefill_pool)) if pool.prefill_pool else own

    return cost


def fitter(runs: Sequence[ReferenceRun]) -> Callable[[str | None], Overheads]:
    """A function that fits vLLM's terms from scratch, given the fold to leave out."""
    fitted = [
        (run.fold, shortened(run.guessed, FITTED_REQUESTS))
        for run in runs
        if run.kind == FITTED_KIND
    ]
    replayed: dict[tuple[int, StepCost], dict[str, float]] = {}

    def fit(without: str | None) -> Overheads:
        seen = [run for fold, run in fitted if fold != without]
        descent = Descent(
            seen, lambda m: pricing({ENGINES[0]: _terms(m)}), PRIOR, replayed=replayed
        )
        return _terms(descent.fit(len(FITTED), ROUNDS))

    return fit


def _terms(multipliers: Floats) -> Overheads:
    values = (m * getattr(START, name) for name, m in zip(FITTED, multipliers, strict=True))
    return replace(START, **{k: float(f"{v:.3g}") for k, v in zip(FITTED, values, strict=True)})
