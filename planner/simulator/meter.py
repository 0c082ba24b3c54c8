"""Times steps, and keeps what a replay measures beyond each request's own timestamps."""

from typing import NamedTuple

import numpy as np

from planner.cost.work import Work, gpu_time, host_time, launch_time
from planner.simulator.jit import (
    Array,
    Record,
    allocating,
    doubled,
    inlined,
    record_type,
    struct,
    unsigned,
    wide,
)

LONGEST_STEP = 2.0**59  # keeps the clock from overflowing

# Gaps between tokens are binned by the top bits of their float: 256 bins to a doubling.
GAP_SHIFT = 44
GAP_BINS = 64 << (52 - GAP_SHIFT)
GAP_OF_ONE = 1023 << (52 - GAP_SHIFT)
GAP = record_type(tokens=np.int64, total=np.float64)

# Sums over all ranks of all replicas. Fields ending in `_time` are weighted by nanoseconds.
TOTALS = record_type(
    steps=np.int64,
    request_steps=np.int64,
    tokens=np.int64,
    padding_tokens=np.int64,
    retries=np.int64,
    busy_time=np.float64,
    uncovered_time=np.float64,
    sequence_time=np.float64,
    block_time=np.float64,
    empty_time=np.float64,  # token slots that are allocated and hold nothing
    peak_blocks=np.int64,
    peak_running=np.int64,
    peak_tokens=np.int64,
    peak_waiting=np.int64,
)

STEP_ROW = record_type(
    start=np.int64,
    end=np.int64,
    step=np.int64,
    replica=np.int32,
    rank=np.int32,
    request=np.int32,
    scheduled=np.int32,  # 0 for a victim
    computed=np.int32,
    drafts=np.int32,  # among the scheduled tokens
)
Step = tuple[int, int, int, int]  # the rank's number in its pool, the step's, start, end


class Load(NamedTuple):
    """What decides the length of a step, over the ranks that take it together."""

    gpu: float  # the slowest rank's own time
    host: float
    launch: float
    tokens: int  # in sum


NO_LOAD = Load(0.0, 0.0, 0.0, 0)


class Timing(NamedTuple):
    """Of one step, on every rank."""

    number: int
    start: int
    duration: int
    swapping: int  # of that


@inlined
def gap_bin(gap: int) -> int:
    return wide((np.float64(max(gap, 1)).view(np.int64) >> GAP_SHIFT) - GAP_OF_ONE)


@inlined
def _larger(a: float, b: float) -> float:
    """One instruction, where `max` of floats takes several to mind NaN."""
    return a if a > b else b


@inlined
def _look_up(table: Array, slope: float, tokens: int) -> float:
    tabulated = min(tokens, len(table) - 1)
    time: float = table[unsigned(tabulated)] + slope * (tokens - tabulated)
    return time


@struct
class Meter:
    rates: Record  # `Rates` in nanoseconds, and `Pricing`
    curve: Array  # nanoseconds by batched tokens
    shared: Array  # what ranks do together, by the sum of their tokens
    ranks: int
    overlap: bool
    gaps: Array  # one histogram after another
    totals: Array
    rows: Array
    rows_used: int
    fuel: int  # work left before control returns to Python

    @inlined
    def duration(self, work: Work) -> int:
        """Of a step on a replica's only rank."""
        return self.with_host(self.load(work))

    @inlined
    def load(self, work: Work) -> Load:
        rates = self.rates
        curve = _look_up(self.curve, rates.token, work.tokens)
        gpu, host = gpu_time(curve, rates, work), host_time(rates, work)
        return Load(gpu, host, launch_time(rates, work), work.tokens)

    def joined(self, load: Load, work: Work) -> Load:
        own = self.load(work)
        gpu, host = _larger(load.gpu, own.gpu), _larger(load.host, own.host)
        return Load(gpu, host, _larger(load.launch, own.launch), load.tokens + own.tokens)

    def lasts(self, load: Load) -> int:
        """The duration of a step on any number of ranks."""
        shared = _look_up(self.shared, self.rates.shared_token, load.tokens)
        return self.with_host(Load(load.gpu + shared, load.host, load.launch, load.tokens))

    @inlined
    def with_host(self, load: Load) -> int:
        gpu = _larger(load.gpu, load.launch)
        time = _larger(gpu, load.host) if self.overlap else gpu + load.host
        return max(1, wide((time if time < LONGEST_STEP else LONGEST_STEP) + 0.5))

    def count_steps(self, steps: int, time: int, last: Work, padding: Work) -> None:
        rates, totals = self.rates, self.totals[0]
        totals.steps += steps
        totals.request_steps += steps * last.sequences
        totals.tokens += steps * last.tokens
        totals.padding_tokens += steps * padding.tokens
        totals.busy_time += time
        totals.sequence_time += float(time) * last.sequences
        totals.peak_tokens = max(totals.peak_tokens, last.tokens)
        if (
            last.tokens + padding.tokens > rates.covered_tokens
            or last.sequences + padding.sequences > rates.covered_sequences
            or last.kv_tokens + padding.kv_tokens > rates.covered_kv_tokens
        ):
            totals.uncovered_time += time
        self.fuel -= steps

    def count_memory(self, time: int, running: int, blocks: int, grown: int, empty: int) -> None:
        """Over `time` the blocks in use rose by `grown` to `blocks`, with `empty` slots in them."""
        totals = self.totals[0]
        totals.block_time += float(time) * (blocks - grown / 2)
        totals.empty_time += float(time) * empty
        totals.peak_blocks = max(totals.peak_blocks, blocks)
        totals.peak_running = max(totals.peak_running, running)
        self.fuel -= running + 1

    def grouped(self) -> bool:
        return len(self.gaps) > GAP_BINS

    def count_gaps(self, gap: int, tokens: int, group: int) -> None:
        self.count_in_bin(group * GAP_BINS + gap_bin(gap), tokens, float(gap) * tokens)

    def count_in_bin(self, place: int, tokens: int, total: float) -> None:
        cell = self.gaps[unsigned(place)]
        cell.tokens += tokens
        cell.total += total

    def log(self, step: Step, request: int, scheduled: int, computed: int, drafts: int) -> None:
        if self.rows_used == len(self.rows):
            self.grow()
        row = self.rows[self.rows_used]
        number, row.step, row.start, row.end = step
        row.replica, row.rank = number // self.ranks, number % self.ranks
        row.request, row.scheduled, row.computed, row.drafts = request, scheduled, computed, drafts
        self.rows_used += 1
        self.fuel -= 1

    @allocating
    def grow(self) -> None:
        self.rows = doubled(self.rows)
