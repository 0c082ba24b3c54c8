"""Each scheduler against its plain description, and against the textbook's figures."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from planner.engines import deploy
from planner.replay import replay
from planner.trace.trace import Trace
from tests.simulator.plain import Job, serve
from tests.simulator.workloads import COST

TEXTBOOK = Path(__file__).parents[1] / "cases" / "textbook"
VARIANTS = {
    "static": {"scheduler": "static"},
    "dynamic": {"scheduler": "dynamic", "batch_window_ms": 30},
    "orca": {"scheduler": "orca"},
    "sarathi": {"scheduler": "sarathi", "watermark": 0.0},
    "trtllm-no-evict": {"scheduler": "trtllm"},
    "trtllm-max-utilization": {"scheduler": "trtllm", "kv_allocation": "paged"},
    "tgi": {"scheduler": "tgi"},
    "tgi-unchunked": {"scheduler": "tgi", "enable_chunked_prefill": False},
}


@pytest.mark.parametrize("variant", VARIANTS)
@settings(max_examples=60)
@given(st.integers(0, 2**32))
def test_the_engine_follows_the_description(variant, seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(1, 40)
    arrival = np.cumsum(rng.exponential(rng.choice((2e6, 3e7, 2e8)), count)).astype(np.int64)
    prompt, output, spare = (rng.integers(1, top, count, np.int32) for top in (60, 40, 20))
    chunked = variant in ("sarathi", "tgi")
    deployment = deploy(
        VARIANTS[variant]
        | {
            "max_num_seqs": int(rng.choice((2, 5, 16))),
            "max_num_batched_tokens": int(rng.choice((16, 40) if chunked else (100, 10_000))),
            "num_gpu_blocks_override": int(rng.choice((125, 200, 400, 5000))),
            "waiting_served_ratio": rng.choice((0.3, 1.2)),
            "max_waiting_tokens": int(rng.choice((0, 3, 20))),
            "block_size": 1,
            "enable_prefix_caching": False,
            "async_scheduling": False,
        }
    )
    result = replay(Trace(arrival, prompt, output, max_tokens=output + spare), deployment, COST)
    jobs = [
        Job(*map(int, row)) for row in zip(arrival, prompt, output, output + spare, strict=True)
    ]
    serve(deployment, jobs)
    expected = [(job.times[0], job.times[-1], job.preemptions) for job in jobs]
    assert result.requests[["first_token", "last_token", "preemptions"]].tolist() == expected


def textbook(servecast, case, scheduler, slots, cost, *flags):
    flags = ("--scheduler", scheduler, "--max-num-seqs", slots, "--step-cost", cost, *flags)
    return servecast("replay", TEXTBOOK / f"{case}.csv", *flags, "--json").json


def published():
    lines = (TEXTBOOK / "README.md").read_text().splitlines()
    rows = [line.strip("|").replace("%", "").replace("|", " ").split() for line in lines]
    return [row for row in rows if len(row) == 8 and row[0].isdigit()]


def test_the_whole_table_is_read():
    assert len(published()) == 6


@pytest.mark.parametrize("row", published(), ids=lambda row: f"{row[1]}-{row[0]}rps")
def test_the_lesson_on_continuous_batching(servecast, row, tmp_path):
    rate, scheduler, *printed = row
    cost = "base_ms=4.48,token_ms=0.000039126,context_ms=0.000039126"
    flags = ("--batch-window-ms", 50, "--requests-out", tmp_path / "requests.csv")
    found = textbook(servecast, f"lognormal_{rate}rps", scheduler, 64, cost, *flags)
    times = np.genfromtxt(tmp_path / "requests.csv", delimiter=",", names=True)
    ours = [found["output_tokens_per_s"], 100 * found["slot_use"]]
    for moment in ("first_token_s", "finish_s"):
        # The lesson takes the sample above a percentile, where vLLM's benchmark interpolates.
        ours += list(np.percentile(times[moment] - times["arrival_s"], (50, 99), method="higher"))
    for value, text in zip(ours, printed, strict=True):
        rounding = 0.5 * 10 ** -len(text.partition(".")[2])
        assert value == pytest.approx(float(text), rel=0.002, abs=rounding)


@pytest.mark.parametrize(("scheduler", "last", "mean"), [("static", 19, 12), ("orca", 15, 8.625)])
def test_eight_requests(servecast, scheduler, last, mean):
    found = textbook(servecast, "eight_requests", scheduler, 4, "base_ms=1")
    assert (found["duration_s"] * 1000, found["e2e_ms"]["mean"]) == pytest.approx((last, mean))


def test_head_of_line_blocking(servecast):
    found = textbook(servecast, "head_of_line", "static", 4, "base_ms=50")
    assert (found["duration_s"], round(found["slot_use"], 3)) == (100, 0.284)
