"""What engines ask of a model's kernels, a GPU and its nodes before they start."""

from collections.abc import Iterator

from planner.catalog.gpus import Gpu
from planner.catalog.model import Model
from planner.catalog.ops import LatentAttentionOp, Op, ScanOp, SparseAttentionOp
from planner.catalog.shard import ops
from planner.catalog.split import Split
from planner.deployment import Pool

_SM100 = ("b200", "b300", "gb200", "gb300")
_BEFORE_HOPPER = ("a100", "l40s", "l4")


class GpuLacks(str):
    """A reason not to start that no layout or limit would mend."""


def is_sm100(gpu: Gpu | None) -> bool:
    """Blackwell for data centres, where engines choose other attention kernels."""
    return bool(gpu and gpu.name in _SM100)


def is_before_hopper(gpu: Gpu | None) -> bool:
    return bool(gpu and gpu.name in _BEFORE_HOPPER)


def is_amd(gpu: Gpu | None) -> bool:
    return bool(gpu and gpu.vendor == "amd")


def has(model: Model | None, kind: type[Op]) -> bool:
    return bool(model and ops(model, kind, Split()))


def has_latent_attention(model: Model | None) -> bool:
    return has(model, LatentAttentionOp) or has(model, SparseAttentionOp)


def has_sparse_latent_attention(model: Model | None) -> bool:
    return bool(model and any(op.kind == "dsa" for op in ops(model, SparseAttentionOp, Split())))


def newer_layers(pool: Pool) -> Iterator[str]:
    """For an engine that is no longer developed."""
    if has(pool.model, SparseAttentionOp) or has(pool.model, ScanOp):
        yield "it has no kernels for this model's sparse attention or recurrent layers"


def formats(pool: Pool) -> set[str]:
    return {part.precision.quantization for part in pool.model.parts} if pool.model else set()


def all_to_all(pool: Pool) -> bool:
    """Whether ranks send tokens to whole experts on other nodes, which takes a library for it."""
    split = pool.split
    return split.dp > 1 and split.ep == split.expert_gpus > pool.gpus_per_node


def in_one_link_domain(pool: Pool) -> bool:
    return bool(pool.gpu and pool.split.expert_gpus <= pool.gpu.gpus_per_link_domain)


def uneven_experts(pool: Pool) -> Iterator[str]:
    if pool.model and (experts := pool.model.experts) and experts.count % pool.split.ep:
        yield (
            f"its {experts.count} experts do not divide among {pool.split.ep} groups of GPUs, "
            "and redundant experts are not modelled"
        )


def untiled(pool: Pool) -> Iterator[str]:
    """Every engine gives each node of a replica the same number of GPUs."""
    node, gpus = pool.gpus_per_node, pool.gpus_per_replica
    if gpus > node and gpus % node:
        yield f"a replica's {gpus} GPUs are not whole nodes of {node}"
    elif gpus > node and node % pool.tp and pool.tp % node:
        yield f"groups of TP {pool.tp} would straddle nodes of {node} GPUs"


def nvfp4_on_amd(pool: Pool) -> Iterator[str]:
    if is_amd(pool.gpu) and "nvfp4" in formats(pool):
        yield GpuLacks("AMD's GPUs have no NVFP4 kernels")
