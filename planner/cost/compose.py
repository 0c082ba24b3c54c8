"""Sums one GPU's kernel times into the step cost of any model."""

import math

import numpy as np

from planner.catalog import shard
from planner.catalog.ops import Gemm, MoeOp
from planner.catalog.precision import Quantization
from planner.cost import kernels, top_p
from planner.cost.bundled import Overheads, serving
from planner.cost.datasheet import DTYPES
from planner.cost.kernels import KernelTable
from planner.cost.mixers import mixer_terms
from planner.cost.profile import Cost, Profile
from planner.cost.roofline import Rank, bytes_per_ms
from planner.cost.step import Floats, StepCost
from planner.cost.tables import Tables
from planner.cost.unmeasured import THIN_EVIDENCE_BAND, with_unmeasured
from planner.deployment import Deployment
from planner.engines import sorts_for_top_p
from planner.errors import InputError

KINDS = ("dense", "quantized", "experts")  # from most evidence to least
TYPICAL_BATCH = 256  # sequences up to which the output head's cost is taken as a straight line


def composed_cost(
    profile: Profile, deployment: Deployment, overheads: Overheads | None = None
) -> Cost:
    model, gpu, tp = deployment.model, deployment.gpu, deployment.tp
    if not (model and gpu):
        raise InputError(f"Profile {profile.name} holds kernel times. Give --model and --gpu too.")
    composer = Composer(profile, Rank(model, gpu, deployment.split))
    sampler = top_p.SORT if sorts_for_top_p(deployment) else top_p.KERNEL
    step = composer.step_cost(overheads or serving().overheads, sampler)
    thin = [f"{what} was not measured on {gpu.label}" for what in sorted(composer.tables.estimated)]
    thin += dict.fromkeys(part.CAVEAT for part in model.parts if part.CAVEAT)
    precisions = {part.precision for part in model.parts}
    if any(p.quantization == "fp8" and p.scale_group for p in precisions):
        thin.append("block-scaled fp8 matrices are timed as plain fp8")
    if tp > 8:
        thin.append("all-reduce is timed as within one server of 8 GPUs")
    # A profile's own band is that of the simplest kind of deployment. A stored one may be outdated.
    bands = serving().bands
    own = max(profile.band, bands[KINDS[0]])
    band = math.sqrt(own**2 + bands[kind_of(deployment)] ** 2 - bands[KINDS[0]] ** 2)
    caveats = profile.caveats
    if thin:
        band = math.hypot(band, THIN_EVIDENCE_BAND)
        caveats += (f"Step costs are less sure than usual: {'; '.join(thin)}.",)
    return with_unmeasured(Cost(step, profile, band, caveats), deployment)


def kind_of(deployment: Deployment) -> str:
    """The kinds of deployment whose served runs differ most in error."""
    assert deployment.model
    if deployment.model.experts:
        return "experts"
    return "dense" if deployment.model.quantization == "none" else "quantized"


class Composer:
    def __init__(self, profile: Profile, rank: Rank) -> None:
        assert profile.kernels
        self.rank, self.tables = rank, Tables(profile.kernels.tables, rank.gpu)
        self.tokens = np.array(self.table("gemm", "none").knots, float)

    def step_cost(self, overheads: Overheads, sampler: top_p.TopP) -> StepCost:
        model, byte_ms = self.rank.model, 1 / bytes_per_ms(self.rank.gpu)
        terms = mixer_terms(self.rank, self.tables, overheads.attention_setup)
        head = self.gemm(shard.head(model, self.rank.tp), np.array([1.0, TYPICAL_BATCH]))
        terms["sequence_ms"] += max(0.0, head[1] - head[0]) / TYPICAL_BATCH
        passes, host_ms = overheads.logit_passes, overheads.host_ms
        if model.top_p:
            passes += sampler.passes
            terms["fixed"] += sampler.launch_ms
        if self.rank.tp > 1:
            host_ms += overheads.host_workers_ms
        terms["sequence_ms"] += passes * 4 * model.vocab * byte_ms
        token_ms = terms.pop("token") + overheads.activation_passes * self.traffic() * byte_ms
        gemms = [layers * self.gemm(op, self.tokens) for op, layers in self.rank.ops(Gemm)]
        matmuls = np.sum(gemms, axis=0)
        whole_layers = model.sublayers / 2
        curve = (
            matmuls
            + overheads.throttling * (matmuls - matmuls[0])
            + sum(layers * self.experts(op) for op, layers in self.rank.ops(MoeOp))
            + self.all_reduce()
            + token_ms * self.tokens
            + (head[0] + terms.pop("fixed") + overheads.layer_ms * whole_layers)
        )
        cost = StepCost(
            tuple(map(int, self.tokens)),
            tuple(_monotone(curve).tolist()),
            prefill_ms=overheads.prefill_layer_ms * whole_layers,
            host_ms=host_ms,
            host_sequence_ms=overheads.host_sequence_ms,
            frontend_ms=overheads.frontend_ms,
            frontend_token_ms=overheads.frontend_token_ms,
            frontend_sequence_ms=overheads.frontend_sequence_ms,
            graph_padding=True,
            shared_ms=(),
            **{name: float(value) for name, value in terms.items()},
        )
        return self.rank.floored(cost)

    def table(self, op: str, quantization: Quantization) -> KernelTable:
        return self.tables[f"{op}/{DTYPES[quantization]}"]

    def gemm(self, gemm: Gemm, tokens: Floats) -> Floats:
        table = self.table("gemm", gemm.precision.quantization)
        return table.ms(tokens, kernels.gemm(gemm.n, gemm.k))

    def experts(self, moe: MoeOp) -> Floats:
        table = self.table("moe", moe.precision.quantization)
        width = moe.intermediate if moe.gated else moe.intermediate * 2 / 3  # tables are of gated
        knots = np.array(table.knots)
        features = kernels.moe(knots, moe.experts, moe.top_k, width, moe.hidden, moe.ep)
        return table.ms(self.tokens, features)

    def all_reduce(self) -> Floats | float:
        model, tp = self.rank.model, self.rank.tp
        if tp == 1:
            return 0.0
        table = self.tables[f"all_reduce/{min(8, 1 << (tp - 1).bit_length())}"]
        # After the embedding, and after each mixer and MLP.
        return (model.sublayers + 1) * table.ms(
            2 * model.hidden * self.tokens, kernels.all_reduce()
        )

    def traffic(self) -> float:
        """Bytes that element-wise kernels must move for each token."""
        model = self.rank.model
        # Each norm reads and writes both the activations and the residual.
        elements = 4.0 * model.hidden * model.sublayers
        elements += sum(1.5 * op.n * layers for op, layers in self.rank.ops(Gemm) if op.activated)
        return 2 * elements


def _monotone(curve: Floats) -> Floats:
    """Kernel choice makes a few larger batches faster. Meet those dips halfway."""
    above, below = np.maximum.accumulate(curve), np.minimum.accumulate(curve[::-1])[::-1]
    return np.add(above, below) / 2
