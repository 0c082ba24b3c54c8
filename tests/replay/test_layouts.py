"""Pipelines, speculation and the front end's delay, on cases worked out on paper."""

from dataclasses import replace

import numpy as np
import pytest

from planner.cost.profile import Cost
from planner.cost.step import StepCost
from planner.engines import deploy
from planner.replay import ClosedLoop, replay
from planner.trace.trace import Trace

# Steps take 10 ms, and the front end 1 ms for each prompt token.
DELAYED = Cost.given(replace(StepCost.parse("base_ms=10"), frontend_token_ms=1))


def test_drafts_pass_in_whole_tokens_and_arrive_together(serve):
    # After the first token, steps yield 2, 3, 2 and 3.
    found = serve([(0, 5, 11)], "--spec-tokens 3 --acceptance-length 2.5")
    assert found.ms("finish_s") == [50]
    assert (found.summary["tpot_ms"]["mean"], found.summary["itl_ms"]["p50"]) == (4, 10)


def test_chunks_follow_each_other_down_a_pipeline_and_decodes_wait(serve):
    found = serve([(0, 40, 3)], "--pp 2 --max-num-batched-tokens 10")
    assert (found.ms("first_token_s"), found.ms("finish_s")) == ([4 * 5 + 5], [25 + 2 * 10])
    assert found.summary["gpus"] == 2


def run(prompts, outputs, loop=None, **settings):
    trace = Trace(np.zeros(len(prompts), np.int64), np.int32(prompts), np.int32(outputs))
    return replay(trace, deploy({"async_scheduling": False, **settings}), DELAYED, loop=loop)


def test_a_timeout_counts_the_front_ends_delay():
    assert run([4, 6], [2, 2], timeout_s=0.025).completed.tolist() == [True, False]


def test_a_client_sends_again_when_its_own_response_has_reached_it():
    sent = run([30, 4, 1, 1], [1, 2, 9, 9], ClosedLoop(2)).requests["arrival"]
    assert (sent / 1e6).tolist() == [0, 0, 20 + 4, 10 + 30]


@pytest.mark.parametrize(
    "settings",
    [{"timeout_s": 0.1}, {"fail_replica_at_s": 0.2}, {"prefill_replicas": 1, "kv_link_gb_s": 1}],
    ids=lambda settings: next(iter(settings)),
)
def test_a_closed_loop_equals_an_open_replay_of_the_times_that_it_sent(settings):
    rng = np.random.default_rng(0)
    settings = settings | {"model": "llama-3.1-8b", "replicas": 2, "max_num_seqs": 2}
    closed = run(rng.integers(1, 30, 60), rng.integers(1, 9, 60), ClosedLoop(7), **settings)
    trace = replace(closed.trace, arrival_ns=closed.requests["arrival"].copy())
    opened, outcome = replay(trace, closed.deployment, DELAYED), ["status", "last_token"]
    assert opened.requests[outcome].tolist() == closed.requests[outcome].tolist()
    assert closed.completed.all() == ("timeout_s" not in settings)


def test_sglang_beyond_its_recordings_is_named(serve):
    def queue(count, flags):
        return serve(
            [(0, 5, 1)] * count,
            f"{flags} --scheduler sglang --tokens-per-hash 5",
            hash_ids=["[1]"] * count,
        )

    assert queue(2, "--pp 2").warns("a pipeline follows vLLM's rules")
    assert queue(129, "--scheduling-policy lpm").warns("a queue of over 128")
    assert not queue(128, "--scheduling-policy lpm").warns("No recording")


@pytest.mark.parametrize("stages", [2, 4])
def test_a_pipeline_does_not_speed_up_a_lone_decode(servecast, log, stages):
    command = ("replay", log([(0, 100, 50)]), "--model", "llama-3.1-8b", "--gpu", "h100", "--json")
    one, many = (servecast(*command, "--pp", pp).json["tpot_ms"]["mean"] for pp in (1, stages))
    assert one <= many < 1.1 * one
    scripted = servecast(*command, "--pp", stages, "--step-cost", "base_ms=8").json
    assert any("does not wait for its last token" in text for text in scripted["warnings"])


@pytest.mark.parametrize("page", [128, 65_536])
def test_unlimited_memory_holds_pages_of_any_size(serve, page):
    found = serve([(0, 500, 3)] * 2, f"--scheduler sglang --block-size {page}")
    assert found.column("status") == ["completed"] * 2


def test_sglang_starts_with_a_small_pool_but_not_with_part_of_a_page(serve):
    flags = "--scheduler sglang --kv-cache-tokens 640 --max-model-len 9000 --block-size 64"
    assert not serve([(0, 5, 2)], flags).warns("refuse")
    assert serve([(0, 5, 2)], f"{flags} --max-num-batched-tokens 1000").warns("not whole pages")
