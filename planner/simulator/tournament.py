"""Numbers by replica, with the least of them always at hand."""

import numpy as np

from planner.simulator.jit import Array, allocating, struct, unsigned, wide, zeros
from planner.simulator.request import NEVER


@struct
class Tournament:
    values: Array  # padded to a power of two
    winners: Array  # a binary tree from node 1: each node holds the place of the least below it

    def least(self) -> int:
        """The place of the least value; the first of equals."""
        place: int = self.winners[1]
        return place

    def lowest(self) -> int:
        value: int = self.values[self.winners[1]]
        return value

    def set(self, place: int, value: int) -> None:
        values, winners = self.values, self.winners
        if values[place] == value:
            return
        values[place] = value
        node = (len(values) + place) >> 1
        while node:
            left, right = winners[unsigned(2 * node)], winners[unsigned(2 * node + 1)]
            winners[unsigned(node)] = (
                right if values[unsigned(right)] < values[unsigned(left)] else left
            )
            node >>= 1


@allocating
def filled(size: int, value: int) -> Tournament:
    padded = 1
    while padded < size:
        padded *= 2
    tournament = Tournament(zeros(padded, np.int64), zeros(2 * padded, np.int64))
    for place in range(padded):
        tournament.values[place] = value if place < size else NEVER
        tournament.winners[padded + place] = place
    for node in range(padded - 1, 0, -1):
        tournament.winners[node] = tournament.winners[2 * node]
    return tournament


@allocating
def widened(tournament: Tournament) -> Tournament:
    """With twice the places."""
    wider = filled(2 * len(tournament.values), wide(NEVER))
    for place in range(len(tournament.values)):
        wider.set(place, wide(tournament.values[place]))
    return wider
