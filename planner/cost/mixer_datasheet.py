"""Latent, sparse and recurrent kernels from a datasheet alone.

The figures follow one fit to the tables of all engines on the Hopper and Blackwell GPUs together.
"""

from typing import NamedTuple

from planner.catalog.gpus import Gpu
from planner.cost.kernels import KernelTable
from planner.cost.roofline import bytes_per_ms, flops_per_ms


class Estimate(NamedTuple):
    """What a unit of each feature takes: a time, or bytes or operations at the peak rate."""

    microseconds: dict[str, float]
    moved: dict[str, float]  # `kv_elements` is for each byte of an element
    computed: dict[str, float]


_ATTENTION = {
    "latent_decode": Estimate(
        {"fixed": 14}, {"query_elements": 9, "kv_elements": 1.3}, {"products": 1.3}
    ),
    "latent_prefill": Estimate({}, {"query_elements": 14}, {"products": 6}),
    "dsa_decode": Estimate(
        {"fixed": 20, "heads": 0.15, "index_fixed": 35, "index_longest": 3e-4},
        {"queries": 1e6, "kv_elements": 1.8, "index_bytes": 1.3},
        {"products": 3, "index_products": 1},
    ),
    "dsa_prefill": Estimate(
        {},
        {"queries": 4.3e5, "query_elements": 9, "kv_elements": 1.1, "index_queries": 2e5},
        {"products": 0.8, "wide_products": 3.2, "index_products": 5.9},
    ),
    "csa_decode": Estimate(
        {"fixed": 25, "index_longest": 1e-4},
        {"queries": 5e5, "query_elements": 12, "kv_elements": 4.8, "index_bytes": 4},
        {"wide_products": 4.8},
    ),
    "csa_prefill": Estimate(
        {},
        {"queries": 3.1e5, "query_elements": 4.4, "kv_elements": 2.9, "index_bytes": 0.6},
        {"products": 2.1, "wide_products": 4.3},
    ),
    "hca_decode": Estimate(
        {"fixed": 17}, {"queries": 3.9e5, "query_elements": 15, "kv_elements": 5.2}, {}
    ),
    "hca_prefill": Estimate(
        {}, {"queries": 4.4e5, "query_elements": 7.3, "kv_elements": 1.3}, {"wide_products": 7.6}
    ),
    "msa_decode": Estimate(
        {"fixed": 23},
        {"queries": 2.5e5, "query_elements": 80, "kv_elements": 1.5, "index_bytes": 1.3},
        {},
    ),
    "msa_prefill": Estimate(
        {}, {"queries": 4e4, "query_elements": 9}, {"products": 24, "index_products": 30}
    ),
}
_OTHERS = {
    "absorb/bfloat16": Estimate({"fixed": 4}, {"query_heads": 1100}, {}),
    "gdn_decode/float32": Estimate({"fixed": 5.6}, {"state_bytes": 2.4}, {}),
    "gdn_prefill/float32": Estimate({"tokens": 0.039}, {"state_elements": 0.26}, {}),
    "kda_decode/float32": Estimate({"fixed": 5.6}, {"state_bytes": 2.7}, {}),
    "kda_prefill/float32": Estimate({"tokens": 0.059}, {"state_elements": 0.59}, {}),
    "hyper_connection/bfloat16": Estimate({"fixed": 13}, {"elements": 12}, {}),
}


def mixer_tables(gpu: Gpu) -> dict[str, KernelTable]:
    tables = {key: _table(estimate, gpu) for key, estimate in _OTHERS.items()}
    for dtype, size in (("bfloat16", 2), ("fp8", 1)):
        tables |= {f"{op}/{dtype}": _table(e, gpu, size) for op, e in _ATTENTION.items()}
    return tables


def _table(estimate: Estimate, gpu: Gpu, element_bytes: int = 1) -> KernelTable:
    terms = {name: time / 1000 for name, time in estimate.microseconds.items()}
    terms |= {name: size / bytes_per_ms(gpu) for name, size in estimate.moved.items()}
    terms |= {name: count / flops_per_ms(gpu) for name, count in estimate.computed.items()}
    if "kv_elements" in terms:
        terms["kv_elements"] *= element_bytes
    return KernelTable((1,), {name: (ms,) for name, ms in terms.items()})
