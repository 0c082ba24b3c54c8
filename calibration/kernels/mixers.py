"""The kernels of latent, sparse and recurrent layers: which rows count, and their features."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from calibration.kernels import mixer_blocks
from calibration.kernels.operation import Operation
from planner.cost import mixer_kernels
from planner.cost.kernels import Features, Size
from planner.cost.mixer_kernels import Heads

_HEADS = "heads in (8, 16, 32, 64, 128)"
_SPARSE_DECODES = f"{_HEADS} and batch <= 512 and 500 <= context <= 131072"
# A few long requests cannot fill the GPU, and would overstate what each token of context costs.
_DECODES = f"{_SPARSE_DECODES} and (batch >= 8 or context <= 8192)"
_PREFILLS = f"{_HEADS} and m >= 512 and batch * m <= 32768 and context <= 131072"
# Some sparse prefills were timed outside CUDA graphs, where short ones time the host's launches.
_SPARSE_PREFILLS = f"{_PREFILLS} and batch * m >= 4096"
_SIXTEEN_BIT = "variant.str.endswith('bfloat16')"  # narrower projections also quantize their inputs
# DeepSeek-V4 has no wider checkpoint. On RTX PRO 6000 its rows time a fallback, at 0.65 ms a token.
_BLOCK_FP8 = "variant.str.endswith('fp8_block') and not variant.str.startswith('rtx')"
_STATES = (
    "4 * batch * heads * head_dim**2"  # in bytes. A middling size stays in L2 between repeats.
)

_ATTENTION = {
    "kv_cache_dtype": "dtype",
    "batch_size": "batch",
    "isl": "m",
    "step": "context",
    "num_heads": "heads",
}
_BLOCK = {**_ATTENTION, **mixer_blocks.COLUMNS, "top_k": "top_k", "index_heads": "n"}
_ABSORB = {
    **mixer_blocks.COLUMNS,
    "bmm_dtype": "dtype",
    "batch": "batch",
    "num_tokens": "m",
    "num_heads": "heads",
}
_SCAN = {
    "phase": "variant",
    "state_dtype": "dtype",
    "batch_size": "batch",
    "seq_len": "m",
    "num_v_heads": "heads",
    "num_k_heads": "kv_heads",
    "head_v_dim": "head_dim",
}

_LATENT_DECODE = ("fixed", "query_elements", "kv_elements", "products", "wide_products")
_LATENT_PREFILL = ("fixed", "query_elements", "products")
_SPARSE = (*_LATENT_DECODE, "heads", "queries")
_SCORING = ("index_longest", "index_bytes", "index_products")


def _seen(rows: pd.DataFrame, limit: Size = 2**31) -> Size:
    """The tokens before each query, up to `limit`, summed over the queries."""
    filling = np.clip(limit - rows.context, 0, rows.m)
    return rows.batch * (filling * (rows.context + filling / 2) + (rows.m - filling) * limit)


def _indexer(t: pd.DataFrame, heads: Size, key_bytes: int, ratio: int = 1) -> Features:
    longest = t.context.where(t.m == 1, 0)
    sizes = t.batch * t.m, _seen(t) / ratio, longest / ratio
    return mixer_kernels.indexer(128 * heads, key_bytes, *sizes)


def _latent(dim: int, t: pd.DataFrame) -> Features:
    return mixer_kernels.attention(Heads(t.heads, dim, 576), t.batch * t.m, _seen(t))


def _dsa(t: pd.DataFrame) -> Features:
    queries, indexed = t.batch * t.m, np.sign(t.n)
    index = {
        **_indexer(t, t.n, 132),
        "choosing": np.where((t.m == 1) & (t.context >= t.top_k), 1, 0),
    }
    features = {name: indexed * size for name, size in index.items()}
    if indexed.all():  # nothing tells these from the attention's own, which then holds them
        features |= {"index_fixed": 0, "index_queries": 0}
    attended = mixer_kernels.attention(Heads(t.heads, 544, 576), queries, _seen(t, t.top_k))
    return {**attended, **features}


def _csa(t: pd.DataFrame) -> Features:
    keys = _seen(t, 128) + _seen(t, 4 * t.top_k) / 4
    return {
        **mixer_kernels.attention(Heads(t.heads, 512, 512), t.batch * t.m, keys),
        **_indexer(t, t.n, 132, ratio=4),
        # Two engines' decodes jump by 60 microseconds once there is a choice of keys, and fall
        # back at the longest contexts. Their top-k is slow on tied scores, so no step pays this.
        "tied_scores": np.where((t.m == 1) & t.context.between(4 * t.top_k + 4, 65536), 1, 0),
    }


def _hca(t: pd.DataFrame) -> Features:
    keys = _seen(t, 128) + _seen(t) / 128
    return mixer_kernels.attention(Heads(t.heads, 512, 512), t.batch * t.m, keys)


def _msa(t: pd.DataFrame) -> Features:
    groups = np.maximum(t.heads // 16, 1)
    shape = Heads(t.heads, 128, 256 * groups)
    return {
        **mixer_kernels.attention(shape, t.batch * t.m, _seen(t, t.top_k)),
        **_indexer(t, groups, 256),
    }


def _attention(
    file: str,
    rows: str,
    features: Callable[[pd.DataFrame], Features],
    terms: tuple[str, ...],
    block: str = "",
) -> Operation:
    """Of a kernel, or of a whole block of the kind named."""

    def chosen(table: pd.DataFrame) -> Features:
        return {name: size for name, size in features(table).items() if name in terms}

    if not block:
        return Operation(file, _ATTENTION, rows, chosen, terms, shape=("heads",))
    return Operation(
        f"{file}_module",
        _BLOCK,
        f"k > 0 and {rows}",
        chosen,
        terms,
        shape=("heads", "elements"),
        read=partial(mixer_blocks.described, block),
        prepare=mixer_blocks.beyond_projections,
    )


def _sparse(
    kind: str,
    file: str,
    rows: str,
    features: Callable[[pd.DataFrame], Features],
    terms: tuple[str, ...],
) -> dict[str, Operation]:
    phases = ("decode", "generation", _SPARSE_DECODES), ("prefill", "context", _SPARSE_PREFILLS)
    return {
        f"{kind}_{phase}": _attention(f"{file}_{word}", f"{used} and {rows}", features, terms, kind)
        for phase, word, used in phases
    }


def _summed(rows: pd.DataFrame, part: Size, shape: list[str]) -> pd.DataFrame:
    """One row for each shape at which both of its parts were timed."""
    parts = rows.groupby([*shape, part]).latency_ms.median().groupby(shape)
    return parts.sum()[parts.size() == 2].reset_index()


def _read_absorb(table: pd.DataFrame) -> pd.DataFrame:
    table = table.assign(gemm_type=table.bmm_dtype, batch=1, kernel_source=table.op_name)
    return mixer_blocks.with_projections(table, 1, table.num_heads * 512 * 256)


def _absorbed(rows: pd.DataFrame) -> pd.DataFrame:
    """Both products, less the projection of keys and values that they stand in for."""
    shape = ["dtype", "variant", "k", "elements", "heads", "batch", "m"]
    return mixer_blocks.beyond_projections(_summed(rows, rows.kernel, shape))


def _scans(kind: str) -> dict[str, Operation]:
    """A convolution and a recurrence have a row each."""
    shape = ["dtype", "batch", "m", "heads", "kv_heads", "head_dim"]
    operation = partial(
        Operation,
        kind,
        _SCAN,
        shape=("heads", "kv_heads"),
        read=lambda table: table.assign(state_dtype="float32"),
        prepare=lambda rows: _summed(rows, rows.kernel.str.contains("conv1d"), shape),
    )
    return {
        f"{kind}_decode": operation(
            # The first kernel's rows beat the roofline. The other two hold the convolution too.
            "variant == 'generation' and heads >= 4 and batch <= 512 "
            f"and not 2**22 < {_STATES} < 2**27 "
            "and kernel not in "
            "('fused_recurrent_gated_delta_rule', 'kda_fused_decode', 'fused_kda_decode')",
            lambda t: mixer_kernels.scan_decode(4 * t.heads * t.head_dim**2, t.batch),
            ("fixed", "state_bytes"),
        ),
        f"{kind}_prefill": operation(
            # Prompts of one step run side by side, so its longest sets the time. Few have many.
            "variant == 'context' and heads >= 4 and batch == 1 and 1024 <= m <= 32768",
            lambda t: mixer_kernels.scan_prefill(t.heads * t.head_dim**2, t.batch * t.m),
            ("fixed", "tokens", "state_elements"),
        ),
    }


def _for_one_sublayer(rows: pd.DataFrame) -> pd.DataFrame:
    """A row times the mixing before, or after, both halves of a layer."""
    both = _summed(rows, rows.variant, ["dtype", "m", "elements"])
    return both.assign(latency_ms=both.latency_ms / 2)


# Its kernels have capital names. One of them takes fp8 queries, which vLLM must be asked for.
_VLLM = f"{_SIXTEEN_BIT} and kernel.str.isupper() and kernel != 'TRTLLM_RAGGED'"
_ABSORBED, _EXPANDED = partial(_latent, 544), partial(_latent, 160)

# The Mamba-2 table is left out. Its decodes are ten times faster than the state can be read, so
# it times the convolution alone.
OPERATIONS = {
    # Some of SGLang's rows time paths that a server avoids: decodes that widen a whole fp8 cache,
    # and absorbed prefills, at over three times the arithmetic.
    "latent_decode": _attention(
        "generation_mla",
        f"{_DECODES} and not (kernel == 'flash_attention' and dtype == 'fp8')",
        _ABSORBED,
        _LATENT_DECODE,
    ),
    "latent_prefill": _attention(
        "context_mla",
        f"{_PREFILLS} and kernel not in ('flash_attention', 'triton')",
        _EXPANDED,
        _LATENT_PREFILL,
    ),
    "absorb": Operation(
        "mla_bmm",
        _ABSORB,
        f"dtype == 'bfloat16' and {_HEADS} and m <= 512",
        lambda t: mixer_kernels.absorb(t.heads, t.m),
        ("fixed", "query_heads"),
        shape=("heads",),
        read=_read_absorb,
        prepare=_absorbed,
    ),
    # vLLM's latent attention was timed only as a whole block.
    "latent_block_decode": _attention(
        "mla_generation", f"{_DECODES} and {_VLLM}", _ABSORBED, _LATENT_DECODE, "latent"
    ),
    "latent_block_prefill": _attention(
        "mla_context", f"{_PREFILLS} and {_VLLM}", _EXPANDED, _LATENT_PREFILL, "latent"
    ),
    # SGLang attends densely while no prompt of a batch is longer than top-k. TensorRT-LLM's
    # decodes take twice as long at a context of exactly top-k as on either side of it.
    **_sparse(
        "dsa",
        "dsa",
        f"{_SIXTEEN_BIT} and not kernel.str.contains('dense_mha') "
        "and not (kernel == 'default' and context == top_k)",
        _dsa,
        (*_SPARSE, *_SCORING, "index_fixed", "index_queries", "choosing"),
    ),
    **_sparse("csa", "dsv4_csa", _BLOCK_FP8, _csa, (*_SPARSE, *_SCORING, "tied_scores")),
    **_sparse("hca", "dsv4_hca", _BLOCK_FP8, _hca, _SPARSE),
    # TensorRT-LLM's rows are of a fallback in PyTorch, or time the host at every size.
    **_sparse(
        "msa",
        "msa",
        f"{_SIXTEEN_BIT} and heads <= 64 and kernel not in ('default', 'msa_fmha_sm100')",
        _msa,
        ("fixed", "queries", "query_elements", "kv_elements", "products", *_SCORING),
    ),
    **_scans("gdn"),
    **_scans("kda"),
    "hyper_connection": Operation(
        "mhc_module",
        {"dtype": "dtype", "op_name": "variant", "num_tokens": "m", "elements": "elements"},
        "variant in ('pre', 'post') and m <= 32768",
        lambda t: mixer_kernels.hyper_connection(t.elements, t.m),
        ("fixed", "elements"),
        shape=("m",),
        read=lambda t: t.assign(dtype="bfloat16", elements=t.hc_mult * t.hidden_size),
        prepare=_for_one_sublayer,
    ),
}
