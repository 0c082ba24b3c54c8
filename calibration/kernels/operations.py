"""The kernels that nearly every model runs: which of their rows count, and their features."""

from collections.abc import Callable

import pandas as pd

from calibration.kernels import mixers
from calibration.kernels.operation import Operation
from planner.cost import kernels

L2_ELEMENTS = 2**26  # a smaller KV cache stays in L2 between a benchmark's repeats
# A small matrix that takes this many times as long as in 16 bits was timed with the host's
# launches, or with a search for its scale, which a server leaves out or fuses.
LAUNCH_BOUND = 2.4

FEWEST_SHAPES = 4

_EXPERTS = ("n", "k", "experts", "tp")
_HEADS = ("heads", "kv_heads", "head_dim")
_FULL_ATTENTION = "window == 0 and head_dim <= 256 and heads >= 4"
_ATTENTION = {
    "kv_cache_dtype": "dtype",
    "batch_size": "batch",
    "isl": "m",
    "step": "context",
    "num_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "head_dim": "head_dim",
    "window_size": "window",
}
_MOE = {
    "moe_dtype": "dtype",
    "distribution": "variant",
    "num_tokens": "m",
    "inter_size": "n",
    "hidden_size": "k",
    "num_experts": "experts",
    "topk": "top_k",
    "moe_tp_size": "tp",
    "moe_ep_size": "ep",
}


def _with_default(**values: object) -> Callable[[pd.DataFrame], pd.DataFrame]:
    """Some engines' tables lack a column."""
    return lambda table: table.assign(**{k: v for k, v in values.items() if k not in table})


def _timed_on_the_gpu(rows: pd.DataFrame) -> pd.DataFrame:
    small = rows[rows.m <= 16].groupby("dtype").latency_ms.quantile(0.02)
    return rows[rows.dtype.map(small) <= LAUNCH_BOUND * small.min()]


def _fastest(rows: pd.DataFrame) -> pd.DataFrame:
    """Of the kernels that can run a shape, a server is set up with the best."""
    shape = ["dtype", "m", "n", "k", "experts", "top_k", "tp", "ep"]
    best = rows.sort_values("latency_ms").drop_duplicates(shape).sort_index()
    # The shapes that the usual kernel cannot run would blur the fit of those that it can.
    usual = best.groupby("dtype").kernel.agg(lambda kernels: kernels.mode()[0])
    best = best[best.kernel == best.dtype.map(usual)]
    # A few shapes cannot tell the terms apart.
    shapes = best.drop_duplicates(["dtype", *_EXPERTS]).dtype.value_counts()
    return best[best.dtype.map(shapes) >= FEWEST_SHAPES]


OPERATIONS = {
    "gemm": Operation(
        "gemm",
        {"gemm_dtype": "dtype", "m": "m", "n": "n", "k": "k"},
        "n >= 512 and k >= 512 and 2**21 <= n * k <= 2**30 "
        "and dtype in ('bfloat16', 'fp8', 'fp8_block', 'nvfp4', 'int4_wo')",
        lambda t: kernels.gemm(t.n, t.k),
        required=("fixed", "weights"),
        shape=("n", "k"),
        knot="m",
        prepare=_timed_on_the_gpu,
    ),
    "decode": Operation(
        "generation_attention",
        _ATTENTION,
        f"{_FULL_ATTENTION} and batch <= 1024 and "
        f"(batch * context * kv_heads * head_dim >= {L2_ELEMENTS} or batch * context <= 4096)",
        lambda t: kernels.decode_attention(
            t.batch, t.batch * t.context, t.heads, t.kv_heads, t.head_dim
        ),
        required=("fixed", "kv_elements"),
        shape=_HEADS,
        read=_with_default(window_size=0),
    ),
    "prefill": Operation(
        "context_attention",
        _ATTENTION,
        f"{_FULL_ATTENTION} and m >= 128 and batch * m <= 32768",
        lambda t: kernels.prefill_attention(
            t.batch * t.m, t.batch * t.m**2 / 2, t.heads, t.head_dim
        ),
        required=("fixed", "products"),
        shape=_HEADS,
        read=_with_default(window_size=0),
    ),
    "moe": Operation(
        "moe",
        _MOE,
        # Routing in real traffic is uneven. Under expert parallelism most of these tables send
        # all of a token's choices to the GPU that is timed, so they say nothing of a real one.
        "variant == 'power_law_1.01' and ep == 1 and tp <= 8 and m <= 16384 and dtype != 'fp8' "
        "and not kernel.str.contains('w4a4mxfp4|nongated|situ')",
        lambda t: kernels.moe(t.m, t.experts, t.top_k, t.n / t.tp, t.k),
        required=("fixed", "weights", "products"),
        shape=_EXPERTS,
        knot="m",
        prepare=_fastest,
    ),
    "all_reduce": Operation(
        "custom_allreduce",
        {
            "allreduce_dtype": "dtype",
            "backend": "variant",
            "num_gpus": "tp",
            "message_size": "elements",
        },
        "variant.str.endswith('graph')",
        lambda _: kernels.all_reduce(),
        required=("fixed",),
        knot="2 * elements",
        by="tp",
        read=_with_default(backend="graph"),
    ),
    **mixers.OPERATIONS,
}
