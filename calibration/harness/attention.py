"""Attention of a segment's queries, [tokens, heads, dim], over a pool, [slots, 2, heads, dim]."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from calibration.harness.batch import Segment

Attend = Callable[[Tensor, Tensor, Segment], Tensor]


def flash(q: Tensor, pool: Tensor, segment: Segment) -> Tensor:
    """FlashAttention 2, through the operator: `varlen_attn` lacks GQA and `seqused_k` in 2.11."""
    prefill = segment.max_q > 1
    # A decode's keys already start at its window. Naming one would turn off split KV.
    windowed = prefill and segment.window > 0
    output: Tensor = torch.ops.aten._flash_attention_forward(
        q,
        pool[:, 0],
        pool[:, 1],
        segment.cu_seq_q,
        segment.cu_seq_k,
        segment.max_q,
        segment.max_k,
        0.0,  # dropout
        prefill,  # causal, aligned to the last key
        False,  # debug mask
        window_size_left=segment.window - 1 if windowed else -1,
        window_size_right=0 if windowed else -1,
        seqused_k=segment.seqused_k,
    )[0]
    return output


def per_request(q: Tensor, pool: Tensor, segment: Segment) -> Tensor:
    """One SDPA call for each request. The CPU's path, and the fallback on CUDA."""
    kv_heads, outputs, row = pool.shape[2], [], 0
    for queries, start, keys in segment.spans:
        k, v = pool[start : start + keys].permute(1, 2, 0, 3).unsqueeze(2)  # [kv heads, 1, keys, d]
        grouped = q[row : row + queries].unflatten(1, (kv_heads, -1))
        if queries == 1:  # heads that share keys become one head's queries, so KV is read once
            output = scaled_dot_product_attention(grouped.transpose(0, 1), k, v).transpose(0, 1)
        else:
            # `is_causal` aligns to the first key, which is wrong after cached context.
            if (queries, keys) not in segment.masks:
                segment.masks[queries, keys] = visible(queries, keys, segment.window, q.device)
            k, v = (tensor.expand(-1, grouped.shape[2], -1, -1) for tensor in (k, v))
            mask = segment.masks[queries, keys]
            output = scaled_dot_product_attention(grouped.permute(1, 2, 0, 3), k, v, mask)
            output = output.permute(2, 0, 1, 3)
        outputs.append(output.flatten(1, 2))
        row += queries
    return torch.cat(outputs)


def reference(q: Tensor, pool: Tensor, segment: Segment) -> Tensor:
    """The definition, in 32 bits, against which the others are checked."""
    outputs, row = [], 0
    for queries, start, keys in segment.spans:
        kv = pool[start : start + keys].float().repeat_interleave(q.shape[1] // pool.shape[2], 2)
        scores = torch.einsum("qhd,khd->hqk", q[row : row + queries].float(), kv[:, 0])
        scores = scores.masked_fill(~visible(queries, keys, segment.window, q.device), -torch.inf)
        weights = (scores * q.shape[2] ** -0.5).softmax(-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, kv[:, 1]))
        row += queries
    return torch.cat(outputs)


def visible(queries: int, keys: int, window: int, device: torch.device) -> Tensor:
    """Which keys each query sees, the last query being at the last key."""
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return mask.triu(keys - queries - window + 1) if window else mask
