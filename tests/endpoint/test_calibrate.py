"""`calibrate endpoint` against a server whose step cost is known."""

import asyncio
import io
import shlex

import numpy as np
import pandas as pd
import pytest

from calibration.harness.shapes import BatchShape, Requests
from planner.cost.profile import Profile
from planner.cost.step import plain_work
from planner.store.store import open_store
from tests.endpoint.fake_vllm import FRONTEND_MS, step_ms

BUDGET = ("--max-num-batched-tokens", 256)
UNSEEN = [
    [(1, 100)],
    [(1, 700)] * 12,
    [(1, 50)] * 15,
    [(200, 0)],
    [(1, 300)] * 5 + [(40, 0)],
    [(1, 300)] * 6 + [(250, 1000)],
    [(1, 90)] * 3 + [(80, 0)] * 3,
]


def fitted(servecast):
    name = servecast("calibrate", "list", "--json").json["profiles"][0]["name"]
    return Profile.from_json(servecast("calibrate", "export", name).out)


def samples(servecast):
    return pd.read_csv(io.StringIO(servecast("calibrate", "export", 1).out))


def errors(cost, batches=UNSEEN, truth=step_ms):
    shapes = [BatchShape(tuple(Requests(1, *request) for request in batch)) for batch in batches]
    work = [plain_work(s.tokens, s.sequences, s.kv_tokens(), s.pairs()) for s in shapes]
    return np.abs(
        [cost.gpu_ms(w) / truth(batch) - 1 for w, batch in zip(work, batches, strict=True)]
    )


@pytest.mark.parametrize("overlap", [False, True])
def test_the_step_cost_is_recovered(overlap, serve, calibrate, servecast):
    server = serve(overlap=overlap)
    outcome = calibrate(server, budget="70s")
    assert "steps take 256 tokens" in outcome.err
    profile = fitted(servecast)
    assert (profile.source, profile.engine) == ("measured", "vLLM 0.0.1")
    assert errors(profile.step).max() < 0.02
    assert profile.step.kv_token_ms == pytest.approx(0.002, rel=0.05)
    assert profile.step.pair_ms == pytest.approx(2e-4, rel=0.05)
    assert profile.step.frontend_ms == pytest.approx(FRONTEND_MS, abs=1)
    assert not [caveat for caveat in profile.caveats if "CPU" not in caveat]

    # Each sample is a step that the server really took.
    timed = samples(servecast).query("status == 'ok'")
    for shape, ms in zip(timed["shape"], timed.step_ms, strict=True):
        groups = (map(int, group.replace("@", "x").split("x")) for group in shape.split())
        batch = [(n, before) for count, n, before in groups for _ in range(count)]
        assert ms == pytest.approx(step_ms(batch), rel=0.005), shape

    assert len({tuple(prompt[:4]) for prompt in server.prompts}) == len(server.prompts)
    assert server.most_at_once == 16
    assert server.most_kv_tokens < 0.85 * 16 * server.blocks
    assert 65 < server.busy_until <= 70


def test_noise_an_odd_budget_and_few_seats_are_coped_with(serve, calibrate, servecast):
    server = serve(noise=0.05, max_num_batched_tokens=300, max_num_seqs=6)
    assert "steps take 300 tokens" in calibrate(server, budget="90s").err
    profile = fitted(servecast)
    assert profile.coverage.sequences == 6
    assert errors(profile.step, [b for b in UNSEEN if len(b) <= 6]).max() < 0.06
    assert 0.02 < profile.held_out_error["mixed"] < 0.08


@pytest.mark.parametrize("strict", [False, True])
def test_chunks_may_hold_several_tokens(strict, serve, calibrate, servecast):
    server = serve(tokens_per_chunk=4, strict=strict)
    assert "--max-num-batched-tokens" in calibrate(server, status=2).err
    calibrate(server, *BUDGET, "--kv-cache-tokens", 16_384, budget="90s")
    assert errors(fitted(servecast).step, UNSEEN[:5]).max() < 0.04


def test_slow_spells_count_in_the_mean(serve, calibrate, servecast):
    def spells(batch):
        return step_ms(batch) * (1.4 if asyncio.get_running_loop().time() % 7 < 2 else 1)

    calibrate(serve(cost=spells), *BUDGET)
    # Spells take two sevenths of the time, so steps are 1 / (5/7 + 2/7 / 1.4) = 1.09 times slower.
    assert errors(fitted(servecast).step, truth=lambda b: 1.09 * step_ms(b)).mean() < 0.04


def test_a_wrong_token_budget_is_noticed(serve, calibrate):
    outcome = calibrate(
        serve(max_num_batched_tokens=128), "--max-num-batched-tokens", 512, budget="25s"
    )
    assert "Check --max-num-batched-tokens" in outcome.err


def test_prompts_that_are_computed_elsewhere_are_noticed(serve, calibrate):
    server = serve(cost=lambda batch: 20 + len(batch), remote_prefill_ms=0.3)
    assert "not to a router" in calibrate(server, *BUDGET, budget="30s").err


def test_the_printed_command_replays_the_server(serve, calibrate, servecast, tmp_path):
    command = shlex.split(calibrate(serve(), budget="40s").err.splitlines()[-1])
    trace = tmp_path / "trace.csv"
    trace.write_text("arrival_s,prompt_tokens,output_tokens\n0,200,2\n")
    result = servecast("replay", trace, *command[3:], "--json").json
    assert (result["profile"]["source"], result["kv_capacity_tokens"]) == ("measured", 16_384)
    assert result["ttft_ms"]["mean"] == pytest.approx(step_ms([(200, 0)]) + FRONTEND_MS, rel=0.03)
    assert any("CPU" in warning for warning in result["warnings"])


def test_the_next_replay_on_a_built_in_gpu_uses_the_profile(serve, calibrate, servecast, tmp_path):
    named = ("--model", "llama-3.1-8b", "--gpu", "h100")
    calibrate(serve(), *named, *BUDGET, budget="40s")
    trace = tmp_path / "trace.csv"
    trace.write_text("arrival_s,prompt_tokens,output_tokens\n0,100,50\n")
    result = servecast("replay", trace, *named, "--json").json
    assert result["profile"]["source"] == "measured"
    assert result["tpot_ms"]["mean"] == pytest.approx(step_ms([(1, 125)]), rel=0.03)


def test_on_the_real_clock(serve, calibrate, servecast):
    def slow(batch):
        return 30 + 0.25 * sum(n for n, _ in batch)

    calibrate(serve(loop=asyncio.new_event_loop, cost=slow), *BUDGET, budget="10s")
    assert np.median(errors(fitted(servecast).step, truth=slow)) < 0.25


def test_a_run_keeps_the_largest_graph_of_its_server(serve, calibrate):
    calibrate(serve(max_num_seqs=6), "--from-vllm", "vllm serve toy --max-num-seqs 6", budget="20s")
    with open_store(None) as store:
        assert store.run(1).details["largest_graph"] == 12


def test_an_eager_server_is_not_padded_and_its_profile_says_so(serve, calibrate, servecast):
    said = calibrate(serve(), "--from-vllm", "vllm serve toy --enforce-eager", budget="20s").err
    profile = fitted(servecast)
    assert "not modelled" not in said and not profile.step.graph_padding
    assert any("without CUDA graphs" in caveat for caveat in profile.caveats)
