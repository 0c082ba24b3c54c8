"""Takes the projections out of tables that time a whole attention block.

A step's cost already holds each projection, in its checkpoint's shape and precision.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from planner.catalog.gpus import GPUS, gpu_key
from planner.cost.datasheet import datasheet_profile

LEAST_REMAINDER = 0.1  # of a block's time: below that, the estimate of its projections decides
# A block-scaled matrix beside the datasheet's plain fp8, in the GEMM tables of H200, B200 and B300.
BLOCK_SCALED_LAUNCH, BLOCK_SCALED_WEIGHT = 1.6, 1.35


class Block(NamedTuple):
    """What a table's model multiplies by, and how it picks its keys."""

    matrices: int
    weights: int  # that every GPU holds
    head_weights: int
    top_k: int = 0  # keys
    index_heads: int = 0

    def indexed(self, hidden: int, q_rank: int, heads: int, keys: int = 1) -> "Block":
        """With an indexer's projections: of its queries, and of its keys and heads' weights."""
        weights = q_rank * heads * 128 + hidden * (keys * 128 + heads)
        return self._replace(
            matrices=self.matrices + 2, weights=self.weights + weights, index_heads=heads
        )


def _latent(hidden: int, q_rank: int, nope_dim: int, v_dim: int) -> Block:
    head = q_rank * (nope_dim + 64) + 512 * (nope_dim + v_dim) + hidden * v_dim
    return Block(4, hidden * (q_rank + 576), head, top_k=2048)


def _compressed(hidden: int, q_rank: int, compressor: int, top_k: int = 0) -> Block:
    """Eight heads share a group of the output's two matrices."""
    head = 512 * (q_rank + 1024) + 1024 * hidden // 8
    return Block(5, hidden * (q_rank + 512 + compressor), head, top_k)


_DEEPSEEK, _GLM = _latent(7168, 1536, 128, 128), _latent(6144, 2048, 192, 256)
# By the kind of block, and a pattern for the names of the model and the operation.
BLOCKS = {
    "latent": {"DeepSeek-V3 ": _DEEPSEEK},
    "dsa": {
        "V3.2": _DEEPSEEK.indexed(7168, 1536, 64),
        "GLM-5.*module$": _GLM.indexed(6144, 2048, 32),
        "GLM-5.*skip_indexer$": _GLM,
    },
    "csa": {
        "V4-Flash": _compressed(4096, 1024, 2048, 512).indexed(4096, 1024, 64, keys=4),
        "V4-Pro": _compressed(7168, 1536, 2048, 1024).indexed(7168, 1536, 64, keys=4),
    },
    "hca": {"V4-Flash": _compressed(4096, 1024, 1024), "V4-Pro": _compressed(7168, 1536, 1024)},
    # Sixteen heads share a key, a value and a head of the indexer.
    "msa": {"MiniMax-M3": Block(2, 6144 * 128, 6144 * (2 * 128 + 3 * 128 // 16), 2048)},
}
COLUMNS = {"variant": "variant", "matrices": "k", "weights": "elements"}


def with_projections(table: pd.DataFrame, matrices: object, weights: object) -> pd.DataFrame:
    """Adds what `beyond_projections` needs, since a stored row does not know its GPU."""
    variant = gpu_key(str(table.device.iloc[0])) + " " + table.gemm_type
    return table.assign(variant=variant, matrices=matrices, weights=weights)


def described(kind: str, table: pd.DataFrame) -> pd.DataFrame:
    """Adds each row's `Block`, which is all zeros for a model that is not known."""
    facts = np.zeros((len(table), len(Block._fields)), int)
    names = table.model + " " + table.op_name
    for pattern, known in BLOCKS[kind].items():
        facts[names.str.contains(pattern)] = known
    matrices, weights, head_weights, top_k, index_heads = facts.T
    cache = table.kv_cache_dtype.str.removesuffix("_e4m3")
    table = table.assign(top_k=top_k, index_heads=index_heads, kv_cache_dtype=cache)
    return with_projections(table, matrices, weights + head_weights * table.num_heads)


def beyond_projections(rows: pd.DataFrame) -> pd.DataFrame:
    """Each row's time, less the datasheet's estimate of its projections."""
    projections = pd.Series(np.inf, rows.index)
    for variant, group in rows.groupby("variant"):
        gpu, dtype = str(variant).rsplit(" ", 1)
        if gpu in GPUS:
            projections[group.index] = _projections_ms(gpu, dtype, group)
    left = rows.latency_ms - projections
    return rows.assign(latency_ms=left)[left >= LEAST_REMAINDER * rows.latency_ms]


def _projections_ms(gpu: str, dtype: str, rows: pd.DataFrame) -> pd.Series:
    estimates = datasheet_profile(GPUS[gpu]).kernels
    assert estimates
    table = estimates.tables[f"gemm/{dtype.removesuffix('_block')}"]
    tokens = rows.batch * rows.m
    launch, weight = table.ms(tokens, {"fixed": 1}), table.ms(tokens, {"weights": 1})
    if dtype == "fp8_block":
        launch, weight = BLOCK_SCALED_LAUNCH * launch, BLOCK_SCALED_WEIGHT * weight
    return rows.k * launch + rows.elements * weight
