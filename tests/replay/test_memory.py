"""Reservation, swapping, parallel samples and padding, on cases worked out on paper."""

import pytest

POOL = "--block-size 1 --no-enable-prefix-caching --num-gpu-blocks-override"


@pytest.mark.parametrize(
    ("allocation", "first_tokens", "wasted"),
    [
        ("paged", [10] * 4, 0),
        ("max-tokens", [10, 10, 60, 60], 1 - 12 / 49),  # 10 to 14 tokens in 49 slots
        ("max-model-len", [10, 60, 110, 160], 1 - 12 / 99),
    ],
)
def test_a_reservation_admits_fewer_and_wastes_the_rest(serve, allocation, first_tokens, wasted):
    flags = f"{POOL} 101 --max-model-len 100 --kv-allocation {allocation}"
    found = serve([(0, 10, 5)] * 4, flags, max_tokens=[40] * 4)
    assert found.ms("first_token_s") == first_tokens
    assert found.summary["kv_wasted_share"] == pytest.approx(wasted, abs=0.02)


def test_the_clients_limit_comes_from_the_trace_or_the_flag_or_is_warned_of(serve):
    flags = f"{POOL} 101 --scheduler trtllm"
    exact, limited = (serve([(0, 10, 5)] * 4, flags + more) for more in ("", " --max-tokens 40"))
    assert exact.ms("first_token_s") == [10] * 4 and exact.warns("has no max_tokens")
    assert limited.ms("first_token_s") == [10, 10, 60, 60] and not limited.warns("max_tokens")
    assert serve([(0, 10, 5)], f"{flags} --max-tokens 2").column("generated_tokens") == ["5"]


def test_a_victim_is_recomputed_or_swapped(serve):
    # The second request is evicted with 10 tokens computed, and has three more to make.
    requests, flags = [(0, 8, 6)] * 2, f"{POOL} 21 --model llama-3.1-8b"
    recomputed = serve(requests, flags, cost="token_ms=1")
    assert recomputed.ms("finish_s") == [16 + 2 + 2 + 3, 23 + 11 + 2]
    # 131,072 bytes a token, so each takes 2 ms each way.
    swapped = serve(requests, f"{flags} --preemption-mode swap --swap-gb-s 0.065536", "token_ms=1")
    assert swapped.ms("finish_s") == [23 + 20, 43 + 20 + 3]
    assert recomputed.column("preemptions") == swapped.column("preemptions") == ["0", "1"]


def test_samples_share_the_full_blocks_of_their_prompt(serve):
    flags = "--n 4 --block-size 16 --num-gpu-blocks-override 101"
    shared = serve([(0, 100, 21)], flags)
    copied = serve([(0, 100, 21)], f"{flags} --no-enable-prefix-caching")
    # Each sample ends with 120 tokens in 8 blocks, of which the first 6 hold only the prompt.
    assert shared.summary["kv_use"]["peak"] == (6 + 4 * 2) / 100
    assert copied.summary["kv_use"]["peak"] == 4 * 8 / 100
    assert shared.summary["requests"]["offered"] == 1
    assert shared.summary["output_tokens_per_s"] == pytest.approx(4 * 21 / 0.21)


def test_samples_stay_together_and_each_takes_a_slot(serve):
    found = serve([(0, 5, 2)], "--n 3 --replicas 3 --router least-loaded --max-num-seqs 1")
    assert found.ms("finish_s") == [60]


def test_padding_costs_time_and_is_reported(serve):
    requests, flags = [(0, 10, 1), (0, 30, 3)], "--scheduler static --max-num-seqs 2"
    ragged = serve(requests, flags, cost="token_ms=1")
    padded = serve(requests, f"{flags} --pad-prompts", cost="token_ms=1")
    assert (ragged.ms("finish_s"), ragged.summary["padding_share"]) == ([40, 44], 2 / 44)
    assert (padded.ms("finish_s"), padded.summary["padding_share"]) == ([60, 64], 22 / 64)


@pytest.mark.parametrize("limit", ["--max-num-batched-tokens", "--num-gpu-blocks-override"])
def test_padding_counts_against_the_limits(serve, limit):
    flags = f"--scheduler static --max-num-seqs 2 --block-size 1 {limit} 50"
    assert serve([(0, 10, 1), (0, 30, 1)], flags).ms("finish_s") == [10, 10]
    assert serve([(0, 10, 1), (0, 30, 1)], f"{flags} --pad-prompts").ms("finish_s") == [10, 20]


def test_dynamic_batching_serves_an_embedder(serve):
    requests = [(0, 8, 1), (1, 8, 1), (2, 8, 1), (3, 8, 1), (500, 8, 1)]
    found = serve(requests, "--scheduler dynamic --max-batch-size 3 --batch-window-ms 20")
    assert found.ms("finish_s") == [12, 12, 12, 33, 510]
    assert found.summary["tpot_ms"]["mean"] is None


def test_sglang_stalls_decodes_for_a_prefill_unless_chunks_are_mixed(serve):
    requests, flags = [(0, 4, 8), (15, 40, 1)], "--scheduler sglang --chunked-prefill-size 11"
    assert serve(requests, flags).summary["longest_stall_ms"] == 50
    assert serve(requests, f"{flags} --enable-mixed-chunk").summary["longest_stall_ms"] == 10


def test_unchunked_sglang_takes_an_oversize_prompt_alone(serve):
    flags = "--scheduler sglang --chunked-prefill-size -1"
    assert serve([(0, 20_000, 1)] * 2, flags).ms("finish_s") == [10, 20]
