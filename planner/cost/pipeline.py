"""From the cost of a step in one stage to its cost in a pipeline."""

from dataclasses import replace

import numpy as np

from planner.catalog.gpus import Gpu
from planner.catalog.model import Model
from planner.catalog.shard import stages
from planner.catalog.split import Split
from planner.cost.links import send_ms
from planner.cost.step import GPU_TERMS, StepCost


def pipelined(step: StepCost, model: Model, gpu: Gpu | None, split: Split) -> StepCost:
    """The whole step, of which the simulator gives each stage an equal share."""
    slowest = max(map(len, stages(model, split.pp))) * split.pp / model.layers
    curve = slowest * np.array(step.curve_ms)
    if gpu:  # each token's hidden state and residual, in 16 bits, of which each GPU sends a slice
        sent = 4 * model.hidden / split.tp * np.array(step.curve_tokens)
        curve += (split.pp - 1) * send_ms(gpu, split.gpus, sent)
    terms = {name: slowest * getattr(step, name) for name in GPU_TERMS}
    shared = tuple(slowest * ms for ms in step.shared_ms)
    return replace(step, curve_ms=tuple(curve.tolist()), shared_ms=shared, **terms)
