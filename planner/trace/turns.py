"""Arithmetic on turns, each of which may follow an earlier one."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


def earlier_alike(keys: NDArray[Any]) -> Ints:
    """For each key, the position of the last equal one before it, or -1."""
    order = np.argsort(keys, kind="stable")
    earlier = np.full(len(keys), -1)
    earlier[order[1:]] = np.where(keys[order[1:]] == keys[order[:-1]], order[:-1], -1)
    return earlier


def numbered(keys: NDArray[Any]) -> Ints:
    """Keys counted from zero in order of appearance. Negative ones become -1."""
    first = roots(earlier_alike(keys))
    opens = (first == np.arange(len(keys))) & (keys >= 0)
    return np.where(keys >= 0, np.cumsum(opens)[first] - 1, -1)


def roots(previous: Ints) -> Ints:
    """Where each chain of `previous` begins."""
    first = np.where(previous >= 0, previous, np.arange(len(previous)))
    while ((further := first[first]) != first).any():
        first = further
    return first


def added_up(previous: Ints, gaps: NDArray[Any]) -> NDArray[Any]:
    """Each turn's gap, plus those of the whole chain of `previous` before it."""
    total, previous = gaps.copy(), previous.copy()
    while len(rows := np.flatnonzero(previous >= 0)):
        total[rows] += total[previous[rows]]
        previous[rows] = previous[previous[rows]]
    return total
