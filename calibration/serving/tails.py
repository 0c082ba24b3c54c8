"""Predicted tails beside those of logs with every request's latency. Nothing is fitted to them."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from calibration.serving.markdown import table
from calibration.serving.runs import LABELS, runs_of_trace
from calibration.serving.validation import Compared, compare
from planner.cost.select import Costs
from planner.trace.read import read_trace
from planner.trace.trace import Prefixes

METRICS = ("ttft_p50_ms", "ttft_p99_ms", "tpot_p50_ms", "tpot_p99_ms")

_H100 = {"gpu": "h100", "engine_version": "0.11.0", "max_num_seqs": 256}
_CODELLAMA = _H100 | {"model": "codellama-34b", "max_num_batched_tokens": 4096}
_RTX = {
    "gpu": "rtx-pro-6000",
    "engine_version": "0.19.0",
    "max_num_seqs": 128,
    "max_num_batched_tokens": 2048,
}
# By file: the server's settings, and the tokens that all its prompts start with.
LOGS: dict[str, tuple[dict[str, Any], int]] = {
    "h100_llama-2-7b": (
        _H100 | {"model": "llama-2-7b", "max_num_batched_tokens": 4096, "kv_cache_tokens": 118_992},
        0,
    ),
    "h100_codellama-34b_long": (_CODELLAMA | {"kv_cache_tokens": 40_592}, 0),
    "h100_codellama-34b_prefix": (_CODELLAMA | {"kv_cache_tokens": 40_592}, 1024),
    "h100_codellama-34b_prefix_budget64": (
        _CODELLAMA | {"max_num_seqs": 32, "max_num_batched_tokens": 64, "kv_cache_tokens": 44_640},
        1024,
    ),
    "rtxpro6000_llama-3.1-8b": (_RTX | {"model": "llama-3.1-8b"}, 0),
    "rtxpro6000_qwen3-32b_tp2": (_RTX | {"model": "qwen3-32b", "tp": 2}, 0),
    "rtxpro6000_qwen3-30b-a3b_dp2_ep2": (
        _RTX | {"model": "qwen3-30b-a3b", "data_parallel_size": 2, "enable_expert_parallel": True},
        0,
    ),
}


def compared_logs(data: Path) -> Iterator[tuple[str, Compared]]:
    for name, (settings, shared) in LOGS.items():
        trace = read_trace([data / "serving" / "requests" / f"{name}.csv"])
        if shared:
            count = len(trace)
            prefixes = Prefixes(np.arange(count + 1), np.zeros(count, np.int64), shared)
            trace = replace(trace, prefixes=prefixes)
        yield name, compare(runs_of_trace(trace, settings), Costs().of)[0]


def tail_table(data: Path) -> str:
    rows = []
    for name, one in compared_logs(data):
        figures = (f"{one.run.measured[m]:,.0f} ms, {one.error(m):+.0%}" for m in METRICS)
        rows.append((f"`{name}`", *figures))
    return table(("Log", *map(LABELS.__getitem__, METRICS)), rows, 1)
