"""Queue, batch and KV use over time, summed over replicas, in bins that widen as time goes on."""

import numpy as np

from planner.simulator.jit import Array, struct

BINS = 4096
WAITING, RUNNING, BLOCKS, BUSY = LEVELS = range(4)


def no_bins() -> Array:
    return np.zeros((BINS, len(LEVELS)))


@struct
class Timeline:
    bins: Array  # each level, times the nanoseconds that it lasted
    origin: int
    width: int

    def record(self, start: int, end: int, waiting: int, running: int, blocks: int) -> None:
        start, end = start - self.origin, end - self.origin
        while (end - 1) // self.width >= BINS:
            self.widen()
        while start < end:
            row = start // self.width
            time = min(end - start, self.width - start % self.width)
            self.bins[row, WAITING] += float(time) * waiting
            self.bins[row, RUNNING] += float(time) * running
            self.bins[row, BLOCKS] += float(time) * blocks
            if running:
                self.bins[row, BUSY] += time
            start += time

    def widen(self) -> None:
        for row in range(1, BINS):
            for level in range(BUSY + 1):
                self.bins[row // 2, level] += self.bins[row, level]
                self.bins[row, level] = 0
        self.width *= 2
