"""Searches on a real Dask cluster of worker processes, bound to loopback."""

import os
import signal
import socket

import numpy as np
import pytest

from planner.cost.select import Costs
from planner.errors import InputError
from planner.sizing import cluster as remote
from planner.sizing import shortlist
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
    local, run = [], Evaluator.run
    monkeypatch.setattr(Evaluator, "run", lambda e, t: local.append(len(e.trace)) or run(e, t))
    assert planned(cluster=cluster.scheduler_address) == expected
    assert 300 not in local  # only the trace without its deciding stretch is replayed here
    assert len(sent) == 1
    assert not [name for name in cluster.scheduler.worker_plugins if "servecast" in name]


PLAIN = {"max_num_seqs": 64, "max_num_batched_tokens": 2048}
SHARING = chat(36, 10, session_id=np.arange(36) % 9).assign(
    prompt_tokens=4000 + 200 * (np.arange(36) // 9)
)
SMALL_CACHE = {"model": "llama-3.1-8b", "gpu": "l40s", "tp": 1, "kv_cache_tokens": 20_000}
KINDS = {
    "layouts": (
        chat(60, 200),
        Question(PLAIN | {"model": "mixtral-8x7b", "gpu": "h100", "tp": 4}, ["ttft.p90=150ms"]),
        lambda plan: {fleet["ep"] for fleet in plan["candidates"]} > {1},
    ),
    "routers and offloading": (
        SHARING,
        Question(PLAIN | SMALL_CACHE, ["ttft.p50=1s"], host_memory=32),
        lambda plan: any(each["kv_offloading_size"] for each in plan["caching"]["options"]),
    ),
    "resamples and runners-up": (
        chat(100, 5),
        Question({"max_num_seqs": 64}, ["itl.p90=20ms"], search=["scheduler=vllm,trtllm"]),
        lambda plan: plan["changed_limits"][0]["holds_to_load_without"] and plan["alternatives"],
    ),
    "scaling rules": (
        chat(300, 0.25),
        Question(PLAIN, ["ttft.p90=1s"], search=["autoscale"]),
        lambda plan: plan["autoscaling"],
    ),
    "a shortlist for scaling rules": (
        chat(300, 0.25),
        Question({"max_num_seqs": 64}, ["ttft.p90=1s"], search=["autoscale", SMALL[1]]),
        lambda plan: any("chosen on the busiest" in each for each in plan["warnings"]),
    ),
    "two pools and drafts": (
        chat(60, 20),
        Question(PLAIN | SMALL_CACHE, ["tpot.p90=40ms"], search=["split", "spec-tokens=0,3:2.5"]),
        lambda plan: sum(bool(each["recommended"]) for each in plan["alternatives"]) == 4,
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_search_gives_the_local_answer(cluster, kind, monkeypatch):
    monkeypatch.setattr(shortlist, "LONG", 200)
    monkeypatch.setattr(shortlist, "STRETCH", 100)
    frame, question, was_searched = KINDS[kind]
    prices = Costs() if "model" in question.settings else costs()
    local, spread = (
        make_plan(trace_of(frame), question, prices, cluster=address) | {"created": ""}
        for address in (None, cluster.scheduler_address)
    )
    assert local == spread and was_searched(local)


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
