"""The half of a layer that treats each token alone: one MLP, or a mixture of experts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

from planner.catalog.ops import Gemm, MoeOp, Op
from planner.catalog.precision import Precision
from planner.catalog.sublayer import Matrices, Scratch, Shard, Sublayer, uneven


@dataclass(frozen=True)
class DenseMlp(Sublayer):
    LABEL = "MLP"
    PART = "mlp"
    MATRICES: ClassVar[Matrices] = {
        "up": ("up_proj", "gate_up_proj", "c_fc", "fc1", "dense_h_to_4h"),
        "down": ("down_proj", "c_proj", "fc2", "dense_4h_to_h"),
    }

    intermediate: int
    gated: bool = True  # it has gate, up and down matrices, not only up and down
    kind: Literal["dense"] = "dense"

    def ops(self, shard: Shard) -> list[Op]:
        return [
            self._column("up", self.up_width(shard), shard.hidden, activated=True),
            self._row("down", shard.hidden, self.intermediate // shard.tp),
        ]

    def up_width(self, shard: Shard) -> int:
        width = self.intermediate // shard.tp
        return 2 * width if self.gated else width

    def scratch(self, shard: Shard, tokens: int) -> Scratch:
        widths = self.up_width(shard) + self.intermediate // shard.tp
        return Scratch(projections=2 * tokens * widths)

    def tp_problem(self, shard: Shard) -> str | None:
        return uneven(self.intermediate, f"{self.LABEL} features", shard.tp)


@dataclass(frozen=True)
class SharedExperts(DenseMlp):
    """The experts that every token visits, as one MLP of their summed width."""

    LABEL = "shared expert"
    PART = "shared"


@dataclass(frozen=True)
class Experts(Sublayer):
    LABEL = "experts"
    PART = "experts"
    # vLLM gives all of a layer's routed experts one precision.
    MATRICES: ClassVar[Matrices] = {
        "to_latent": ("fc1_latent_proj", "routed_expert_down_proj"),
        "from_latent": ("fc2_latent_proj", "routed_expert_up_proj"),
        "routed": ("experts", "experts.down_proj", "experts.0.down_proj", "experts.0.w2"),
    }

    count: int
    top_k: int
    intermediate: int
    shared: SharedExperts | None = None
    gated: bool = True
    latent: int = 0  # the width to which tokens are projected for the routed experts; 0 if not
    kind: Literal["experts"] = "experts"

    def ops(self, shard: Shard) -> list[Op]:
        found = [Gemm("router", self.count, shard.hidden), self.routed(shard)]
        if self.latent:  # not split
            found.append(self._column("to_latent", self.latent, shard.hidden))
            found.append(self._column("from_latent", shard.hidden, self.latent))
        return found + self.shared.ops(shard) if self.shared else found

    def routed(self, shard: Shard) -> MoeOp:
        """Expert parallelism deals out whole experts; without it a GPU has a slice of them all."""
        width, hidden = self.intermediate // shard.expert_tp, self.latent or shard.hidden
        return MoeOp(self.count, self.top_k, shard.ep, width, hidden, self.gated, self.precision)

    def scratch(self, shard: Shard, tokens: int) -> Scratch:
        moe = self.routed(shard)
        widths = max(moe.up_width, moe.hidden) + max(moe.intermediate, moe.hidden)
        buffers = 2 * tokens * self.top_k * widths
        shared = self.shared.scratch(shard, tokens) if self.shared else Scratch()
        if self.precision.quantization in ("mxfp4", "nvfp4"):  # only their kernels free them
            return shared._replace(experts=buffers)
        return shared._replace(kept=buffers)

    def tp_problem(self, shard: Shard) -> str | None:
        if self.shared and (problem := self.shared.tp_problem(shard)):
            return problem
        if shard.ep > self.count:
            return f"it has only {self.count} experts"
        return uneven(self.intermediate, "features per expert", shard.expert_tp)

    def parts(self) -> list[Sublayer]:
        return [self, self.shared] if self.shared else [self]

    def quantized(self, precision_of: Callable[[Sublayer, str], Precision]) -> Self:
        shared = self.shared.quantized(precision_of) if self.shared else None
        quantized = replace(super().quantized(precision_of), shared=shared)
        return quantized if self.latent else replace(quantized, other_precisions=())


FeedForward = DenseMlp | Experts
