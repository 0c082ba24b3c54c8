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
        lenders = (bundled_profile(gpu, engine) for engine in LENDERS)
        self.lent = [p.kernels.tables for p in lenders if p.kernels and p.source != "datasheet"]
        self.measured, self.gpu = measured, gpu
        self.bundled = any(measured is tables for tables in self.lent)
        self.estimated: set[str] = set()  # what was asked for, and never measured on this GPU
        self.used: set[str] = set()  # those of `measured` that priced something

    def __getitem__(self, key: str) -> KernelTable:
        return self.first(key)

    def first(self, *keys: str) -> KernelTable:
        """Of the first key that was measured: the profile's own, or else another engine's."""
        return self.every(*keys)[0]

    def every(self, *keys: str) -> list[KernelTable]:
        """Each engine's, of the first key that was measured; or an estimate of the last key.

        A user's own measurement stands alone.
        """
        for key in keys:
            self.used |= self.measured.keys() & {key}
            if key in self.measured and not self.bundled:
                return [self.measured[key]]
            if found := [tables[key] for tables in (self.measured, *self.lent) if key in tables]:
                return found
        self.estimated.add(keys[-1])
        return [_from_datasheet(self.gpu)[keys[-1]]]


@cache
def _from_datasheet(gpu: Gpu) -> dict[str, KernelTable]:
    estimates = datasheet_profile(gpu).kernels
    assert estimates
    return estimates.tables
