"""Runs trials on Dask distributed."""

import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any

from distributed import Client, KilledWorker, WorkerPlugin, get_worker

from planner import __version__
from planner.errors import InputError
from planner.sizing.trial import Evaluator, Outcome, Trial, Workers

CONNECT_TIMEOUT_S = 10
NO_WORKERS_TIMEOUT_S = 60
POLL_S = 2


class _Holder(WorkerPlugin):  # type: ignore[misc]
    """The scheduler keeps a plugin and hands it to each worker, so a new worker gets the trace."""

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator, self.version = evaluator, __version__

    def setup(self, worker: Any) -> None:
        if self.version != __version__:
            raise InputError(f"a worker has servecast {__version__}")

    def teardown(self, worker: Any) -> None:
        self.evaluator.abandoned = True


def _run(trial: Trial, holder: str) -> Outcome:
    evaluator: Evaluator = get_worker().plugins[holder].evaluator
    return evaluator.run(trial)


@contextmanager
def cluster_workers(evaluator: Evaluator, address: str) -> Iterator[Workers]:
    try:
        client = Client(address, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"Cannot reach a Dask scheduler at {address}: {str(error).rstrip('.')}. "
            "Give the address that `dask scheduler` printed, such as tcp://HOST:8786."
        ) from None
    name = f"servecast-{uuid.uuid4().hex}"

    def run(trials: Sequence[Trial]) -> Iterator[Outcome]:
        try:
            for future in client.map(_run, trials, holder=name, pure=False) if trials else ():
                yield _result(client, future)
        except (OSError, CancelledError, KilledWorker) as error:
            raise InputError(
                f"The cluster at {address} failed ({type(error).__name__}). Check its logs and "
                "its workers' memory, or leave out --cluster."
            ) from None

    with client:
        try:
            client.register_plugin(_Holder(evaluator), name=name)
        except (ImportError, AttributeError, InputError) as error:
            raise InputError(
                f"The cluster cannot run this search: {error}. Install servecast {__version__} "
                "on its scheduler and every worker."
            ) from None
        try:
            yield run
        finally:
            if client.status == "running":
                with suppress(OSError):
                    client.unregister_worker_plugin(name)


def _result(client: Any, future: Any) -> Outcome:
    """Wait for as long as the cluster has a worker. Dask reruns the trials of one that dies."""
    staffed = time.monotonic()
    while time.monotonic() - staffed < NO_WORKERS_TIMEOUT_S:
        with suppress(TimeoutError):
            outcome: Outcome = future.result(POLL_S)
            return outcome
        if client.nthreads():
            staffed = time.monotonic()
    raise InputError(
        f"The cluster has had no workers for {NO_WORKERS_TIMEOUT_S} s. Start some with "
        "`dask worker`, or leave out --cluster."
    )
