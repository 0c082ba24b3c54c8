"""What attention and recurrent layers add to a step, beyond their projections."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from planner.catalog import shard
from planner.catalog.ops import (
    AttentionOp,
    HyperConnectionOp,
    IndexerOp,
    LatentAttentionOp,
    ScanOp,
    SparseAttentionOp,
)
from planner.cost import kernels, mixer_kernels
from planner.cost.datasheet import DTYPES
from planner.cost.kernels import Features, KernelTable
from planner.cost.mixer_floor import FULL, WINDOWED, sparse_keys, state_share
from planner.cost.mixer_kernels import Heads
from planner.cost.roofline import Rank
from planner.cost.tables import Tables

Terms = dict[str, float]

# A step's work does not say how long its longest context is. It is taken as this share of the sum.
LONGEST_SHARE = 1 / 32
_UNCHECKED = "no whole step or served run covers"
_CAVEATS = {
    "mamba2": f"{_UNCHECKED} Mamba layers, which are timed as gated-delta ones of the same size",
    "kda": f"{_UNCHECKED} Kimi delta attention",
    "msa": f"{_UNCHECKED} MiniMax's sparse attention",
}


class Line(NamedTuple):
    """A kernel's milliseconds for a launch, for each query, and for each key of a query."""

    fixed: float
    query: float
    key: float = 0.0


def mixer_terms(rank: Rank, tables: Tables, setup_share: float, drafts: int = 0) -> Terms:
    """Their part of each term of a step cost, with `fixed` and `token` for its curve.

    `setup_share` is how much of attention's set-up for each sequence its KV reads do not hide.
    `drafts` is how many each decode verifies.
    """
    total: Terms = defaultdict(float, fixed=0.0, token=0.0)
    for terms, layers in _layers(rank, tables, setup_share, drafts):
        for name, ms in terms.items():
            total[name] += layers * ms
    return total


def mixer_caveats(rank: Rank) -> list[str]:
    """Clauses on the layers whose kernels' times were never checked against a whole step."""
    kinds = {op.kind for op, _ in rank.ops(ScanOp)}
    return [text for kind, text in _CAVEATS.items() if kind in kinds or kind == _picking(rank)]


def _layers(
    rank: Rank, tables: Tables, setup_share: float, drafts: int
) -> Iterator[tuple[Terms, int]]:
    cache = DTYPES[rank.cache_precision]
    for plain, layers in rank.ops(AttentionOp):
        yield _attention(plain, tables, cache, setup_share), layers
    for latent, layers in rank.ops(LatentAttentionOp):
        yield _latent(latent, tables, cache, drafts), layers
    for sparse, layers in rank.ops(SparseAttentionOp):
        yield _sparse(sparse, tables, cache, shard.work_window(rank.model)), layers
    for indexer, layers in rank.ops(IndexerOp):
        yield _indexer(indexer, *_sparse_tables(_picking(rank), tables, cache)), layers
    for scan, layers in rank.ops(ScanOp):
        yield _scan(scan, tables, drafts), layers
    for hyper, layers in rank.ops(HyperConnectionOp):
        features = partial(mixer_kernels.hyper_connection, hyper.streams * hyper.hidden)
        line = _line(tables["hyper_connection/bfloat16"], features)
        yield _terms(line, line), layers


def _attention(op: AttentionOp, tables: Tables, cache: str, setup_share: float) -> Terms:
    cached = op.heads, op.kv_elements / (2 * op.head_dim), op.head_dim
    decode = _keyed(
        tables[f"decode/{cache}"], lambda n, keys: kernels.decode_attention(n, keys, *cached)
    )
    prefill = _keyed(
        tables[f"prefill/{cache}"],
        lambda n, keys: kernels.prefill_attention(n, keys, op.heads, op.prefill_head_dim),
    )
    terms = _terms(decode, prefill, WINDOWED if op.window else FULL)
    terms["sequence_ms"] *= setup_share
    return terms


def _latent(op: LatentAttentionOp, tables: Tables, cache: str, drafts: int) -> Terms:
    # A table of the whole block holds the absorbed products. One of the kernel does not.
    whole = f"latent_block_decode/{cache}" in tables.measured
    name = "latent_block" if whole else "latent"
    absorbed = Heads(op.heads, (op.kv_elements + op.kv_rank) / 2, op.kv_elements)
    decoding = tables[f"{name}_decode/{cache}"]
    decode = _attending(decoding, absorbed)
    prefill = _attending(
        tables[f"{name}_prefill/{cache}"], absorbed._replace(dim=op.prefill_head_dim)
    )
    if not whole:
        products = _line(tables["absorb/bfloat16"], partial(mixer_kernels.absorb, op.heads))
        decode = Line(decode.fixed + products.fixed, decode.query + products.query, decode.key)
    if drafts:
        # Drafts are absorbed too, and so cost as more heads do, which a prefill's pairs may not.
        verify = _attending(decoding, absorbed._replace(heads=op.heads * (1 + drafts)))
        decode = decode._replace(key=max(decode.key, verify.key - (1 + drafts) * prefill.key))
    return _terms(decode, prefill)


def _sparse(op: SparseAttentionOp, tables: Tables, cache: str, window: int) -> Terms:
    shape = Heads(op.heads, (op.head_dim + op.v_dim) / 2, op.kv_elements)
    names, keys = sparse_keys(op, window)
    lines = (_attending(table, shape) for table in _sparse_tables(op.kind, tables, cache))
    # Its window of last tokens is short, and taken as always full.
    decode, prefill = (Line(a.fixed, a.query + op.window * a.key, keys * a.key) for a in lines)
    return _terms(decode, prefill, names)


def _sparse_tables(kind: str, tables: Tables, cache: str) -> tuple[KernelTable, KernelTable]:
    if kind in ("csa", "hca", "swa"):  # their cache is always fp8, and they share a kernel
        kind, cache = kind.replace("swa", "hca"), "fp8"
    return tables[f"{kind}_decode/{cache}"], tables[f"{kind}_prefill/{cache}"]


def _picking(rank: Rank) -> str:
    """The kind of attention that the model's indexers serve, in whose tables they are timed."""
    return next((op.kind for op, _ in rank.ops(SparseAttentionOp) if op.top_k), "")


def _indexer(op: IndexerOp, decode: KernelTable, prefill: KernelTable) -> Terms:
    def features(queries: float, tokens: float) -> Features:
        keys, width = tokens / op.ratio, op.heads * op.head_dim
        return mixer_kernels.indexer(width, op.key_bytes, queries, keys, keys * LONGEST_SHARE)

    return _terms(_keyed(decode, features), _keyed(prefill, features))


def _scan(op: ScanOp, tables: Tables, drafts: int) -> Terms:
    kind = "kda" if op.kind == "kda" else "gdn"
    moved = op.state_elements * op.state_element_bytes * state_share(drafts)
    decode = _line(tables[f"{kind}_decode/float32"], partial(mixer_kernels.scan_decode, moved))
    prefill = _line(
        tables[f"{kind}_prefill/float32"], partial(mixer_kernels.scan_prefill, op.state_elements)
    )
    return _terms(decode, prefill)


def _terms(decode: Line, prefill: Line, names: tuple[str, str] = FULL) -> Terms:
    """Every token pays what a prefill's does, and a decode whatever more it needs."""
    return {
        "fixed": decode.fixed,
        "token": prefill.query,
        "sequence_ms": max(0.0, decode.query - prefill.query),
        names[0]: decode.key,
        names[1]: prefill.key,
    }


def _attending(table: KernelTable, shape: Heads) -> Line:
    return _keyed(table, partial(mixer_kernels.attention, shape))


def _line(table: KernelTable, features: Callable[[float], Features]) -> Line:
    return _keyed(table, lambda queries, _: features(queries))


def _keyed(table: KernelTable, features: Callable[[float, float], Features]) -> Line:
    fixed, query, key = (table.at_knots(features(*n))[0] for n in ((0, 0), (1, 0), (0, 1)))
    return Line(fixed, query - fixed, key - fixed)
