"""Reads kernel timings laid out as in NVIDIA's aiconfigurator: a Parquet file per operation."""

import hashlib
from pathlib import Path

import pandas as pd

from calibration.kernels.operations import OPERATIONS
from planner.catalog.gpus import gpu_key
from planner.engines.registry import ENGINES
from planner.errors import InputError
from planner.store.store import Store
from planner.store.tables import Run

Table = tuple[Run, pd.DataFrame]

_COMMON = {"kernel_source": "kernel", "latency": "latency_ms"}
_FILE_OF_OP_NAME = {"all_reduce": "custom_allreduce"}


def import_kernels(store: Store, folder: Path, gpu: str | None = None) -> tuple[int, list[str]]:
    """Store each table under `folder` as a run. Count the new rows, and name the files unused."""
    paths = [folder] if folder.is_file() else sorted(folder.rglob("*.parquet"))
    read = {path: read_tables(path, gpu) for path in paths}
    if not (tables := [table for found in read.values() for table in found]):
        raise InputError(
            f"{folder} holds no kernel tables. Expected aiconfigurator's, like gemm_perf.parquet."
        )
    if len(found := {run.gpu for run, _ in tables}) > 1:
        raise InputError(f"{folder} holds tables of {', '.join(sorted(found))}. Import one GPU.")
    added = sum(store.add_kernels(run, samples) for run, samples in tables)
    store.mark_latest([run for run, _ in tables])
    return added, sorted({path.name for path, found in read.items() if not found})


def read_tables(path: Path, gpu: str | None) -> list[Table]:
    """One for each operation that the file times. Its name says which, or else its rows do."""
    try:
        table = pd.read_parquet(path)
        file = path.stem.removesuffix("_perf")
        if file == path.stem:
            file = _FILE_OF_OP_NAME.get(table.op_name.iloc[0], table.op_name.iloc[0])
        found = [_table(path, table, op, gpu) for op, o in OPERATIONS.items() if o.file == file]
        timed = all(rows.latency_ms.between(0, float("inf"), "neither").all() for _, rows in found)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is not a table of kernel times ({type(error).__name__}: {error}). "
            "Expected one of aiconfigurator's, like gemm_perf.parquet."
        ) from error
    if not timed or any(rows.isna().any(axis=None) for _, rows in found):
        raise InputError(
            f"{path} has blank cells, or latencies that are not above zero. Mend them."
        )
    return found


def _table(path: Path, table: pd.DataFrame, op: str, gpu: str | None) -> Table:
    table, names = OPERATIONS[op].read(table), {**OPERATIONS[op].columns, **_COMMON}
    device, version, framework = (str(table[c].iloc[0]) for c in ("device", "version", "framework"))
    key, engine = gpu_key(gpu or device), ENGINES.get(framework.lower())
    # A file that times one operation keeps the digest that release 1 gave it.
    alone = [o.file for o in OPERATIONS.values()].count(OPERATIONS[op].file) == 1
    run = Run(
        digest=hashlib.sha256(
            (key if alone else key + op).encode() + path.read_bytes()
        ).hexdigest(),
        kind="kernels",
        origin=path.name,
        gpu=key,
        device=device,
        engine=f"{engine.label if engine else framework} {version}",
        details={"op": op},
    )
    return run, table[list(names)].rename(columns=names).assign(op=op)
