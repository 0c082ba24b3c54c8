"""The processes that hold vLLM: one for each data-parallel rank, all sent the same calls."""

import json
import os
import select
import signal
import socket
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, Any

from planner.errors import InputError

Call = Callable[..., list[Any]]  # a method of the worker's `Engine`; gives each rank's result

WORKER = Path(__file__).with_name("worker.py")
SHUTDOWN_S = 20
REQUIRED = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "PYTHONFAULTHANDLER": "1"}
UNLESS_SET = {"VLLM_NO_USAGE_STATS": "1"}


@contextmanager
def started(
    python: str, arguments: Sequence[str], ranks: int, say: Callable[[str], None]
) -> Iterator[Call]:
    """vLLM's log is kept only if something fails."""
    with NamedTemporaryFile(prefix="servecast-vllm-", suffix=".log", delete=False) as log:
        command = [python, str(WORKER), *arguments]
        with ExitStack() as stack:
            workers = [stack.enter_context(_worker(command, own, log)) for own in _places(ranks)]
            say(f"Starting vLLM, which can take minutes. Its log is {log.name}.")
            yield partial(_call, workers, python, log.name)
    Path(log.name).unlink()


def _places(ranks: int) -> list[dict[str, str]]:
    """What tells each process its rank, as in vLLM's example of offline data parallelism."""
    if ranks == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"SIZE": ranks, "MASTER_IP": "127.0.0.1", "MASTER_PORT": free.getsockname()[1]}
    places = (shared | {"RANK": rank, "RANK_LOCAL": rank} for rank in range(ranks))
    return [{f"VLLM_DP_{name}": str(value) for name, value in own.items()} for own in places]


@contextmanager
def _worker(
    command: list[str], place: dict[str, str], log: IO[bytes]
) -> Iterator[subprocess.Popen[bytes]]:
    environment = UNLESS_SET | dict(os.environ) | REQUIRED | place
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
    try:
        worker = subprocess.Popen(command, env=environment, process_group=0, **pipes)
    except OSError as error:
        raise InputError(f"Cannot run --engine-python {command[0]}: {error.strerror}.") from None
    try:
        yield worker
        with suppress(subprocess.TimeoutExpired):
            worker.communicate(timeout=SHUTDOWN_S)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)  # with its own workers, which hold the GPUs
        worker.communicate()


def _call(workers: list[Any], python: str, log: str, *call: object) -> list[Any]:
    for worker in workers:
        with suppress(BrokenPipeError):  # its answer says why
            worker.stdin.write(json.dumps(call).encode() + b"\n")
            worker.stdin.flush()
    results: dict[Any, Any] = {}
    pipes = [worker.stdout for worker in workers]
    # In the order in which they answer, since the others would wait for ever on one that died.
    while waiting := [pipe for pipe in pipes if pipe not in results]:
        pipe = select.select(waiting, [], [])[0][0]
        answer = json.loads(pipe.readline() or '{"error": "its process ended"}')
        if "error" in answer:
            raise InputError(_failure(answer["error"], python, log))
        results[pipe] = answer["result"]
    return [results[pipe] for pipe in pipes]


def _failure(error: str, python: str, log: str) -> str:
    if error.endswith("No module named 'vllm'"):
        return (
            f"{python} cannot import vLLM. Give the interpreter of vLLM's own environment, as in "
            "--engine-python /opt/vllm/bin/python."
        )
    return f"vLLM failed: {' '.join(error.split())[:400].rstrip('.')}. See {log}."
