"""Kernel times from a datasheet alone: the roofline, at typical efficiencies."""

import numpy as np

from planner.catalog.gpus import Gpu
from planner.catalog.precision import Quantization, bytes_per_weight
from planner.cost.kernels import KernelCosts, KernelTable
from planner.cost.mixer_datasheet import mixer_tables
from planner.cost.profile import Profile
from planner.cost.roofline import bytes_per_ms, flops_per_ms
from planner.cost.step import Floats

# Shares of peak, and launch times, typical of the five GPUs whose kernels were measured.
BANDWIDTH, MATMUL, ATTENTION, EXPERT_MATMUL, LINK = 0.87, 0.72, 0.55, 0.5, 0.65
GEMM_MS, ATTENTION_MS, MOE_MS, ALL_REDUCE_MS = 0.004, 0.012, 0.025, 0.006
BAND = 0.3

TOKENS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096, 32768)
# The names that kernel tables give each precision.
DTYPES: dict[Quantization, str] = {
    "none": "bfloat16",
    "fp8": "fp8",
    "int8": "int8",
    "int4": "int4_wo",
    "mxfp4": "w4a16_mxfp4",
    "nvfp4": "nvfp4",
}


def datasheet_profile(gpu: Gpu) -> Profile:
    tokens, tables = np.array(TOKENS), mixer_tables(gpu)
    byte_ms = 1 / (BANDWIDTH * bytes_per_ms(gpu))
    for quantization, dtype in DTYPES.items():
        read, flop = bytes_per_weight(quantization) * byte_ms, 1 / flops_per_ms(gpu, quantization)
        weights = _overlapped(read, 2 * tokens * flop / MATMUL)
        tables[f"gemm/{dtype}"] = _table(TOKENS, fixed=GEMM_MS, weights=weights)
        product = 6 * flop / EXPERT_MATMUL
        tables[f"moe/{dtype}"] = _table(TOKENS, fixed=MOE_MS, weights=3 * read, products=product)
    for dtype, size in (("bfloat16", 2), ("fp8", 1)):
        tables[f"decode/{dtype}"] = _table((1,), fixed=ATTENTION_MS, kv_elements=2 * size * byte_ms)
        product = 4 / (ATTENTION * flops_per_ms(gpu))
        tables[f"prefill/{dtype}"] = _table((1,), fixed=ATTENTION_MS, products=product)
    for tp in (2, 4, 8):
        sizes = (1, 2**30)
        # AMD's figure is the sum of a link to each other GPU of the node.
        share = (tp - 1) / 7 if gpu.vendor == "amd" else 1
        ring = 2 * (tp - 1) / tp * np.array(sizes) / (LINK * share * gpu.link_gb_s * 1e6)
        tables[f"all_reduce/{tp}"] = _table(sizes, fixed=ALL_REDUCE_MS + ring)
    caveat = (
        f"No kernel of {gpu.label} was measured: its step costs are estimates from the datasheet. "
        "`servecast calibrate` replaces them with measurements."
    )
    name = f"{gpu.name}-datasheet".replace("-datasheet-", "-")
    return Profile(
        name, "datasheet", gpu.name, "", BAND, caveats=(caveat,), kernels=KernelCosts(tables)
    )


def _overlapped(read: float, compute: Floats) -> Floats:
    """The larger of the two, with the rounded knee that measured kernels show."""
    return np.cbrt(read**3 + compute**3)


def _table(knots: tuple[int, ...], **terms: float | Floats) -> KernelTable:
    return KernelTable(
        knots, {k: tuple(np.broadcast_to(v, len(knots)).tolist()) for k, v in terms.items()}
    )
