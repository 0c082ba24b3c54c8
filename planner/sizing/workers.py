"""Where trials run: on this machine's cores, or on a Dask cluster."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from planner.errors import InputError
from planner.sizing.trial import Evaluator, Workers

REQUESTS_AT_ONCE = 30_000_000  # over all threads: some gigabytes of simulator state


@contextmanager
def workers(evaluator: Evaluator, cluster: str | None = None) -> Iterator[Workers]:
    """Yield a function from trials to their outcomes, in order. Any thread may call it."""
    if cluster:
        try:
            from planner.sizing.cluster import cluster_workers
        except ImportError:
            raise InputError(
                "--cluster needs Dask. In the checkout: pip install '.[cluster]'."
            ) from None
        with cluster_workers(evaluator, cluster) as run:
            yield run
        return
    # The simulator releases the GIL, so threads use every core and share one copy of the trace.
    pool = ThreadPoolExecutor(max(1, min(cores(), REQUESTS_AT_ONCE // len(evaluator.trace))))
    try:
        yield lambda trials: pool.map(evaluator.run, trials)
    finally:
        evaluator.abandoned = True
        pool.shutdown(wait=False, cancel_futures=True)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
