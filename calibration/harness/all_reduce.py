"""All-reduce between the ranks that `torchrun` started.

It is timed first and apart from the steps, which rank 0 then runs alone: a shape that runs out
of memory on one rank could otherwise leave the others waiting for ever.
"""

import os
import statistics
from datetime import timedelta

import torch
import torch.distributed as dist

from calibration.harness import timing
from calibration.harness.device import Device
from planner.errors import InputError

CALLS = 8  # in a row, as a step makes them
REPEATS = 7  # fixed, since every rank must make the same calls


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def time_all_reduce(device: Device, tp: int, hidden: int, most: int) -> dict[str, object] | None:
    """Milliseconds for one all-reduce of hidden states, by tokens. None in a lone process."""
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if ranks == 1:
        return None
    if ranks != tp:
        raise InputError(f"torchrun started {ranks} ranks for --tp {tp}. Make the two equal.")
    backend = "nccl" if device.cuda else "gloo"
    bound = device.where if device.cuda else None
    dist.init_process_group(backend, timeout=timedelta(minutes=3), device_id=bound)
    sizes = [*(2**power for power in range(most.bit_length()) if 2**power < most), most]
    try:
        times = [_one(device, tokens, hidden) for tokens in sizes]
    finally:
        dist.destroy_process_group()
    return {"backend": backend, "tokens": sizes, "ms": times}


def _one(device: Device, tokens: int, hidden: int) -> float:
    # Zeros stay finite however often they are summed, and a link's speed does not depend on them.
    states = torch.zeros(tokens, hidden, dtype=device.dtype, device=device.where)

    def job() -> None:
        for _ in range(CALLS):
            dist.all_reduce(states)

    with (timing.graph_clock if device.cuda else device.clock)(job) as stopwatch:
        stopwatch(1)
        return statistics.median(stopwatch(REPEATS)) / CALLS
