"""A batch in flight: its requests, what each computes and yields, and when it ends."""

import numpy as np

from planner.cost.work import Work, request_work
from planner.simulator.jit import (
    Array,
    Record,
    allocating,
    doubled,
    inlined,
    kernel,
    record_type,
    struct,
    wide,
    zeros,
)
from planner.simulator.settings import PERCENT

BATCH_ROW = record_type(
    request=np.int32,
    tokens=np.int32,
    drafts=np.int8,  # among those tokens
    emits=np.int8,  # tokens that it yields; none in the middle of a prompt
    prefill=np.bool_,  # whether it had not yet sampled since its admission
)

# What fast-forwarding keeps of a batch that is launched again and again.
REPEATS = record_type(
    context=np.int64,  # summed over its requests, before any delivery
    shortest=np.int64,  # of those contexts, if the cost has a window
    longest=np.int64,
    launches=np.int64,
    deliveries=np.int64,
    busy_time=np.int64,
    first_delivery=np.int64,
    last_delivery=np.int64,
)


@struct
class Batch:
    rows: Array
    size: int
    steady: int  # of those, the leading ones that `Steady` stands for
    end: int
    call: int  # of the scheduler
    repeats: Array
    carries: Array  # by hundredths added: how many of its requests are then owed one more token

    def all(self) -> Array:
        return self.rows[self.steady : self.size]

    @allocating
    def grow(self, size: int) -> None:
        while len(self.rows) < size:
            self.rows = doubled(self.rows)


@allocating
def new_batch(drafts: int) -> Batch:
    carries = zeros(PERCENT + 1 if drafts else 1, np.int32)
    return Batch(zeros(4, BATCH_ROW), 0, 0, 0, 0, zeros(1, REPEATS), carries)


@inlined
def accepted(carry: int, steps: int, acceptance: int) -> int:
    """Tokens that so many verify steps emit, for a request that was owed `carry` hundredths."""
    return (carry + steps * acceptance) // PERCENT


@kernel
def row_work(row: Record, request: Record, window: int) -> Work:
    """The work of a row of the batch that was launched last."""
    tokens = wide(row.tokens)
    return request_work(tokens, request.num_computed_tokens - tokens, window, wide(row.drafts))
