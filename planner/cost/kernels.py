"""Fitted kernel times of one GPU."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KernelCosts:
    all_reduce: dict[int, tuple[float, ...]]
