"""How one kind of kernel is read from its table, and fitted."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import pandas as pd

from planner.cost.kernels import Features


@dataclass(frozen=True)
class Operation:
    file: str  # the name of its Parquet file, less `_perf.parquet`
    columns: Mapping[str, str]  # by the file's name for each, that of `KernelSample`
    rows: str  # a query for the rows that resemble serving
    features: Callable[[pd.DataFrame], Features]
    required: tuple[str, ...]  # features; the others must earn their place on unseen shapes
    shape: tuple[str, ...] = ()  # rows alike in these are held out together
    knot: str = "1"  # an expression for what the coefficients are tabulated over
    by: str = "dtype"  # each value of this column gets a table, keyed `operation/value`
    # Turns the file's rows into those that `columns` names, where renaming is not enough.
    read: Callable[[pd.DataFrame], pd.DataFrame] = lambda table: table
    # Turns the chosen rows into those that are fitted.
    prepare: Callable[[pd.DataFrame], pd.DataFrame] = lambda rows: rows
