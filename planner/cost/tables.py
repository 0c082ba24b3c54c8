"""Finds the kernel table for an operation, and notes where the datasheet had to stand in."""

from collections.abc import Mapping
from functools import cache

from planner.catalog.gpus import Gpu
from planner.cost.datasheet import datasheet_profile
from planner.cost.kernels import KernelTable


class Tables:
    def __init__(self, measured: Mapping[str, KernelTable], gpu: Gpu) -> None:
        self.measured, self.gpu = measured, gpu
        self.estimated: set[str] = set()  # what was asked for, and never measured on this GPU

    def __getitem__(self, key: str) -> KernelTable:
        if key in self.measured:
            return self.measured[key]
        self.estimated.add(key)
        return _from_datasheet(self.gpu)[key]


@cache
def _from_datasheet(gpu: Gpu) -> dict[str, KernelTable]:
    estimates = datasheet_profile(gpu).kernels
    assert estimates
    return estimates.tables
