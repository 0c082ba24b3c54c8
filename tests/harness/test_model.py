"""Selective batching must give the logits of a plain dense pass, written here from scratch."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import silu
from torch.utils.flop_counter import FlopCounterMode

from calibration.harness import attention, ops
from calibration.harness.batch import Request, packed
from calibration.harness.layout import Layout
from calibration.harness.model import Kernels
from calibration.harness.shapes import BatchShape, Requests
from planner.catalog import memory, shard
from planner.catalog.flat import FlatExperts, FlatModel, Window
from planner.catalog.mlps import Experts
from planner.catalog.models import find_model
from planner.catalog.split import Split
from planner.cost.work import LARGEST_GRAPH, padded

DENSE = FlatModel("dense", 2, 64, 4, 2, 16, 96, 128, 64)
MODELS = [
    DENSE.model(),
    replace(DENSE, name="mha-ungated", kv_heads=4, gated=False).model(),
    replace(DENSE, name="window", window=Window(6, 1, 1, 32)).model(),
    replace(DENSE, name="moe", layers=3, experts=FlatExperts(6, 2, 32, 48, dense_layers=1)).model(),
]
# Tokens of each of three sequences in each step: prefills, chunks after context, mixed, decodes.
SCHEDULE = [(7, 0, 0), (1, 9, 3), (1, 11, 2), (1, 1, 13), (1, 1, 1), (0, 1, 0)]


def dense_logits(transformer, ids):
    model = transformer.build.layout.model
    index = torch.arange(len(ids))

    def norm(x, weight):
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight

    def rotated(x):
        half = x.shape[-1] // 2
        angles = index[:, None] * 10_000 ** (-torch.arange(half) / half)
        turned = torch.complex(x[:, :half], x[:, half:]) * torch.exp(1j * angles.double())
        return torch.cat((turned.real, turned.imag), -1)

    def mlp(x, up, down):
        inner = x @ up.double().T
        width = down.shape[1]
        inner = silu(inner[..., :width]) * (inner[..., width:] if model.groups[0].mlp.gated else 1)
        return inner @ down.double().T

    x = transformer.head[ids].double()
    for layer in transformer.layers:
        kind = layer.kind.attention
        qkv = (norm(x, layer.attention_norm) @ layer.qkv.weight.double().T).split(kind.head_dim, 1)
        age = index[:, None] - index
        unseen = (age < 0) | (age >= (kind.window or len(ids)))
        heads = []
        for head in range(kind.heads):
            shared = kind.heads + head * kind.kv_heads // kind.heads
            scores = rotated(qkv[head]) @ rotated(qkv[shared]).T / kind.head_dim**0.5
            weights = scores.masked_fill(unseen, -torch.inf).softmax(-1)
            heads.append(weights @ qkv[shared + kind.kv_heads])
        x = x + torch.cat(heads, 1) @ layer.out.weight.double().T
        h, block = norm(x, layer.mlp_norm), layer.mlp
        if isinstance(layer.kind.mlp, Experts):
            chosen = transformer.affinity[ids].topk(model.experts.top_k).indices
            chances = (h @ block.router.double().T).softmax(-1).gather(1, chosen)
            for token in index:
                for chance, expert in zip(chances[token], chosen[token], strict=True):
                    share = chance / chances[token].sum()
                    x[token] += share * mlp(h[token], block.up[expert], block.down[expert])
            block = block.shared
        x = x + mlp(h, block.up.weight, block.down.weight)
    return norm(x, transformer.norm) @ transformer.head.double().T


def worst_error(transformer):
    prompts = torch.randint(128, (3, 30))
    wanted = [dense_logits(transformer, prompt) for prompt in prompts]
    done, errors = [0, 0, 0], []
    for step in SCHEDULE:
        active = sorted((i for i in range(3) if step[i]), key=lambda i: step[i] > 1)
        # Slots are wider than their sequences, and hold random values beyond them.
        requests = [Request(step[i], done[i], 5 + 70 * i) for i in active]
        ids = torch.zeros(padded(sum(step), LARGEST_GRAPH), dtype=torch.long)
        ids[: sum(step)] = torch.cat([prompts[i, done[i] : done[i] + step[i]] for i in active])
        logits = transformer.logits(ids, transformer.batch(requests, len(ids)))
        for i, row in zip(active, logits, strict=True):
            done[i] += step[i]
            errors.append((row - wanted[i][done[i] - 1]).norm() / wanted[i][done[i] - 1].norm())
    return max(errors)


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
def test_chunked_mixed_and_decode_steps_give_the_dense_logits(build, model):
    assert worst_error(build(model)) < 1e-5


def test_grouped_experts_give_the_dense_logits(build):
    assert worst_error(build(MODELS[3], Kernels(grouped=ops.grouped_mm))) < 1e-5


@pytest.mark.parametrize("model", MODELS[:3], ids=lambda model: model.name)
def test_the_flash_path_gives_the_dense_logits(build, flash_stand_in, model):
    assert worst_error(build(model, Kernels(attend=attention.flash), torch.bfloat16)) < 0.03
    decodes = [call for call in flash_stand_in if call["max_q"] == 1]
    assert decodes and all(call["splits_kv"] for call in decodes)


def test_sampling_follows_the_softmax():
    chances = torch.tensor([0.6, 0.3, 0.1])
    drawn = ops.sample(chances.log().expand(20_000, 3))
    assert torch.allclose(drawn.bincount() / 20_000, chances, atol=0.015)


def test_a_prompt_spreads_over_the_experts_as_independent_tokens_would(build):
    """Late in a random model, a prompt's hidden states are much alike."""
    visited = []

    def counting(x, weights, ends):
        visited.append(int((ends.diff(prepend=ends[:1] * 0) > 0).sum()))
        return ops.grouped_mm(x, weights, ends)

    model = replace(DENSE, layers=12, vocab=4096, experts=FlatExperts(128, 8, 8)).model()
    transformer = build(model, Kernels(grouped=counting))
    transformer.step(torch.randint(4096, (32,)), transformer.batch([Request(32, 0, 0)], 32))
    assert min(visited) == pytest.approx(128 * (1 - (1 - 8 / 128) ** 32), rel=0.08)


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
def test_counted_flops_are_those_that_a_decode_executes(build, model):
    transformer = build(model, Kernels(attend=attention.reference), tp=2)
    shape = BatchShape((Requests(3, 1, 40),))
    with FlopCounterMode(display=False) as counter:
        transformer.step(torch.arange(3), transformer.batch(packed(shape), 3))
    layout = transformer.build.layout
    assert layout.flops(shape, layout.layers) == pytest.approx(counter.get_total_flops(), rel=0.03)


@pytest.mark.parametrize(("name", "tp"), [("llama-3.1-70b", 8), ("mixtral-8x7b", 2)])
def test_a_large_step_reads_the_whole_shard(name, tp):
    model = find_model(name)
    layout, head = Layout(model, tp, 2), shard.head(model, tp)
    read = layout.bytes_moved(BatchShape((Requests(1, 4096, 0),)), layout.layers)
    held = memory.weights_gib(model, Split(tp)) * 2**30 - 2 * head.n * head.k  # less the embedding
    assert read == pytest.approx(held, rel=0.002)
