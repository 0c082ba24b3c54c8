"""Sums one GPU's kernel times into the cost of a step."""

from dataclasses import replace

import numpy as np

from planner.catalog import shard
from planner.catalog.ops import Gemm, MoeOp, Op
from planner.catalog.precision import Precision
from planner.cost import kernels, links, top_p
from planner.cost.bundled import Overheads
from planner.cost.datasheet import DTYPES
from planner.cost.experts import experts_ms
from planner.cost.kernels import KernelTable
from planner.cost.mixers import mixer_terms
from planner.cost.roofline import Rank, bytes_per_ms
from planner.cost.step import Floats, StepCost
from planner.cost.tables import Tables

TYPICAL_BATCH = 256  # sequences up to which the output head's cost is taken as a straight line


class Composer:
    def __init__(self, rank: Rank, tables: Tables, overheads: Overheads) -> None:
        self.rank, self.tables, self.overheads = rank, tables, overheads
        self.tokens = np.array(tables["gemm/bfloat16"].knots, float)

    def step_cost(self, sampler: top_p.TopP, drafts: int = 0, graphed: int = 0) -> StepCost:
        model, overheads = self.rank.model, self.overheads
        byte_ms, whole_layers = 1 / bytes_per_ms(self.rank.gpu), model.sublayers / 2
        terms = mixer_terms(self.rank, self.tables, overheads.attention_setup, drafts)
        head = self.gemm(shard.head(model, self.rank.tp), np.array([1.0, TYPICAL_BATCH]))
        terms["sequence_ms"] += max(0.0, head[1] - head[0]) / TYPICAL_BATCH
        passes, host_ms = overheads.logit_passes, overheads.host_ms
        if model.top_p:
            passes += sampler.passes
            terms["fixed"] += sampler.launch_ms
        if self.rank.split.expert_gpus > 1:
            host_ms += overheads.host_workers_ms
        terms["sequence_ms"] += passes * 4 * model.vocab * byte_ms
        token_ms = terms.pop("token") + overheads.activation_passes * self.traffic() * byte_ms
        gemms = [layers * self.gemm(op, self.tokens) for op, layers in self.rank.ops(Gemm)]
        matmuls = np.sum(gemms, axis=0)
        own = (
            matmuls
            + overheads.throttling * (matmuls - matmuls[0])
            + self.all_reduce()
            + token_ms * self.tokens
            + (head[0] + terms.pop("fixed") + overheads.layer_ms * whole_layers)
        )
        shared = np.zeros_like(own)
        for moe, layers in self.rank.ops(MoeOp):
            sending, together = self.exchange(moe)
            own += layers * (sending + overheads.routing_ms)
            shared += layers * (together + self.experts(moe))
        alone = self.rank.split.dp == 1
        cost = StepCost(
            tuple(map(int, self.tokens)),
            _monotone(own + shared if alone else own),
            **{name: float(value) for name, value in terms.items()},  # type: ignore[arg-type]
        )
        cost = replace(
            cost,
            shared_ms=() if alone else _monotone(shared),
            prefill_ms=overheads.prefill_layer_ms * whole_layers,
            launch_ms=overheads.eager_launch_ms * self.launches(),
            graphed_tokens=graphed,
            host_ms=host_ms,
            host_sequence_ms=overheads.host_sequence_ms,
            frontend_ms=overheads.frontend_ms,
            frontend_token_ms=overheads.frontend_token_ms,
            frontend_sequence_ms=overheads.frontend_sequence_ms,
            graph_padding=True,
        )
        return self.rank.floored(cost, drafts)

    def table(self, op: str, precision: Precision) -> KernelTable:
        """That of the kernel which an engine would choose for this format on this GPU."""
        dtypes = [DTYPES[precision.kernel]]
        if precision.kernel == "fp8":
            # Experts with one scale for each matrix take a kernel that few checkpoints ask for.
            in_blocks = precision.scale_group or op == "moe"
            dtypes = ["fp8_block", "fp8"] if in_blocks else ["fp8", "fp8_block", "fp8"]
        elif precision.kernel == "mxfp4":
            dtypes.insert(0, "w4a8_mxfp4_mxfp8")
        elif precision.kernel == "nvfp4" and not self.rank.gpu.fp4_tflops:
            dtypes = [DTYPES["int4"]]  # the weights are widened in the same way
        return self.tables.first(*(f"{op}/{dtype}" for dtype in dtypes))

    def gemm(self, gemm: Gemm, tokens: Floats) -> Floats:
        return self.table("gemm", gemm.precision).ms(tokens, kernels.gemm(gemm.n, gemm.k))

    def experts(self, moe: MoeOp) -> Floats:
        table, overheads = self.table("moe", moe.precision), self.overheads
        return experts_ms(table, moe, self.tokens, overheads.routing_variety, overheads.expert_skew)

    def exchange(self, moe: MoeOp) -> tuple[Floats | float, Floats | float]:
        """Moving tokens between ranks: by one rank's tokens, and by those of all."""
        gpu, split = self.rank.gpu, self.rank.split
        if split.dp == 1:
            return 0.0, 0.0
        if split.ep == split.expert_gpus > gpu.gpus_per_node:
            return links.all_to_all_ms(gpu, moe, self.tokens / split.tp), 0.0
        size = 2 * moe.hidden * self.tokens
        return 0.0, links.gather_and_scatter_ms(gpu, split.expert_gpus, size)

    def all_reduce(self) -> Floats:
        """After the embedding, and after each mixer and MLP."""
        model = self.rank.model
        once = links.all_reduce_ms(self.tables, self.rank.tp, 2 * model.hidden * self.tokens)
        return (model.sublayers + 1) * once

    def traffic(self) -> float:
        """Bytes that element-wise kernels must move for each token."""
        model = self.rank.model
        # Each norm reads and writes both the activations and the residual.
        elements = 4.0 * model.hidden * model.sublayers
        elements += sum(1.5 * op.n * layers for op, layers in self.rank.ops(Gemm) if op.activated)
        return 2 * elements

    def launches(self) -> int:
        """The operations that the host starts one by one, in a step outside a CUDA graph."""
        return sum(layers for _, layers in self.rank.ops(Op))


def _monotone(curve: Floats) -> tuple[float, ...]:
    """Kernel choice makes a few larger batches faster. Meet those dips halfway."""
    above, below = np.maximum.accumulate(curve), np.minimum.accumulate(curve[::-1])[::-1]
    return tuple(((above + below) / 2).tolist())
