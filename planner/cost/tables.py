"""Finds the kernel table for an operation, and notes where something else had to stand in."""

from collections.abc import Mapping
from functools import cache

from planner.catalog.gpus import Gpu
from planner.cost.bundled import bundled_profile
from planner.cost.datasheet import datasheet_profile
from planner.cost.kernels import KernelTable

# Engines take many kernels from the same libraries. SGLang's were timed with the least around them.
LENDERS = ("sglang", "trtllm", "vllm")


class Tables:
    def __init__(self, measured: Mapping[str, KernelTable], gpu: Gpu) -> None:
        self.measured, self.gpu = measured, gpu
        self.estimated: set[str] = set()  # what was asked for, and never measured on this GPU

    def __getitem__(self, key: str) -> KernelTable:
        return self.first(key)

    def first(self, *keys: str) -> KernelTable:
        """The first that was measured, or else the datasheet's estimate of the last."""
        for key in keys:
            if table := self.timed(key):
                return table
        self.estimated.add(keys[-1])
        return _from_datasheet(self.gpu)[keys[-1]]

    def timed(self, key: str) -> KernelTable | None:
        """The profile's own, or else another engine's on the same GPU."""
        return self.measured.get(key) or _lent(self.gpu).get(key)


@cache
def _lent(gpu: Gpu) -> dict[str, KernelTable]:
    found: dict[str, KernelTable] = {}
    for profile in (bundled_profile(gpu, engine) for engine in LENDERS):
        if profile.kernels and profile.source != "datasheet":
            found = profile.kernels.tables | found
    return found


@cache
def _from_datasheet(gpu: Gpu) -> dict[str, KernelTable]:
    estimates = datasheet_profile(gpu).kernels
    assert estimates
    return estimates.tables
