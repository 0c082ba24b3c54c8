"""The engine's state of one request: a row in a record array, named by its index."""

import numpy as np

from planner.simulator.jit import Record, kernel, record_type

NEVER = 3 * 2**61  # later than any arrival, with room to add a step without overflow
NOBODY = -1

# A request's status. From COMPLETED on they are final.
WAITING, RUNNING, COMPLETED, OVER_MODEL_LEN, OVER_KV_CACHE, OVER_TOKEN_BUDGET, LIVELOCKED = range(7)
SHED, TIMED_OUT, NO_REPLICA = range(7, 10)
STATUS_NAMES = (
    "waiting",
    "running",
    "completed",
    "exceeds_max_model_len",
    "exceeds_kv_cache",
    "exceeds_token_budget",
    "livelocked",
    "shed",
    "timed_out",
    "no_replica_left",
)

REQUEST = record_type(
    arrival=np.int64,  # times are nanoseconds
    first_token=np.int64,
    last_token=np.int64,
    rank=np.int64,  # place in the waiting queue, lowest first
    tier=np.int32,  # its priority, or under fair share its tenant, numbered from 0
    prefix=np.int32,  # where its prefix ids start
    left=np.int32,  # children in the waiting queue's heap
    right=np.int32,
    prompt=np.int32,
    length=np.int32,  # prompt and output, once finished
    limit=np.int32,  # the longest it may get, as far as the engine can tell
    known=np.int32,  # prompt and delivered tokens
    computed=np.int32,  # tokens scheduled or hit so far; while it waits, those swapped out
    scheduled=np.int32,  # tokens in the step being planned
    blocks=np.int32,  # KV blocks held
    keyed=np.int32,  # tokens that the prefix cache knows it to hold
    shareable=np.int32,  # leading blocks that another request may have too
    registered=np.int32,  # leading blocks with an entry in the prefix cache
    hold=np.int32,  # top of the stack of those entries
    cached=np.int32,  # tokens hit at first admission
    group=np.int32,  # which histogram counts the gaps between its tokens
    crowd=np.int32,  # requests running when it got its first token
    preemptions=np.int32,
    pending=np.int8,  # tokens sampled and not yet delivered
    status=np.int8,
)


@kernel
def prefilling(request: Record) -> bool:
    return bool(request.computed < max(request.prompt, request.known + request.pending - 1))


@kernel
def spent(request: Record) -> bool:
    """Whether its last token is sampled, though perhaps not yet delivered."""
    return bool(request.known + request.pending >= request.length)
