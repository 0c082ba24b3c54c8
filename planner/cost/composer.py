"""Sums one GPU's kernel times into the cost of a step."""

from dataclasses import replace

import numpy as np

from planner.catalog import shard
from planner.catalog.ops import AttentionOp, Gemm, IndexerOp, MoeOp, Op, ScanOp
from planner.catalog.precision import Precision
from planner.cost import kernels, links, top_p
from planner.cost.bundled import Overheads
from planner.cost.datasheet import DTYPES
from planner.cost.experts import experts_ms
from planner.cost.mixers import mixer_terms
from planner.cost.roofline import Rank, bytes_per_ms
from planner.cost.step import Floats, StepCost
from planner.cost.tables import Tables
from planner.cost.work import LARGEST_GRAPH

# Their expert kernel passes over every token's choices, as TensorRT-LLM's tables of EP show.
SORTS_ALL = ("b200", "b300", "gb200", "gb300")
_FIRST_KNOTS = 8
TYPICAL_BATCH = 256  # sequences up to which the output head's cost is taken as a straight line


class Composer:
    def __init__(self, rank: Rank, tables: Tables, overheads: Overheads) -> None:
        self.rank, self.tables, self.overheads = rank, tables, overheads
        self.tokens = np.array(tables["gemm/bfloat16"].knots, float)

    def step_cost(self, sampler: top_p.TopP, drafts: int = 0, compiled: bool = True) -> StepCost:
        """`compiled` says that the engine compiles the model, and has graphs for small prefills."""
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
            + overheads.mixer_layer_ms * (self.rank.count(ScanOp) + self.rank.count(IndexerOp))
        )
        shared = np.zeros_like(own)
        for moe, layers in self.rank.ops(MoeOp):
            sending, together = self.exchange(moe)
            own += layers * sending
            shared += layers * (together + self.experts(moe, compiled))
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
            launch_ms=overheads.eager_launch_ms * self.launches(compiled),
            graphed_tokens=LARGEST_GRAPH if compiled else 0,
            host_ms=host_ms,
            host_sequence_ms=overheads.host_sequence_ms,
            frontend_ms=overheads.frontend_ms,
            frontend_token_ms=overheads.frontend_token_ms,
            frontend_sequence_ms=overheads.frontend_sequence_ms,
            graph_padding=True,
        )
        return self.rank.floored(cost, drafts)

    def kernels_for(self, op: str, precision: Precision) -> list[str]:
        """The tables of the kernels that can run this format on this GPU, the best first."""
        dtypes = [DTYPES[precision.kernel]]
        if precision.kernel == "fp8":
            in_blocks = precision.scale_group or op == "moe"
            dtypes = ["fp8_block", "fp8"] if in_blocks else ["fp8", "fp8_block", "fp8"]
        elif precision.kernel == "mxfp4":
            dtypes.insert(0, "w4a8_mxfp4_mxfp8")
        elif precision.kernel == "nvfp4" and not self.rank.gpu.fp4_tflops:
            dtypes = [DTYPES["int4"]]  # the weights are widened in the same way
        return [f"{op}/{dtype}" for dtype in dtypes]

    def gemm(self, gemm: Gemm, tokens: Floats) -> Floats:
        table = self.tables.first(*self.kernels_for("gemm", gemm.precision))
        times = table.ms(tokens, kernels.gemm(gemm.n, gemm.k))
        if gemm.precision != Precision("fp8") or not self.rank.gpu.fp4_tflops:
            return times
        # These tables launch a kernel that quantizes the input. Blackwell is served with NVIDIA's
        # checkpoints, whose static scales let a server fuse it with the norm.
        launches = (each.terms["fixed"] for each in (table, self.tables["gemm/bfloat16"]))
        quantized, plain = (float(np.median(fixed[:_FIRST_KNOTS])) for fixed in launches)
        return np.maximum(times - max(0, quantized - plain), plain)

    def experts(self, moe: MoeOp, compiled: bool) -> Floats:
        """SGLang and TensorRT-LLM are set up with the best of any engine's; vLLM picks its own."""
        tables = self.tables.every(*self.kernels_for("moe", moe.precision))
        tables = tables[:1] if compiled else tables
        sorts_all = self.rank.gpu.name in SORTS_ALL and not self.dispatches()
        routing = self.overheads.routing_variety, sorts_all
        times: Floats = np.min([experts_ms(each, moe, self.tokens, *routing) for each in tables], 0)
        return times

    def dispatches(self) -> bool:
        """Whether ranks send tokens all-to-all, as they do across nodes, or gather them all."""
        split = self.rank.split
        return split.dp > 1 and split.ep == split.expert_gpus > self.rank.gpu.gpus_per_node

    def exchange(self, moe: MoeOp) -> tuple[Floats | float, Floats | float]:
        """Moving tokens between ranks: by one rank's tokens, and by those of all."""
        gpu, split = self.rank.gpu, self.rank.split
        if split.dp == 1:
            return 0.0, 0.0
        if self.dispatches():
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

    def launches(self, compiled: bool) -> int:
        """The operations that the host starts one by one, in a step outside a CUDA graph.

        Compiled dense layers leave it so little to do that it keeps ahead of the GPU.
        """
        plain = self.rank.count(Op) == self.rank.count(Gemm) + self.rank.count(AttentionOp)
        return 0 if compiled and plain else self.rank.count(Op)


def _monotone(curve: Floats) -> tuple[float, ...]:
    """Kernel choice makes a few larger batches faster. Meet those dips halfway."""
    above, below = np.maximum.accumulate(curve), np.minimum.accumulate(curve[::-1])[::-1]
    return tuple(((above + below) / 2).tolist())
