"""Imports kernel timings laid out as in NVIDIA's aiconfigurator: a Parquet file per operation."""

import hashlib
from pathlib import Path

import pandas as pd

from planner.catalog.gpus import gpu_key
from planner.errors import InputError
from planner.store.store import Store
from planner.store.tables import Run

_ATTENTION = {
    "kv_cache_dtype": "dtype",
    "batch_size": "batch",
    "isl": "m",
    "step": "context",
    "num_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "head_dim": "head_dim",
}
# By the file's `op_name`: our name for the operation, and for each of its columns.
LAYOUTS = {
    "gemm": ("gemm", {"gemm_dtype": "dtype", "m": "m", "n": "n", "k": "k"}),
    "context_attention": ("prefill", _ATTENTION),
    "generation_attention": ("decode", _ATTENTION),
    "moe": (
        "moe",
        {
            "moe_dtype": "dtype",
            "distribution": "variant",
            "num_tokens": "m",
            "inter_size": "n",
            "hidden_size": "k",
            "num_experts": "experts",
            "topk": "top_k",
            "moe_tp_size": "tp",
            "moe_ep_size": "ep",
        },
    ),
    "all_reduce": (
        "all_reduce",
        {
            "allreduce_dtype": "dtype",
            "backend": "variant",
            "num_gpus": "tp",
            "message_size": "elements",
        },
    ),
}
_COMMON = {"kernel_source": "kernel", "latency": "latency_ms"}


def import_kernels(store: Store, folder: Path, gpu: str | None = None) -> int:
    """Store each table under `folder` as a run, and count the rows that were new."""
    paths = [folder] if folder.is_file() else sorted(folder.rglob("*.parquet"))
    if not paths:
        raise InputError(f"{folder} holds no kernel tables. Expected files like gemm_perf.parquet.")
    tables = [_read(path, gpu) for path in paths]
    if len(found := {run.gpu for run, _ in tables}) > 1:
        raise InputError(f"{folder} holds tables of {', '.join(sorted(found))}. Import one GPU.")
    added = sum(store.add_kernels(run, samples) for run, samples in tables)
    store.mark_latest([run for run, _ in tables])
    return added


def _read(path: Path, gpu: str | None) -> tuple[Run, pd.DataFrame]:
    try:
        table = pd.read_parquet(path)
        first = table.iloc[0]
        op, names = LAYOUTS[first["op_name"]]
        names = names | _COMMON | ({"window_size": "window"} if "window_size" in table else {})
        samples = table[list(names)].rename(columns=names).assign(op=op)
        device, version = str(first["device"]), str(first["version"])
        framework = str(first["framework"]).replace("VLLM", "vLLM")
        timed = samples["latency_ms"].between(0, float("inf"), inclusive="neither").all()
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{path} is not a table of kernel times ({type(error).__name__}: {error}). "
            f"Expected aiconfigurator's tables of {', '.join(LAYOUTS)}."
        ) from error
    if not timed or samples.isna().any(axis=None):
        raise InputError(
            f"{path} has blank cells, or latencies that are not above zero. Mend them."
        )
    key = gpu_key(gpu or device)
    run = Run(
        digest=hashlib.sha256(key.encode() + path.read_bytes()).hexdigest(),
        kind="kernels",
        origin=path.name,
        gpu=key,
        device=device,
        engine=f"{framework} {version}",
        details={"op": op},
    )
    return run, samples
