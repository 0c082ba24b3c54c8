"""Order of the queue, admission control and timeouts, and the inputs that hang other simulators."""

import pytest

from planner.engines import SCHEDULERS

ONE = "--max-num-seqs 1"


@pytest.mark.parametrize(
    ("policy", "finishes"),
    [
        ("fcfs", [10, 20, 30, 40]),
        ("priority", [40, 30, 10, 20]),
        ("shortest-prompt", [30, 10, 40, 20]),
        ("fair-share", [10, 30, 40, 20]),
    ],
)
def test_the_order_of_the_queue(serve, policy, finishes):
    requests = [(0, 7, 1), (0, 2, 1), (0, 9, 1), (0, 5, 1)]
    flags = f"{ONE} --scheduling-policy {policy}"
    assert serve(requests, flags, priority=[5, 1, -2, 0], tenant="aaab").ms("finish_s") == finishes


def test_starvation_shows_as_the_longest_wait(serve):
    requests = [(0, 1, 1), (0, 99, 1), *((10 * i, 1, 1) for i in range(1, 100))]
    assert serve(requests, ONE).summary["longest_wait_ms"] == 10
    starved = serve(requests, f"{ONE} --scheduling-policy shortest-prompt").summary
    assert (starved["longest_wait_ms"], starved["ttft_ms"]["p99"]) == (1000, 10)


def test_fair_share_is_by_tokens_and_gives_no_credit_for_idling(serve):
    requests = [(0, 29, 1)] * 10 + [(45, 9, 1)] * 9
    found = serve(requests, f"{ONE} --scheduling-policy fair-share", tenant="a" * 10 + "b" * 9)
    order = sorted(zip(found.ms("finish_s"), "a" * 10 + "b" * 9, strict=True))
    assert "".join(tenant for _, tenant in order) == "aaaaa" + "bbba" * 3 + "aa"


def test_figures_by_tenant_and_priority(serve):
    found = serve([(0, 1, 1)] * 3, f"{ONE} --timeout-s 0.025", tenant="xyx", priority=[0, 0, 1])
    x, y = found.summary["tenants"].values()
    assert x["requests"] == {"offered": 2, "completed": 1, "rejected": 1}
    assert (x["e2e_ms"]["mean"], y["e2e_ms"]["mean"], x["longest_wait_ms"]) == (10, 20, 20)
    assert found.summary["priorities"]["0"]["ttft_ms"]["p50"] == 15


@pytest.mark.parametrize(("flag", "served"), [("queued", 3), ("concurrent", 2)])
def test_shed_requests_miss_the_slo(serve, flag, served):
    flags = f"{ONE} --max-{flag}-requests 2 --slo ttft.p90=1h"
    found = serve([(ms, 1, 1) for ms in range(5)], flags, status=3)
    assert found.column("status") == ["completed"] * served + ["shed"] * (5 - served)
    assert found.warns("counted as missing the SLO")


def test_a_timeout_frees_its_slot_and_misses_the_slo(serve):
    requests = [(0, 1, 100), (1, 1, 100), (30, 1, 2)]
    found = serve(requests, f"{ONE} --timeout-s 0.055 --slo e2e.p50=1h", status=3)
    assert found.column("status") == ["timed_out", "timed_out", "completed"]
    assert found.column("generated_tokens") == ["5", "0", "2"]
    assert found.ms("finish_s") == [None, None, 80]


def test_there_is_no_timeout_unless_asked_for(serve):
    assert serve([(0, 1, 10_000)], cost="base_ms=1000").ms("finish_s") == [10_000_000]


@pytest.mark.parametrize("mode", ["recompute", "swap"])
@pytest.mark.parametrize("scheduler", SCHEDULERS)
class TestHangs:
    @pytest.fixture
    def tight(self, serve, scheduler, mode):
        blocks = 53 if scheduler == "sglang" else 51  # it keeps a page and a token to spare
        flags = (
            f"--scheduler {scheduler} --preemption-mode {mode} --model llama-3.1-8b "
            f"--kv-allocation paged --block-size 4 --num-gpu-blocks-override {blocks} "
            "--enable-chunked-prefill --max-num-batched-tokens 16 --no-scheduler-reserve-full-isl"
        )
        return lambda requests: serve(requests, flags).column("status")

    def test_a_request_larger_than_the_cache(self, tight):
        statuses = tight([(0, 500, 5), (0, 100, 150), (1, 5, 5)])
        assert statuses == ["exceeds_kv_cache", "exceeds_kv_cache", "completed"]

    def test_growing_prompts_with_long_outputs(self, tight):
        assert tight([(turn, 10 + 5 * turn, 120) for turn in range(15)]) == ["completed"] * 15

    def test_a_long_prompt_evicted_in_mid_prefill(self, tight):
        requests = [(0, 8, 90), (0, 8, 90), (1, 199, 2), *((50 * i, 8, 60) for i in range(1, 30))]
        assert set(tight(requests)) == {"completed"}


def test_a_static_batch_that_never_fills_still_starts(serve):
    found = serve([(0, 1, 1), (50, 1, 1), (70, 999, 1)], "--scheduler static --max-model-len 9")
    assert found.ms("finish_s") == [80, 80, None]
