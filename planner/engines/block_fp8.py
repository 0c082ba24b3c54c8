"""Experts in block-scaled fp8, which tensor parallelism may slice through a block."""

from planner.catalog.shard import valid_tps
from planner.deployment import Pool


def cut_blocks(pool: Pool) -> str | None:
    """What is wrong and what would mend it, if a GPU's slice of an expert is not whole blocks."""
    if not (pool.model and (experts := pool.model.experts)):
        return None
    split, width = pool.split, experts.intermediate
    slices = split.expert_gpus // split.ep
    block = experts.precision.scale_group if experts.precision.quantization == "fp8" else 0
    if not block or slices == 1 or width % (slices * block) == 0:
        return None
    whole = [tp for tp in valid_tps(pool.model) if width % (tp * block) == 0]
    ranks = f" and DP {split.dp}" if split.dp > 1 else ""
    return (
        f"at TP {pool.tp}{ranks}, a GPU's {width // slices} features of an expert are not "
        f"whole fp8 blocks of {block}, as they are at TP {max(whole, default=1)} or with "
        "--enable-expert-parallel"
    )
