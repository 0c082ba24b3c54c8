"""Searches on a real Dask cluster of worker processes, bound to loopback."""

import os
import signal
import socket

import pytest

from planner.errors import InputError
from planner.sizing import cluster as remote
from planner.sizing.plan import make_plan
from planner.sizing.question import Question
from planner.sizing.trial import Evaluator
from tests.sizing.workloads import SMALL, chat, costs, trace_of

QUESTION = Question({}, ["ttft.p99=150ms", "tpot.p99=15ms"], search=SMALL)


def planned(**options):
    plan = make_plan(trace_of(chat(300, 90)), QUESTION, costs(band=0.2), **options)
    return plan | {"created": ""}


def local_cluster(workers):
    from distributed import LocalCluster

    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        worker_dashboard_address=None,
    )


@pytest.fixture(scope="module")
def expected():
    return planned()  # which also compiles the engine once, for the workers to load


@pytest.fixture(scope="module")
def cluster(expected):
    with local_cluster(2) as started:
        yield started


def test_a_cluster_gives_the_local_answer_and_is_sent_the_trace_once(
    cluster, expected, monkeypatch
):
    sent = []
    monkeypatch.setattr(Evaluator, "__getstate__", lambda self: sent.append(1) or vars(self), False)
    monkeypatch.setattr(Evaluator, "run", None)  # nothing is searched in this process
    assert planned(cluster=cluster.scheduler_address) == expected
    assert len(sent) == 1
    assert not [name for name in cluster.scheduler.worker_plugins if "servecast" in name]


def test_a_worker_may_die_midway(cluster, expected):
    victim, ticks = next(iter(cluster.workers.values())).pid, []

    def kill_once(done):
        ticks.append(done)
        if len(ticks) == 10:
            os.kill(victim, signal.SIGKILL)

    assert planned(cluster=cluster.scheduler_address, progress=kill_once) == expected
    assert len(ticks) > 20 and victim not in [worker.pid for worker in cluster.workers.values()]


def test_a_cluster_without_workers_is_an_error(monkeypatch):
    monkeypatch.setattr(remote, "NO_WORKERS_TIMEOUT_S", 0.2)
    monkeypatch.setattr(remote, "POLL_S", 0.1)
    with local_cluster(0) as empty, pytest.raises(InputError, match="no workers"):
        planned(cluster=empty.scheduler_address)


def test_an_absent_scheduler_is_an_error(monkeypatch):
    monkeypatch.setattr(remote, "CONNECT_TIMEOUT_S", 0.3)
    with socket.socket() as closed, pytest.raises(InputError, match="Cannot reach"):
        closed.bind(("127.0.0.1", 0))
        planned(cluster=f"tcp://127.0.0.1:{closed.getsockname()[1]}")
