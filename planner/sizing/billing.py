"""What an autoscaled fleet costs, with the best number of its replicas reserved."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from planner.errors import InputError
from planner.simulator.jit import Array
from planner.sizing.design import Design
from planner.sizing.question import Question


@dataclass(frozen=True)
class Tariff:
    """Dollars an hour; GPUs, if there is no price. A reserved replica is paid for all the time."""

    on_demand: float  # for a replica
    reserved: float | None
    prefill: float  # for that whole pool, which never changes, at the lower of its prices
    priced: bool

    @classmethod
    def of(cls, question: Question, design: Design) -> Self:
        priced, pools = all(design.prices), []
        for pool in design.pools:
            (price, is_example), reserved = question.price_of(pool.gpu), question.reserved(pool.gpu)
            if question.reserved_price and (is_example or not (price and reserved)):
                name = f"{pool.gpu.name}=" if pool.gpu else ""
                raise InputError(
                    f"Reserving needs two prices. Give --price {name}DOLLARS for a GPU-hour on "
                    f"demand, and --reserved-price {name}DOLLARS."
                )
            pools.append((price if priced and price else 1.0, reserved))
        (price, reserved), each = pools[0], design.deployment.gpus_per_replica
        prefill = sum(
            min(own, kept or own) * pool.gpus
            for (own, kept), pool in zip(pools[1:], design.pools[1:], strict=True)
        )
        return cls(price * each, reserved * each if reserved else None, prefill, priced)

    def to_reserve(self, paid_s: Sequence[float]) -> int:
        """Each replica that is needed for a larger share of the time than its price's share.

        `paid_s` is how long there were 0, 1, 2… replicas.
        """
        if not self.reserved:
            return 0
        return int((_at_least(paid_s) * self.on_demand > self.reserved).sum())

    def hourly(self, paid_s: Sequence[float]) -> float:
        kept = self.to_reserve(paid_s)
        rented = float(_at_least(paid_s)[kept:].sum())
        return self.prefill + kept * (self.reserved or 0) + rented * self.on_demand

    def fixed_hourly(self, replicas: int) -> float:
        return self.prefill + replicas * min(self.on_demand, self.reserved or self.on_demand)


def _at_least(paid_s: Sequence[float]) -> Array:
    """The share of the time with at least 1, 2, 3… replicas."""
    return np.cumsum(np.array(paid_s[::-1]))[::-1][1:] / sum(paid_s)
