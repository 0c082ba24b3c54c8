import json

import pytest
import torch

from calibration.harness.grid import Limits
from calibration.harness.layout import Layout
from calibration.harness.model import Builder, Kernels, Transformer

TWO_LAYERS = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 128,
    "vocab_size": 256,
    "max_position_embeddings": 512,
}


@pytest.fixture(autouse=True)
def one_seeded_thread():
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture
def tiny(tmp_path):
    """The path of a two-layer model's config."""
    path = tmp_path / "tiny.json"
    path.write_text(json.dumps(TWO_LAYERS))
    return str(path)


@pytest.fixture
def build():
    def transformer(model, kernels=None, dtype=torch.float32, tp=1):
        layout = Layout(model, tp, dtype.itemsize)
        builder = Builder(layout, kernels or Kernels(), torch.device("cpu"), dtype)
        return Transformer(builder, layout.layers, Limits(64, 8, 64, 256))

    return transformer


@pytest.fixture
def flash_stand_in():
    """Give the flash operator a CPU kernel that follows FlashAttention 2's rules and refusals.

    It takes only the arguments that the operator has in PyTorch 2.11. Yields the calls made.
    """
    calls = []

    def forward(
        q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale=None,
        window_size_left=None, window_size_right=None, seqused_k=None, alibi_slopes=None,
    ):  # fmt: skip
        assert q.dtype == k.dtype == v.dtype == torch.bfloat16
        assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
        assert all(stride % 8 == 0 for t in (q, k, v) for stride in t.stride()[:-1])
        assert q.shape[2] % 8 == 0 and q.shape[2] <= 256 and q.shape[1] % k.shape[1] == 0
        for lengths in (cu_q, cu_k, seqused_k):
            assert lengths.dtype == torch.int32 and lengths.is_contiguous()
        assert len(cu_q) == len(cu_k) == len(seqused_k) + 1 and cu_q[-1] == len(q)
        assert max_q >= cu_q.diff().max() and max_k >= seqused_k.max()
        assert (cu_k.diff() >= seqused_k).all() and cu_k[-1] <= len(k)
        left, right = window_size_left, 0 if causal and max_q > 1 else window_size_right
        calls.append({"max_q": max_q, "splits_kv": max_q == 1 and left < 0 and right < 0})

        output, group = torch.empty_like(q), q.shape[1] // k.shape[1]
        for first, last, start, used in zip(cu_q, cu_q[1:], cu_k, seqused_k, strict=False):
            behind = torch.arange(used - (last - first), used)[:, None] - torch.arange(used)
            hidden = (left >= 0) & (behind > left) | (right >= 0) & (-behind > right)
            for head in range(q.shape[1]):
                keys, values = (t[start : start + used, head // group].float() for t in (k, v))
                scores = q[first:last, head].float() @ keys.T / q.shape[2] ** 0.5
                weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
                output[first:last, head] = (weights @ values).bfloat16()
        return output, *(torch.empty(0) for _ in range(4))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        yield calls
