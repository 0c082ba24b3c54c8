"""Fits a GPU's stored kernel times. Cross-validation on unseen shapes picks each fit's form."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold

from calibration.kernels.operation import Operation
from calibration.kernels.operations import OPERATIONS
from calibration.kernels.tables import Table
from calibration.robust import robust_fit
from planner.cost.bundled import profile_name, serving
from planner.cost.kernels import KernelCosts, KernelTable
from planner.cost.profile import Coverage, Profile
from planner.cost.select import scheduler_named
from planner.cost.step import Floats
from planner.errors import InputError
from planner.store.store import Store
from planner.store.tables import Run

FOLDS = 4
WORTHWHILE = 0.95  # one more feature must cut the held-out error to this share
KNOTS_TRIED = 8  # a form is chosen on this many knots, spread over the table


def fit_kernels(store: Store, like: Run) -> Profile:
    """From the stored tables of the same GPU and engine as a run."""
    runs = [
        r
        for r in store.runs(kind="kernels", gpu=like.gpu)
        if scheduler_named(r.engine) == scheduler_named(like.engine)
    ]
    return fit_tables([(run, store.kernels(run)) for run in newest(runs)])


def fit_tables(timed: Sequence[Table]) -> Profile:
    runs, samples = {r.details["op"]: r for r, _ in timed}, {r.details["op"]: t for r, t in timed}
    tables, errors, gpu = {}, {}, timed[0][0].gpu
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
    decode, scheduler = samples["decode"], scheduler_named(runs["gemm"].engine)
    coverage = Coverage(
        tokens=int(samples["gemm"].m.max()),
        sequences=int(decode.batch.max()),
        kv_tokens=int((decode.batch * (decode.context + 1)).max()),
    )
    return Profile(
        name=f"{profile_name(gpu, scheduler)}-kernels",
        source="composed",
        gpu=gpu,
        engine=runs["gemm"].engine,
        scheduler=scheduler,
        band=serving().bands["vllm"],
        coverage=coverage,
        held_out_error=errors,
        provenance=tuple(_provenance(timed)),
        kernels=KernelCosts(tables),
    )


def _provenance(timed: Sequence[Table]) -> Iterator[str]:
    files: dict[str, dict[str, str]] = defaultdict(dict)
    for run, _ in timed:
        files[f"{run.engine} timed on {run.device}"][run.origin] = run.digest[:8]
    for source, digests in files.items():
        names = (f"{name.removesuffix('_perf.parquet')} ({d})" for name, d in digests.items())
        yield f"Kernels of {source}, by table and digest: {', '.join(names)}."


def newest(runs: Iterable[Run]) -> list[Run]:
    """One table for each operation: versions of an engine are never pooled."""
    ordered = sorted(runs, key=lambda run: [int(n) for n in re.findall(r"\d+", run.engine)])
    by_op = {run.details["op"]: run for run in ordered}
    return [by_op[op] for op in OPERATIONS if op in by_op]


def _groups(op: str, table: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    if "window" not in table:  # as release 1 stored some
        table = table.assign(window=0)
    operation = OPERATIONS[op]
    rows = operation.prepare(table.query(operation.rows))
    for name, group in rows.assign(knot=rows.eval(operation.knot)).groupby(operation.by):
        yield f"{op}/{name}", group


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
    terms = {name: tuple(float(f"{c:.3g}") for c in fits[:, i]) for i, name in enumerate(form)}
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
