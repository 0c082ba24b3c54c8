"""One request's state in one pool: a row in a record array, named by its index."""

import numpy as np

from planner.simulator.jit import Record, inlined, record_type, wide

NEVER = 3 * 2**61  # later than any arrival, with room to add a step without overflow
NOBODY = -1
NOT_SAMPLED = -1
CALL_MASK = 127  # `sampled_at` counts modulo this + 1, which is more than a ring of batches holds
LARGEST_BATCH = 2**16 - 1  # that `batch_size_at_first_token` can hold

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

# A week of traffic is 27 million of these, so what few replays need has an array of its own.
REQUEST = record_type(
    arrival=np.int64,  # times are nanoseconds
    first_token=np.int64,
    last_token=np.int64,
    prompt=np.int32,
    length=np.int32,  # prompt and output, once finished
    num_tokens=np.int32,  # prompt and delivered tokens
    num_computed_tokens=np.int32,  # scheduled or hit so far; while it waits, those held elsewhere
    num_scheduled_tokens=np.int32,  # in the step being planned
    num_in_flight_tokens=np.int32,  # in batches that are not yet delivered
    num_hashed_tokens=np.int32,  # that the prefix cache knows it to hold
    blocks=np.int32,  # KV blocks in each full-attention group
    registered=np.int32,  # leading blocks with an entry in the prefix cache
    hold=np.int32,  # its way to those entries: the top of a stack, or a node of the radix tree
    cached=np.int32,  # tokens hit at first admission
    preemptions=np.int32,
    group=np.uint16,  # which histogram counts the gaps between its tokens
    batch_size_at_first_token=np.uint16,
    num_output_placeholders=np.uint8,  # tokens that the batches in flight may yield
    acceptance_carry=np.int8,  # hundredths of a token that its verify steps are still owed
    sampled_at=np.int8,  # the scheduler's call in which it last sampled, since it was admitted
    status=np.int8,
)


@inlined
def prefilling(request: Record) -> bool:
    ahead = wide(request.num_tokens) + wide(request.num_output_placeholders)
    return bool(request.num_computed_tokens < max(request.prompt, ahead - 1))


@inlined
def finishing(request: Record, length: int) -> bool:
    """Whether a token in flight will bring it to `length`."""
    return bool(request.num_output_placeholders > 0 and request.num_tokens + 1 >= length)
