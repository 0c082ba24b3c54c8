"""Small autoscaled replays, each derived in its comments. A token takes a second."""

import pytest

SECOND = "base_ms=1000"


@pytest.fixture
def scale(serve):
    """Requests are (arrival in seconds, output tokens)."""

    def run(requests, rule, flags="", **columns):
        requests = [(at * 1000, 64, output) for at, output in requests]
        return serve(requests, f"--autoscale {rule} {flags}", SECOND, **columns)

    return run


def replica_seconds(found):
    return round(found.summary["gpu_hours"] * 3600, 6)


def test_a_replica_is_paid_for_while_it_starts_and_serves_only_then(scale):
    # At 15 s one replica has 2 requests against a target of 1, so a second is asked for, and is
    # ready at 45 s. The request of 44 s must queue behind the first two, until 200 s. That of
    # 46 s goes to the new replica.
    requests = [(0, 100), (0, 100), (44, 1), (46, 1)]
    flags = "--max-num-seqs 1 --router least-loaded"
    found = scale(requests, "max=2,target=1,startup=30s", flags)
    assert found.ms("first_token_s") == [1000, 101_000, 201_000, 47_000]
    assert replica_seconds(found) == 201 + (201 - 15)
    assert found.summary["replica_count"] == {"mean": pytest.approx(387 / 201), "peak": 2}
    assert found.summary["gpus"] == 2
    assert found.summary["autoscaler"]["starting_gpu_hours"] == pytest.approx(30 / 3600)


@pytest.mark.parametrize(("running", "peak"), [(11, 1), (12, 2)])
def test_a_tenth_over_the_target_is_tolerated(scale, running, peak):
    found = scale([(0, 40)] * running, "max=9,target=10")
    assert found.summary["replica_count"]["peak"] == peak


def test_it_adds_four_or_doubles_every_fifteen_seconds(scale):
    # 30 requests want 30 replicas. It goes from 1 to 5 at 15 s, to 10 at 30 s, to 20 at 45 s, and
    # to 30 at 60 s. Those that are starting count as idle, so it never asks for more.
    found = scale([(0, 100)] * 30, "max=99,target=1")
    assert replica_seconds(found) == 100 + 4 * 85 + 5 * 70 + 10 * 55 + 10 * 40
    # Looking every 5 s only moves those four changes to 5, 20, 35 and 50 s.
    found = scale([(0, 100)] * 30, "max=99,target=1,interval=5s")
    assert replica_seconds(found) == 100 + 4 * 95 + 5 * 80 + 10 * 65 + 10 * 50


def test_it_scales_down_a_cooldown_after_the_last_high_recommendation(scale):
    # Three replicas have a request each until 50 s, so 3 is last recommended at 45 s. Two go at
    # 45 + 60 s.
    found = scale([(0, 50)] * 3 + [(199, 1)], "max=3,target=1,cooldown=60s", "--replicas 3")
    assert replica_seconds(found) == 200 + 2 * 105
    assert found.summary["autoscaler"]["removed"] == 2


def test_the_newest_replica_drains_and_is_paid_for_until_it_has(scale):
    # The second replica is removed at 15 s, and finishes its request at 70 s. Round-robin would
    # have sent it the request of 21 s, to wait until then.
    requests = [(0, 1), (0, 70), (20, 1), (21, 1), (99, 1)]
    flags = "--replicas 2 --max-num-seqs 1 --tp 2"
    found = scale(requests, "max=2,target=10,cooldown=0", flags)
    assert found.ms("finish_s") == [1000, 70_000, 21_000, 22_000, 100_000]
    assert replica_seconds(found) == 2 * (100 + 70)
    assert found.summary["autoscaler"]["longest_drain_s"] == 55


def test_a_new_replica_may_start_while_an_old_one_drains(scale):
    # The second drains from 15 s to 100 s. At 30 s the first has 12 requests, so a third starts.
    # At 45 s those have ended, and the third, which is not ready, counts as on target: the mean
    # is 5, which asks for one replica.
    requests = [(0, 1), (0, 100), *[(20, 20)] * 12]
    found = scale(requests, "max=2,target=10,cooldown=0", "--replicas 2")
    assert replica_seconds(found) == 100 + 100 + 15
    assert found.summary["gpus"] == 3 and found.warns("3 held GPUs at once")


def test_a_replica_that_comes_back_has_a_cold_cache(scale):
    # The second replica caches the prompt at 0 s, and goes at 15 s. Another is ready at 31 s, for
    # the 12 requests that the first has by then, and is the least loaded at 32 s.
    requests = [(0, 9), (0, 1), *[(20, 20)] * 12, (32, 1)]
    hashes = ["[1]", "[7]", *["[1]"] * 12, "[7]"]
    flags = "--replicas 2 --router least-loaded --tokens-per-hash 64"
    rule = "max=2,target=10,startup=1s,cooldown="
    assert scale(requests, rule + "0", flags, hash_ids=hashes).column("cached_tokens")[-1] == "0"
    kept = scale([*requests[:2], (30, 9), (32, 1)], rule + "1h", flags, hash_ids=hashes[:2] * 2)
    assert kept.column("cached_tokens")[-1] == "48"


@pytest.mark.parametrize(
    ("rule", "peak"),
    [
        ("metric=requests,target=2", 4),  # 7 / 2
        ("metric=waiting,target=2", 2),  # 4 / 2
        ("metric=kv,target=10%", 3),  # 3 requests of 5 blocks, in 64 blocks: 23% / 10%
    ],
)
def test_each_metric(scale, rule, peak):
    found = scale([(0, 10)] * 3 + [(11, 6)] * 7, f"max=9,{rule}", "--max-num-seqs 3 " + KV)
    assert found.summary["replica_count"]["peak"] == peak


KV = "--kv-cache-tokens 1024 --no-enable-prefix-caching"


def test_a_lost_replica_is_replaced_at_once(scale):
    # Lost at 10 s and replaced by 40 s. Until then the only other one has both requests.
    flags = "--replicas 2 --fail-replica-at-s 10 --max-num-seqs 1 --router least-loaded"
    found = scale([(0, 50), (0, 20), (41, 1)], "min=2,max=2,target=9,startup=30s", flags)
    assert found.ms("finish_s") == [50_000, 60_000, 42_000]
    assert replica_seconds(found) == 60 + 10 + 50 and found.summary["gpus"] == 2


def test_a_prefill_pool_keeps_its_size(scale):
    flags = "--model llama-3.1-8b --prefill-replicas 1 --kv-link-gb-s 1e6"
    found = scale([(0, 100)] * 2, "max=5,target=1", flags)
    assert replica_seconds(found) == pytest.approx(100 + 100 + 85, abs=3.1)
    assert found.summary["gpus"] == 3 and found.warns("decode pool only")


def test_a_fixed_fleet_has_a_replica_count_too(serve):
    summary = serve([(0, 1, 1)], "--replicas 3").summary
    assert (summary["replica_count"], summary["autoscaler"]) == ({"mean": 3, "peak": 3}, None)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("max=2,target=1 --scheduler static", "static or dynamic"),
        ("max=2,target=0.5,metric=kv", "size of the KV cache"),
        ("max=2,target=1 --model llama-3.1-8b --dp 2", "ranks are replicas"),
        ("max=2,target=1,interval=1ms", "Lengthen the interval"),
    ],
)
def test_what_is_not_modelled_is_refused(servecast, log, flags, cause):
    trace = log([(0, 1, 1), (86_400_000, 1, 1)])
    words = ("replay", trace, "--step-cost", SECOND, "--autoscale", *flags.split())
    assert cause in " ".join(servecast(*words, status=2).err.split())
