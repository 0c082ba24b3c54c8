"""Composed step costs obey the hardware, for every model, GPU, TP and precision."""

import csv

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from planner.catalog.gpus import GPUS, Gpu
from planner.catalog.models import MODELS
from planner.catalog.precision import Precision
from planner.catalog.shard import valid_tps
from planner.cost.bundled import bundled_profile
from planner.cost.compose import composed_cost
from planner.cost.datasheet import datasheet_profile
from planner.cost.step import plain_work
from planner.engines import deploy
from planner.errors import InputError
from planner.replay.inputs import step_curve

RTX_4090 = Gpu("rtx-4090", "RTX 4090", 23.5, 1.008, 165, 330, 32)
ALL_GPUS = [*GPUS.values(), RTX_4090]


def cost_of(model, gpu="h100", **settings):
    deployment = deploy({"model": model, "gpu": gpu, **settings})
    return composed_cost(bundled_profile(deployment.gpu), deployment)


def step(decodes=0, context=0, prefill=0):
    tokens, kv_tokens, pairs = decodes + prefill, decodes * context, prefill**2 / 2
    return plain_work(tokens, decodes + bool(prefill), kv_tokens, pairs)


@st.composite
def deployments(draw):
    model = MODELS[draw(st.sampled_from(sorted(MODELS)))]
    spread = bool(model.experts) and draw(st.booleans())
    chosen = {
        "model": model,
        "gpu": draw(st.sampled_from(ALL_GPUS)),
        "tp": draw(st.sampled_from(valid_tps(model, spread))),
        "enable_expert_parallel": spread,
        "quantization": draw(st.sampled_from([None, "fp8", "awq"])),
        "kv_cache_dtype": draw(st.sampled_from(["auto", "fp8"])),
    }
    try:
        return deploy(chosen)
    except InputError:  # not every checkpoint can be quantized again
        return deploy(chosen | {"quantization": None})


works = st.tuples(*(st.integers(0, most) for most in (10**5, 2000, 10**8, 10**10, 10**6, 10**8)))


@settings(max_examples=300)
@given(deployments(), works, works)
def test_more_work_never_costs_less(deployment, some, more):
    cost = composed_cost(bundled_profile(deployment.gpu), deployment).step
    assert (np.diff(step_curve(cost, deployment)) >= -1e-6).all()
    small = np.add(some, (1 + some[1], 1, 0, 0, 0, 0))
    # Every request computes at least one token.
    large = small + more + (more[1], 0, 0, 0, 0, 0)
    assert cost.gpu_ms(plain_work(*large)) >= cost.gpu_ms(plain_work(*small))


@pytest.fixture(scope="module")
def published(reference_data):
    with (reference_data / "models.csv").open() as file:
        rows = {row["model"].lower(): row for row in csv.DictReader(file)}
    return {
        name: row for name, row in rows.items() if row["active_params_computed_incl_embeddings"]
    }


@settings(max_examples=300)
@given(st.data(), st.integers(1, 512), st.integers(0, 100_000), st.integers(0, 50_000))
def test_no_step_beats_the_roofline(published, data, decodes, context, prefill):
    """The bound is worked out from published parameter counts, not from our shapes."""
    name = data.draw(st.sampled_from(sorted(published)))
    row, gpu = published[name], data.draw(st.sampled_from(ALL_GPUS))
    model = MODELS[name].quantized(Precision(data.draw(st.sampled_from(["none", "fp8", "int4"]))))
    tp = data.draw(st.sampled_from(valid_tps(model)))
    table = int(row["vocab"]) * int(row["hidden"])
    active = int(row["active_params_computed_incl_embeddings"]) - 2 * table
    size = {"none": 2, "fp8": 1, "int4": 0.5}[model.quantization]
    peak = (model.quantization == "fp8" and gpu.fp8_tflops) or gpu.bf16_tflops
    kv_bytes = decodes * context * int(row["kv_bytes_per_token_bf16_beyond_window"])
    read_ms = (active * size + kv_bytes) / tp / (gpu.bandwidth_tb_s * 1e9)
    multiply_ms = 2 * active * (decodes + prefill) / tp / (peak * 1e9)
    predicted = cost_of(model, gpu, tp=tp).step.gpu_ms(step(decodes, context, prefill))
    assert predicted >= max(read_ms, multiply_ms)


def test_experts_are_read_only_when_a_batch_touches_them():
    cost = cost_of("mixtral-8x7b", tp=2).step
    one, many = (cost.gpu_ms(step(decodes)) for decodes in (1, 64))
    # One token reads 13 of 47 billion weights; 64 tokens read them all.
    assert 2.3 < many / one < 47 / 13
    assert many > 47e9 * 2 / 2 / 3.35e9


def test_smaller_numbers_are_quicker_to_read():
    def decode_ms(**settings):
        return cost_of("llama-3.1-8b", **settings).step.gpu_ms(step(16, 8000))

    assert decode_ms(quantization="awq") < decode_ms(quantization="fp8") < decode_ms()
    assert decode_ms(kv_cache_dtype="fp8") < decode_ms()


def test_a_window_caps_what_its_layers_read():
    cost = cost_of("gpt-oss-120b", tp=2).step
    assert cost.window_kv_token_ms == pytest.approx(cost.kv_token_ms)  # 18 layers of each kind


def test_bands_widen_where_evidence_is_thin():
    dense = cost_of("llama-3.1-8b")
    four_bit, latent = cost_of("llama-3.1-8b", quantization="awq"), cost_of("deepseek-v2-lite")
    assert 0.02 < dense.band < cost_of("llama-3.1-8b", "a100").band
    assert cost_of("llama-3.1-8b", "a100").band < cost_of("llama-3.1-8b", RTX_4090).band
    assert dense.band == latent.band < cost_of("llama-3.1-8b", scheduler="sglang").band
    assert four_bit.band > 0.2
    assert not (dense.caveats or latent.caveats)
    assert "gemm/int4_wo was not measured" in four_bit.caveats[0]


@pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
def test_a_datasheet_estimate_holds_measured_kernels_within_its_band(gpu):
    deployment = deploy({"model": "llama-3.1-8b", "gpu": gpu})
    estimate = composed_cost(datasheet_profile(gpu), deployment)
    measured = composed_cost(bundled_profile(gpu), deployment)
    for work in (step(1, 500), step(64, 2000), step(32, 1000, 512), step(prefill=8000)):
        ratio = measured.step.gpu_ms(work) / estimate.step.gpu_ms(work)
        assert abs(ratio - 1) < estimate.band
