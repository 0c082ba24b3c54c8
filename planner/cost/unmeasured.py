"""Step costs under pipelines and speculative decoding, which no measurement covers."""

import math
from dataclasses import replace

import numpy as np

from planner.catalog.gpus import Gpu
from planner.catalog.model import Model
from planner.catalog.shard import stages
from planner.cost.datasheet import ALL_REDUCE_MS, LINK
from planner.cost.profile import Cost
from planner.cost.step import GPU_TERMS, StepCost
from planner.deployment import Deployment

# Step costs that rest on a table from the datasheet, or on no measurement of the model's kind.
THIN_EVIDENCE_BAND = 0.2

PIPELINE = (
    "No measurement covers pipeline parallelism: every stage is taken to be as slow as the one "
    "with the most layers, and to pass activations on over the links inside a server. "
    "Check a running pipeline with `servecast validate`."
)
SPECULATION = (
    "No measurement covers speculative decoding: drafts are taken to be n-gram, free to make, and "
    "are charged only as verified tokens. Check a running server with `servecast validate`."
)


def with_unmeasured(cost: Cost, deployment: Deployment) -> Cost:
    """From the cost of plain decoding in one stage to that of the deployment."""
    step, pp, caveats = cost.step, deployment.pipeline_parallel_size, []
    if pp > 1:
        caveats.append(PIPELINE)
        if deployment.model:
            step = _pipelined(step, deployment.model, deployment.gpu, pp)
    if deployment.num_speculative_tokens:
        caveats.append(SPECULATION)
    if not caveats:
        return cost
    band = math.hypot(cost.band, *(THIN_EVIDENCE_BAND for _ in caveats))
    return replace(cost, step=step, band=band, caveats=(*cost.caveats, *caveats))


def _pipelined(step: StepCost, model: Model, gpu: Gpu | None, pp: int) -> StepCost:
    """The whole step, of which the simulator gives each stage an equal share."""
    slowest = max(map(len, stages(model, pp))) * pp / model.layers
    curve = slowest * np.array(step.curve_ms)
    if gpu:  # each token's hidden state and residual, in 16 bits
        sending = 4 * model.hidden * np.array(step.curve_tokens) / (LINK * gpu.link_gb_s * 1e6)
        curve += (pp - 1) * (ALL_REDUCE_MS + sending)
    terms = {name: slowest * getattr(step, name) for name in GPU_TERMS}
    return replace(step, curve_ms=tuple(curve.tolist()), **terms)
