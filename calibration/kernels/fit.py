"""Fits a GPU's stored kernel times. Cross-validation on unseen shapes picks each fit's form."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold

from calibration.robust import robust_fit
from planner.cost import kernels
from planner.cost.bundled import serving
from planner.cost.kernels import Features, KernelCosts, KernelTable
from planner.cost.profile import Coverage, Profile
from planner.cost.step import Floats
from planner.errors import InputError
from planner.store.store import Store
from planner.store.tables import Run

FOLDS = 4
WORTHWHILE = 0.95  # one more feature must cut the held-out error to this share
KNOTS_TRIED = 8  # a form is chosen on this many knots, spread over the table
L2_ELEMENTS = 2**26  # a smaller KV cache stays in L2 between a benchmark's repeats
SERVED_GPUS = ("h100", "h200")  # those on which composed costs were checked against servers
UNSERVED_BAND = 0.1  # for any other: about the held-out error of its kernel fits


@dataclass(frozen=True)
class Operation:
    rows: str  # a query for the rows that resemble serving
    knot: str  # an expression for what the coefficients are tabulated over
    shape: tuple[str, ...]  # rows alike in these are held out together
    features: Callable[[pd.DataFrame], Features]
    required: tuple[str, ...]
    dtypes: tuple[str, ...]


_HEADS = ("heads", "kv_heads", "head_dim")
_FULL_ATTENTION = "window == 0 and head_dim <= 256 and heads >= 4"
OPERATIONS = {
    "gemm": Operation(
        "n >= 512 and k >= 512 and 2**21 <= n * k <= 2**30",
        "m",
        ("n", "k"),
        lambda t: kernels.gemm(t.n, t.k),
        ("fixed", "weights"),
        ("bfloat16", "fp8"),  # the fp8_block rows time the host's launches, not the kernel
    ),
    "decode": Operation(
        f"{_FULL_ATTENTION} and batch <= 1024 and "
        f"(batch * context * kv_heads * head_dim >= {L2_ELEMENTS} or batch * context <= 4096)",
        "1",
        _HEADS,
        lambda t: kernels.decode_attention(
            t.batch, t.batch * t.context, t.heads, t.kv_heads, t.head_dim
        ),
        ("fixed", "kv_elements"),
        ("bfloat16", "fp8"),
    ),
    "prefill": Operation(
        f"{_FULL_ATTENTION} and m >= 128 and batch * m <= 32768",
        "1",
        _HEADS,
        lambda t: kernels.prefill_attention(
            t.batch * t.m, t.batch * t.m**2 / 2, t.heads, t.head_dim
        ),
        ("fixed", "products"),
        ("bfloat16", "fp8"),
    ),
    "moe": Operation(
        # Routing in real traffic is uneven, and a replica has at most 8 GPUs. Among mxfp4
        # kernels, gpt-oss's is the one that models ask for.
        "variant == 'power_law_1.01' and tp * ep <= 8 and m <= 16384 "
        "and not kernel.str.contains('w4a4mxfp4')",
        "m",
        ("n", "k", "experts", "tp", "ep"),
        lambda t: kernels.moe(t.m, t.experts, t.top_k, t.n / t.tp, t.k, t.ep),
        ("fixed", "weights", "products"),
        # The plain fp8 rows are of a kernel that only ModelOpt checkpoints use.
        ("bfloat16", "fp8_block", "int4_wo", "w4a16_mxfp4"),
    ),
    "all_reduce": Operation(
        "variant == 'vllm_graph'",
        "2 * elements",
        (),
        lambda _: kernels.all_reduce(),
        ("fixed",),
        ("bfloat16",),
    ),
}


def fit_kernels(store: Store, gpu: str) -> Profile:
    runs = _newest_runs(store, gpu)
    samples = {op: store.kernels(run) for op, run in runs.items()}
    tables, errors = {}, {}
    for op, table in samples.items():
        for key, rows in _groups(op, table):
            tables[key], error = _fit(OPERATIONS[op], rows)
            if error is not None:
                errors[key] = round(error, 4)
    if missing := {f"{op}/bfloat16" for op in ("gemm", "decode", "prefill")} - set(tables):
        raise InputError(
            f"The kernel tables of {gpu} lack {', '.join(sorted(missing))}. "
            "Import a folder with GEMM and attention tables: `servecast calibrate import FOLDER`."
        )
    decode = samples["decode"]
    coverage = Coverage(
        tokens=int(samples["gemm"].m.max()),
        sequences=int(decode.batch.max()),
        kv_tokens=int((decode.batch * (decode.context + 1)).max()),
    )
    return Profile(
        name=f"{gpu}-kernels",
        source="composed",
        gpu=gpu,
        engine=runs["gemm"].engine,
        band=composed_band(gpu, serving().bands["dense"]),
        coverage=coverage,
        held_out_error=errors,
        provenance=tuple(
            f"{op}: {len(samples[op]):,} kernels of {run.engine} timed on {run.device}, "
            f"from {run.origin} (digest {run.digest[:12]})."
            for op, run in runs.items()
        ),
        kernels=KernelCosts(tables),
    )


def composed_band(gpu: str, served_band: float) -> float:
    return round(math.hypot(served_band, 0 if gpu in SERVED_GPUS else UNSERVED_BAND), 3)


def _newest_runs(store: Store, gpu: str) -> dict[str, Run]:
    """One table for each operation: versions of an engine are never pooled."""
    runs = store.runs(kind="kernels", gpu=gpu)
    runs.sort(key=lambda run: [int(number) for number in re.findall(r"\d+", run.engine)])
    newest = {run.details["op"]: run for run in runs}
    return {op: newest[op] for op in OPERATIONS if op in newest}


def _groups(op: str, table: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    if "window" not in table:
        table = table.assign(window=0)
    rows = table[table.dtype.isin(OPERATIONS[op].dtypes)].query(OPERATIONS[op].rows)
    rows = rows.assign(knot=rows.eval(OPERATIONS[op].knot))
    for name, group in rows.groupby("tp" if op == "all_reduce" else "dtype"):
        yield f"{op}/{name}".removesuffix("_block"), group


def _fit(operation: Operation, rows: pd.DataFrame) -> tuple[KernelTable, float | None]:
    """The fitted table, and its mean error on shapes that were held out."""
    # Dividing by the measured time makes least squares minimize relative error.
    design = pd.DataFrame(operation.features(rows), index=rows.index).div(rows.latency_ms, axis=0)
    knots = [int(knot) for knot in np.unique(rows.knot)]
    form, error = list(operation.required), None
    shapes = rows.groupby(list(operation.shape)).ngroup() if operation.shape else None
    if shapes is not None and shapes.nunique() >= FOLDS:
        tried = rows.knot.isin(knots[:: max(1, len(knots) // KNOTS_TRIED)])
        form = _best_form(operation, design[tried], rows.knot[tried], shapes[tried])
        error = _held_out_error(design[form], rows.knot, shapes)
    fits = np.array([_solve(design.loc[rows.knot == knot, form].to_numpy()) for knot in knots])
    terms = {name: tuple(float(f"{c:.4g}") for c in fits[:, i]) for i, name in enumerate(form)}
    return KernelTable(tuple(knots), terms), error


def _best_form(
    operation: Operation, design: pd.DataFrame, knots: pd.Series, shapes: pd.Series
) -> list[str]:
    optional = [name for name in design if name not in operation.required]
    forms = [
        [*operation.required, *extra]
        for size in range(len(optional) + 1)
        for extra in combinations(optional, size)
    ]
    return min(
        forms, key=lambda f: _held_out_error(design[f], knots, shapes) / WORTHWHILE ** len(f)
    )


def _held_out_error(design: pd.DataFrame, knots: pd.Series, shapes: pd.Series) -> float:
    values, at, errors = design.to_numpy(), knots.to_numpy(), []
    for train, test in GroupKFold(FOLDS).split(values, groups=shapes):
        for knot in np.intersect1d(at[train], at[test]):
            weights = _solve(values[train[at[train] == knot]])
            errors.append(np.abs(values[test[at[test] == knot]] @ weights - 1))
    return float(np.concatenate(errors).mean())


def _solve(design: Floats) -> Floats:
    return robust_fit(design, np.ones(len(design)), outlier=0.1, rounds=3)
