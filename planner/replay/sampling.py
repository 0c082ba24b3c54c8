"""Parallel samples, served as vLLM serves them: sibling requests that share a cached prompt."""

from dataclasses import replace

import numpy as np

from planner.simulator.jit import Array
from planner.simulator.run import Measured
from planner.trace.trace import (
    MAX_TOKENS,
    Prefixes,
    Trace,
    check_hashes,
    check_rows,
    offsets_of,
    ranges,
)


def spread(trace: Trace, samples: int) -> Trace:
    """Each request so many times in a row, with prefix ids that cover its whole prompt."""
    if samples == 1:
        return trace
    check_rows(len(trace) * samples)
    known = trace.prefixes or Prefixes(
        np.zeros(len(trace) + 1, np.int64), np.zeros(0, np.int64), MAX_TOKENS
    )
    counts = np.maximum(-(-trace.prompt_tokens // known.tokens_per_hash), known.counts)
    offsets = offsets_of(counts)
    check_hashes(int(offsets[-1]) * samples)
    ids = np.arange(offsets[-1]) + known.ids.max(initial=0) + 1
    ids[ranges(offsets[:-1], known.counts)] = known.ids
    covered = replace(trace, prefixes=Prefixes(offsets, ids, known.tokens_per_hash))
    return covered.take(np.repeat(np.arange(len(trace)), samples))


def gather(requests: Array, measured: Measured, samples: int) -> tuple[Array, Measured]:
    """One row for each request: that of a sample that failed, or else of the last to finish."""
    siblings = requests.reshape(-1, samples)
    worst = np.lexsort((siblings["last_token"], siblings["status"]))[:, -1]
    chosen = np.arange(len(siblings)) * samples + worst
    gathered = requests[chosen]
    gathered["preemptions"] = siblings["preemptions"].sum(axis=1)
    gathered["cached"] = siblings["cached"][:, 0]
    measured.step_rows["request"] //= samples
    return gathered, replace(measured.of_requests(chosen), loaded=measured.loaded[::samples])
