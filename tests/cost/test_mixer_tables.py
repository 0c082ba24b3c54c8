"""One layer's composed time, against rows of NVIDIA's tables."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from planner.catalog.gpus import GPUS
from planner.catalog.models import find_model
from planner.catalog.ops import Gemm
from planner.catalog.shard import work_window
from planner.catalog.split import Split
from planner.cost import kernels
from planner.cost.bundled import bundled_profile
from planner.cost.mixers import mixer_terms
from planner.cost.roofline import Rank
from planner.cost.tables import Tables
from planner.cost.work import request_work


class Layer:
    """The mixer of a model's first layer, with 16-bit projections."""

    def __init__(self, name, gpu, engine, tp, cache="auto", drafts=0):
        model = find_model(name)
        first = replace(model.groups[0], layers=(0,), mlp=None)
        self.rank = Rank(
            replace(model, groups=(first,), kv_cache_dtype=cache), GPUS[gpu], Split(tp)
        )
        measured = bundled_profile(GPUS[gpu], engine).kernels.tables if engine else {}
        # A GPU by another name has no bundled tables to borrow.
        self.tables = Tables(measured, GPUS[gpu] if engine else replace(GPUS[gpu], name="new"))
        self.drafts = drafts
        self.terms = mixer_terms(self.rank, self.tables, 1, drafts)

    def mixing_ms(self, requests, tokens, context):
        work = request_work(tokens, context, work_window(self.rank.model), self.drafts)
        counts = {
            "token": tokens,
            "sequence_ms": work.sampled,
            "kv_token_ms": work.kv_tokens,
            "pair_ms": work.pairs,
            "window_kv_token_ms": work.window_kv_tokens,
            "window_pair_ms": work.window_pairs,
        }
        return self.terms["fixed"] + requests * sum(self.terms[k] * n for k, n in counts.items())

    def block_ms(self, requests, tokens, context):
        table = self.tables["gemm/bfloat16"]
        gemms = (kernels.gemm(op.n, op.k) for op, _ in self.rank.ops(Gemm))
        projections = sum(table.ms(requests * tokens, features) for features in gemms)
        return projections + self.mixing_ms(requests, tokens, context)


def read(reference_data, gpu, engine, file):
    (path,) = reference_data.glob(f"kernels-more/{gpu}_sxm/*/{engine}/*/{file}_perf.parquet")
    return pd.read_parquet(path)


SERVED = {
    "generation": "batch_size in (8, 32, 128) and step in (1024, 4096, 16384)",
    "context": "batch_size == 1 and isl in (4096, 8192) and step == 0",
}


@pytest.mark.parametrize("phase", SERVED)
@pytest.mark.parametrize(
    ("model", "file", "gpu", "engine", "tp"),
    [
        # No fit reads TensorRT-LLM's whole blocks of latent attention.
        ("deepseek-v3", "mla", "b200", "trtllm", 1),
        ("deepseek-v3", "mla", "h200", "trtllm", 8),
        ("deepseek-v3", "mla", "h200", "vllm", 1),
        ("deepseek-v3.2", "dsa", "b200", "vllm", 8),
    ],
)
def test_kernels_and_projections_add_up_to_a_block(
    reference_data, phase, model, file, gpu, engine, tp
):
    rows = read(reference_data, gpu, engine, f"{file}_{phase}_module").query(
        f"{SERVED[phase]} and num_heads == 128 // @tp and model.str.contains('DeepSeek') "
        "and gemm_type == kv_cache_dtype == 'bfloat16'"
    )
    composed = np.vectorize(Layer(model, gpu, engine, tp).block_ms)
    errors = composed(rows.batch_size, rows.isl, rows.step) / rows.latency - 1
    assert errors.abs().mean() < 0.15


@pytest.mark.parametrize(("engine", "tolerance"), [("vllm", 0.25), (None, 0.35)])
@pytest.mark.parametrize(
    ("phase", "sequences", "length"),
    [("generation", 64, 1), ("generation", 256, 1), ("context", 1, 1024), ("context", 1, 8192)],
)
def test_a_scan_is_near_vllms_kernels(reference_data, engine, tolerance, phase, sequences, length):
    rows = read(reference_data, "h200", "vllm", "gdn").query(
        "num_k_heads == 16 and num_v_heads == 32 and phase == @phase"
        " and batch_size == @sequences and seq_len == @length"
    )
    measured = rows.groupby("kernel_source").latency.mean().sum()
    composed = Layer("qwen3.5-35b-a3b", "h200", engine, 1).mixing_ms(sequences, length, 0)
    assert composed == pytest.approx(measured, rel=tolerance)


def test_verifying_drafts_grows_as_the_measured_recurrence_does(reference_data):
    rows = read(reference_data, "b200", "vllm", "kda").query(
        "num_v_heads == 24 and batch_size == 256 and kernel_source.str.contains('recurrent')"
    )
    measured = rows[rows.phase != "context"].groupby("seq_len").latency.mean()
    plain, verifying = (
        Layer("qwen3.5-35b-a3b", "b200", "vllm", 1, drafts=k).mixing_ms(256, 1 + k, 4000)
        for k in (0, 3)
    )
    assert verifying / plain == pytest.approx(measured[4] / measured[1], rel=0.1)


def test_a_latent_draft_costs_as_more_heads_do(reference_data):
    rows = read(reference_data, "h200", "trtllm", "generation_mla").query(
        "num_heads == 128 and batch_size == 64 and step == 8191 and kv_cache_dtype == 'bfloat16'"
    )
    verifying = Layer("deepseek-v3", "h200", "trtllm", 4, drafts=3).mixing_ms(64, 4, 8191)
    assert verifying == pytest.approx(rows.latency.mean(), rel=0.25)
