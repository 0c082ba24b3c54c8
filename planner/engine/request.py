"""The engine's state of one request: a row in a record array, named by its index."""

import numpy as np

from planner.engine.jit import record_type

NEVER = 3 * 2**61  # later than any arrival, with room to add a step without overflow
NOBODY = -1

# A request's status. From COMPLETED on they are final.
WAITING, RUNNING, COMPLETED, OVER_MODEL_LEN, OVER_KV_CACHE, OVER_TOKEN_BUDGET, LIVELOCKED = range(7)
STATUS_NAMES = (
    "waiting",
    "running",
    "completed",
    "exceeds_max_model_len",
    "exceeds_kv_cache",
    "exceeds_token_budget",
    "livelocked",
)

REQUEST = record_type(
    arrival=np.int64,  # times are nanoseconds
    first_token=np.int64,
    last_token=np.int64,
    priority=np.int64,
    prefix=np.int64,  # where its prefix ids start
    rank=np.int32,  # place in the waiting queue, lowest first
    left=np.int32,  # children in the waiting queue's heap
    right=np.int32,
    prompt=np.int32,
    length=np.int32,  # prompt and output, once finished
    known=np.int32,  # prompt and delivered tokens
    computed=np.int32,  # tokens scheduled so far, cache hits included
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
