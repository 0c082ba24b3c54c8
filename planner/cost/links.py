"""The time that GPUs take to exchange activations, inside a node and between nodes."""

import math

import numpy as np

from planner.catalog.gpus import Gpu
from planner.catalog.ops import MoeOp
from planner.cost import kernels
from planner.cost.step import Floats
from planner.cost.tables import Tables

# Read off the tables of NCCL, DeepEP and TensorRT-LLM's all-to-all, to which a test holds them.
NCCL_HOP_MS = 0.003  # for each GPU of a ring
NETWORK_MS = 0.02  # what leaving the link domain adds to an exchange
ALL_TO_ALL_MS = 0.035  # a dispatch and a combine
BULK_MS = 0.2  # the same, by the kernels that send a token to each node only once
RING, ALL_TO_ALL, NETWORK, BULK_NETWORK = 0.65, 0.45, 0.93, 0.65  # shares of a link's rate
DISPATCH_BYTES, COMBINE_BYTES = 1, 2  # for each element: tokens go out in 8 bits


def all_reduce_ms(tables: Tables, gpus: int, message_bytes: Floats) -> Floats:
    """The engine's own kernel inside a node, and a ring between nodes."""
    gpu = tables.gpu
    if gpus == 1:
        return np.zeros_like(message_bytes)
    local = min(gpus, gpu.gpus_per_node)
    # Powers of two up to 8 are measured. Any other size takes the next one's time.
    table = tables[f"all_reduce/{min(8, 1 << (max(2, local) - 1).bit_length())}"]
    inside = table.ms(message_bytes, kernels.all_reduce())
    if (nodes := math.ceil(gpus / local)) == 1:
        return inside
    between = _ring_ms(nodes, message_bytes / local, _rate(gpu, gpus))
    return inside + between + _leaving_ms(gpu, gpus)


def gather_and_scatter_ms(gpu: Gpu, gpus: int, message_bytes: Floats) -> Floats:
    """Every GPU gets all ranks' tokens, and each rank its own share of the sums."""
    inside = _ring_ms(gpus, message_bytes, gpu.link_gb_s)
    if gpus <= gpu.gpus_per_link_domain:
        return inside + NCCL_HOP_MS * 4
    across = _ring_ms(gpus, message_bytes, gpu.network_gb_s * gpu.gpus_per_link_domain)
    return np.maximum(inside, across) + 2 * NETWORK_MS


def all_to_all_ms(gpu: Gpu, moe: MoeOp, tokens: Floats) -> Floats:
    """One GPU sends its tokens to their experts' GPUs, and gets their results back."""
    token_bytes = (DISPATCH_BYTES + COMBINE_BYTES) * moe.hidden
    local = min(moe.ep, gpu.gpus_per_link_domain)
    copies = (local - 1) * kernels.reached_share(moe.ep, moe.top_k)
    inside = _sending_ms(tokens * token_bytes * copies, ALL_TO_ALL * gpu.link_gb_s)
    if (domains := math.ceil(moe.ep / local)) == 1:
        return ALL_TO_ALL_MS + inside
    copies = moe.top_k * (1 - 1 / domains)
    direct = _sending_ms(tokens * token_bytes * copies, NETWORK * gpu.network_gb_s)
    copies = (domains - 1) * kernels.reached_share(domains, moe.top_k)
    bulk = _sending_ms(tokens * token_bytes * copies, BULK_NETWORK * gpu.network_gb_s)
    across = np.minimum(ALL_TO_ALL_MS + NETWORK_MS + direct, BULK_MS + bulk)
    return np.maximum(ALL_TO_ALL_MS + inside, across)


def send_ms(gpu: Gpu, gpus: int, message_bytes: Floats) -> Floats:
    """From one GPU to another, of a replica of so many."""
    sending = _sending_ms(message_bytes, RING * _rate(gpu, gpus))
    return 2 * NCCL_HOP_MS + _leaving_ms(gpu, gpus) + sending


def _ring_ms(members: int, message_bytes: Floats, gb_s: float) -> Floats:
    sent = 2 * (members - 1) / members * message_bytes
    return NCCL_HOP_MS * members + _sending_ms(sent, RING * gb_s)


def _rate(gpu: Gpu, gpus: int) -> float:
    return gpu.link_gb_s if gpus <= gpu.gpus_per_link_domain else gpu.network_gb_s


def _leaving_ms(gpu: Gpu, gpus: int) -> float:
    return 0 if gpus <= gpu.gpus_per_link_domain else NETWORK_MS


def _sending_ms(message_bytes: Floats, gb_s: float) -> Floats:
    return message_bytes / (gb_s * 1e6)
