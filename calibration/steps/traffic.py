"""The batch shapes that a trace meets, for the harness to time."""

from itertools import chain

import numpy as np

from calibration.harness.grid import Limits
from calibration.harness.shapes import BatchShape
from calibration.steps.composed import usual_cost
from planner.catalog.model import Model
from planner.deployment import Deployment
from planner.errors import InputError
from planner.replay import replay
from planner.simulator.jit import Array
from planner.trace.shape import fullest
from planner.trace.trace import NS, Trace

# The fleet is not sized yet, so the trace is replayed from crowded to nearly idle.
FLEETS = (1, 4, 16)
SHAPES_PER_KIND = 50  # of steps with a prefill and without, from each fleet
MOST_OUTPUT_TOKENS = 1_000_000  # a replay keeps a row for each
GOLDEN = (5**0.5 - 1) / 2


def trace_shapes(trace: Trace, tp: int, model: Model, gpu: str, limits: Limits) -> list[BatchShape]:
    """Steps from the trace's busiest minute onward, in an order any prefix of which is varied."""
    first, _ = fullest(trace.arrival_ns, 60 * NS)
    kept = np.searchsorted(trace.output_tokens[first:].cumsum(), MOST_OUTPUT_TOKENS)
    trace = trace.take(np.arange(first, first + max(1, int(kept))))
    cost = usual_cost(model, gpu, tp)
    strata = []
    for replicas in FLEETS:
        deployment = Deployment(
            model=model,
            tp=tp,
            replicas=replicas,
            max_num_seqs=limits.sequences,
            max_num_batched_tokens=limits.tokens,
            max_model_len=limits.length,
            kv_cache_tokens=limits.kv_tokens,
        )
        rows = replay(trace, deployment, cost, keep_steps=True).measured.step_rows
        strata += _sampled(rows[rows["scheduled"] > 0])
    if not strata:
        raise InputError(
            f"No request of the trace fits in {limits.length:,} tokens. Raise --max-model-len."
        )
    return list(chain.from_iterable(zip(*strata, strict=True)))


def _sampled(rows: Array) -> list[list[BatchShape]]:
    steps = rows["step"] * max(FLEETS) + rows["replica"]
    with_prefill = np.unique(steps[rows["scheduled"] > 1])
    kinds = [with_prefill, np.setdiff1d(steps, with_prefill)]
    picks = np.arange(1, SHAPES_PER_KIND + 1) * GOLDEN % 1
    return [
        [_shape(rows[steps == kind[int(pick * len(kind))]]) for pick in picks]
        for kind in kinds
        if len(kind)
    ]


def _shape(rows: Array) -> BatchShape:
    return BatchShape.of(zip(rows["scheduled"].tolist(), rows["computed"].tolist(), strict=True))
