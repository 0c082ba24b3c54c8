"""What the simulator is told of a rank's KV memory, and what it keeps there for each request."""

from typing import NamedTuple

import numpy as np

from planner.simulator.jit import Array, record_type
from planner.simulator.sliding import SLIDING_STATE

# While its KV is loaded, a request waits aside; or its step computes each layer as that arrives;
# or its step waits for all of it.
ASIDE, BY_LAYER, BEFORE_STEP = range(3)

OFFLOAD_STATE = record_type(
    link_time=np.int64,  # that its latest load takes
    ready=np.int64,  # when that ends; NEVER until it has started
    first=np.int32,  # its first block
    stored=np.int32,  # leading blocks that need no copy to the host
    hold=np.int32,
    loaded=np.int32,  # tokens that its first admission took from the host
)


class KvSettings(NamedTuple):
    """One rank's KV memory. A block holds `block_size` tokens of one group of layers."""

    block_size: int
    blocks: int  # usable ones
    prefix_caching: bool
    tokens_per_hash: int
    full_groups: int
    # Groups whose blocks slide along a request: sliding windows, or cached recurrent state.
    sliding_groups: int
    recurrent: bool
    window: int
    admission_window_blocks: int  # the most that the admission test counts in each
    retention_blocks: int  # their blocks are cached at this interval too; 0 for none
    state_blocks: int  # what a request holds, unchanged, from admission to release
    host_blocks: int  # in host memory; 0 without offloading
    load_time: float  # of one, in nanoseconds
    loading: int


class KvStates(NamedTuple):
    """A row for each request. Those that the cache does not need are empty."""

    sliding: Array
    offload: Array


def kv_states(kv: KvSettings, count: int) -> KvStates:
    return KvStates(
        np.zeros(count if kv.sliding_groups else 0, SLIDING_STATE),
        np.zeros(count if kv.host_blocks else 0, OFFLOAD_STATE),
    )
