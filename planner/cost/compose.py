"""Sums one GPU's kernel times into the step cost of any model."""

import math
from collections import defaultdict
from functools import cache

import numpy as np

from planner.catalog import shard
from planner.catalog.gpus import Gpu
from planner.catalog.model import Quantization
from planner.cost import kernels
from planner.cost.bundled import Overheads, serving
from planner.cost.datasheet import DTYPES, datasheet_profile
from planner.cost.kernels import KernelCosts, Table
from planner.cost.profile import Cost, Profile
from planner.cost.roofline import Rank, bytes_per_ms
from planner.cost.step import Floats, StepCost
from planner.deployment import Deployment
from planner.errors import InputError

# Step costs that rest on a table from the datasheet, or on no measurement of the model's kind.
THIN_EVIDENCE_BAND = 0.2
KINDS = ("dense", "parallel", "quantized", "experts")  # from most evidence to least
TYPICAL_BATCH = 256  # sequences up to which the output head's cost is taken as a straight line


def composed_cost(
    profile: Profile, deployment: Deployment, overheads: Overheads | None = None
) -> Cost:
    model, gpu, tp = deployment.model, deployment.gpu, deployment.tp
    if not (model and gpu):
        raise InputError(f"Profile {profile.name} holds kernel times. Give --model and --gpu too.")
    composer = Composer(profile, Rank(model, gpu, tp, deployment.enable_expert_parallel))
    step = composer.step_cost(overheads or serving().overheads)
    thin = [f"{what} was not measured on {gpu.label}" for what in sorted(composer.estimated)]
    if model.latent:
        thin.append("latent attention is timed as ordinary attention of the same size")
    if model.quantization == "fp8" and model.scale_group:
        thin.append("block-scaled fp8 matrices are timed as plain fp8")
    if tp > 8:
        thin.append("all-reduce is timed as within one server of 8 GPUs")
    # A profile's own band is that of the simplest kind of deployment.
    bands = serving().bands
    band = math.sqrt(profile.band**2 + bands[kind_of(deployment)] ** 2 - bands[KINDS[0]] ** 2)
    caveats = profile.caveats
    if thin:
        band = math.hypot(band, THIN_EVIDENCE_BAND)
        caveats += (f"Step costs are less sure than usual: {'; '.join(thin)}.",)
    return Cost(step, profile, band, caveats)


def kind_of(deployment: Deployment) -> str:
    """The kinds of deployment whose served runs differ most in error."""
    assert deployment.model
    if deployment.model.experts:
        return "experts"
    if deployment.model.quantization != "none":
        return "quantized"
    return "parallel" if deployment.tp > 1 else "dense"


class Composer:
    def __init__(self, profile: Profile, rank: Rank) -> None:
        assert profile.kernels
        self.rank, self.measured = rank, profile.kernels.tables
        self.estimated: set[str] = set()  # tables that the profile lacks
        self.tokens = np.array(self.table("gemm", "none").knots, float)

    def step_cost(self, overheads: Overheads) -> StepCost:
        model, byte_ms = self.rank.model, 1 / bytes_per_ms(self.rank.gpu)
        terms = self.attention()
        terms["sequence_ms"] *= overheads.attention_setup
        head = self.gemm(shard.head(model, self.rank.tp), np.array([1.0, TYPICAL_BATCH]))
        terms["sequence_ms"] += max(0.0, head[1] - head[0]) / TYPICAL_BATCH
        passes = overheads.logit_passes + overheads.top_p_passes * model.top_p
        terms["sequence_ms"] += passes * 4 * model.vocab * byte_ms
        token_ms = terms.pop("token") + overheads.activation_passes * self.traffic() * byte_ms
        linears = shard.linears(model, self.rank.tp)
        matmuls = np.sum([self.gemm(linear, self.tokens) for linear in linears], axis=0)
        curve = (
            matmuls
            + overheads.throttling * (matmuls - matmuls[0])
            + self.experts()
            + self.all_reduce()
            + overheads.top_p_ms * model.top_p
            + token_ms * self.tokens
            + (head[0] + terms.pop("fixed") + overheads.layer_ms * model.layers)
        )
        cost = StepCost(
            tuple(map(int, self.tokens)),
            tuple(_monotone(curve).tolist()),
            prefill_ms=overheads.prefill_layer_ms * model.layers,
            host_ms=overheads.host_ms + overheads.host_workers_ms * (self.rank.tp > 1),
            host_sequence_ms=overheads.host_sequence_ms,
            frontend_ms=overheads.frontend_ms,
            frontend_token_ms=overheads.frontend_token_ms,
            frontend_sequence_ms=overheads.frontend_sequence_ms,
            graph_padding=True,
            **{name: float(value) for name, value in terms.items()},
        )
        return self.rank.floored(cost)

    def table(self, op: str, quantization: Quantization) -> Table:
        key = f"{op}/{DTYPES[quantization]}"
        return self.measured.get(key) or self.estimate(key)

    def estimate(self, key: str) -> Table:
        self.estimated.add(key)
        return _datasheet_tables(self.rank.gpu)[key]

    def gemm(self, linear: shard.Linear, tokens: Floats) -> Floats:
        table = self.table("gemm", linear.quantization)
        return linear.layers * table.ms(tokens, kernels.gemm(linear.n, linear.k))

    def experts(self) -> Floats | float:
        rank, model = self.rank, self.rank.model
        local = shard.experts(model, rank.tp, rank.expert_parallel)
        if not (local and model.experts):
            return 0.0
        table = self.table("moe", local.quantization)
        features = kernels.moe(
            np.array(table.knots),
            model.experts.count,
            model.experts.top_k,
            local.intermediate * (1 if model.gated else 2 / 3),
            model.hidden,
            rank.tp if rank.expert_parallel else 1,
        )
        return local.layers * table.ms(self.tokens, features)

    def all_reduce(self) -> Floats | float:
        model, tp = self.rank.model, self.rank.tp
        if tp == 1:
            return 0.0
        costs = KernelCosts(_datasheet_tables(self.rank.gpu) | self.measured)
        if not any(key.startswith("all_reduce") for key in self.measured):
            self.estimated.add("all_reduce")
        # After the embedding, and after each layer's attention and MLP.
        each = costs.all_reduce_ms(tp, 2 * model.hidden * self.tokens)
        return (2 * model.layers + 1) * each

    def attention(self) -> dict[str, float]:
        """Attention's part of each term, with `fixed` and `token` for its part of the curve."""
        cache: Quantization = "fp8" if self.rank.model.kv_cache_dtype == "fp8" else "none"
        decode, prefill = self.table("decode", cache), self.table("prefill", cache)
        terms: dict[str, float] = defaultdict(float)
        for group in shard.attention(self.rank.model, self.rank.tp):
            kv_heads = group.kv_elements / (2 * group.head_dim)
            width, scope = self.rank.pair_width(group), "window_" * bool(group.window)
            fixed, sequence, kv_token = (
                group.layers
                * decode.at_knots(
                    kernels.decode_attention(*unit, group.heads, kv_heads, group.head_dim)
                )[0]
                for unit in ((0, 0), (1, 0), (0, 1))
            )
            launch, token, pair = (
                group.layers
                * prefill.at_knots(kernels.prefill_attention(*unit, group.heads, width))[0]
                for unit in ((0, 0), (1, 0), (0, 1))
            )
            terms["fixed"] += fixed
            terms["token"] += token - launch
            terms["sequence_ms"] += max(0.0, (sequence - fixed) - (token - launch))
            terms[scope + "kv_token_ms"] += kv_token - fixed
            terms[scope + "pair_ms"] += pair - launch
        return terms

    def traffic(self) -> float:
        """Bytes that element-wise kernels must move for each token."""
        model = self.rank.model
        # Each of a layer's two norms reads and writes both the activations and the residual.
        elements = 8.0 * model.hidden * model.layers
        for linear in shard.linears(model, self.rank.tp):
            if linear.name.endswith(("qkv", "q_b", "up")):  # rotated, cached or activated next
                elements += 1.5 * linear.n * linear.layers
        return 2 * elements


@cache
def _datasheet_tables(gpu: Gpu) -> dict[str, Table]:
    estimates = datasheet_profile(gpu).kernels
    assert estimates
    return estimates.tables


def _monotone(curve: Floats) -> Floats:
    """Kernel choice makes a few larger batches faster. Meet those dips halfway."""
    above, below = np.maximum.accumulate(curve), np.minimum.accumulate(curve[::-1])[::-1]
    return np.add(above, below) / 2
