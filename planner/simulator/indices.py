"""A list of request indices. Numba's own list reallocates whenever it is emptied and refilled."""

import numpy as np

from planner.simulator.jit import Array, allocating, doubled, struct, unsigned, zeros


@struct
class Indices:
    items: Array
    size: int

    def all(self) -> Array:
        return self.items[: self.size]

    def after(self, count: int) -> Array:
        return self.items[count : self.size]

    def append(self, index: int) -> None:
        if self.size == len(self.items):
            self.grow()
        self.items[unsigned(self.size)] = index
        self.size += 1

    def pop(self, position: int) -> int:
        items = self.items
        index: int = items[position]
        self.size -= 1
        for later in range(position, self.size):
            items[unsigned(later)] = items[unsigned(later + 1)]
        return index

    def remove(self, index: int) -> None:
        position = 0
        while self.items[unsigned(position)] != index:
            position += 1
        self.pop(position)

    def clear(self) -> None:
        self.size = 0

    def sort_by(self, keys: "Indices") -> None:
        """Order as many leading items as there are keys, lowest first and equals as they stand."""
        items, values = self.items, keys.items
        for position in range(1, keys.size):
            item, value = items[position], values[position]
            place = position
            while place and values[place - 1] > value:
                items[place], values[place] = items[place - 1], values[place - 1]
                place -= 1
            items[place], values[place] = item, value
        keys.clear()

    @allocating
    def grow(self) -> None:
        self.items = doubled(self.items)


@allocating
def no_indices() -> Indices:
    return Indices(zeros(4, np.int64), 0)
