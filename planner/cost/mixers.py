"""What attention and recurrent layers add to a step, beyond their projections."""

from collections import defaultdict

from planner.catalog.ops import ScanOp
from planner.cost import kernels
from planner.cost.datasheet import DTYPES, scan_ms
from planner.cost.roofline import Rank, attention_terms
from planner.cost.tables import Tables


def mixer_terms(rank: Rank, tables: Tables, setup_share: float) -> dict[str, float]:
    """Their part of each term of a step cost, with `fixed` and `token` for its curve.

    `setup_share` is how much of attention's set-up for each sequence its KV reads do not hide.
    """
    terms = _attention(rank, tables)
    terms["sequence_ms"] *= setup_share
    for scan, layers in rank.ops(ScanOp):
        times = scan_ms(rank.gpu, scan)
        for term, ms in zip(("fixed", "sequence_ms", "token"), times, strict=True):
            terms[term] += layers * ms
    return terms


def _attention(rank: Rank, tables: Tables) -> dict[str, float]:
    cache = DTYPES[rank.cache_precision]
    decode, prefill = tables[f"decode/{cache}"], tables[f"prefill/{cache}"]
    terms: dict[str, float] = defaultdict(float)
    units = (0, 0), (1, 0), (0, 1)
    for op, layers in rank.attention_ops():
        cached = op.heads, op.kv_elements / (2 * op.head_dim), op.head_dim
        fixed, sequence, kv_token = (
            layers * decode.at_knots(kernels.decode_attention(*unit, *cached))[0] for unit in units
        )
        computed = op.heads, op.prefill_head_dim
        launch, token, pair = (
            layers * prefill.at_knots(kernels.prefill_attention(*unit, *computed))[0]
            for unit in units
        )
        kv_term, pair_term = attention_terms(op)
        terms["fixed"] += fixed
        terms["token"] += token - launch
        terms["sequence_ms"] += max(0.0, (sequence - fixed) - (token - launch))
        terms[kv_term] += kv_token - fixed
        terms[pair_term] += pair - launch
    return terms
