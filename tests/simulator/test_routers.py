"""The routers that remember, against their rules written plainly."""

from itertools import count

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from planner.engines import deploy
from planner.replay import replay
from tests.simulator.reference import Request
from tests.simulator.workloads import COST, EXPERTS, draw_workload, trace_of, with_sessions

LAYOUTS = {
    "replicas": {"replicas": 3},
    "ranks": {"replicas": 2, "data_parallel_size": 2},
    "two pools": {"replicas": 2, "prefill_replicas": 3},
}


class SessionAffinity:
    def __init__(self, trace, _):
        self.sessions, self.ranks, self.placed = trace.sessions.id, {}, count()

    def choose(self, index, loads):
        session = self.sessions[index]
        if session < 0 or session not in self.ranks:
            first = next(self.placed)
            in_turn = [(first + offset) % len(loads) for offset in range(len(loads))]
            self.ranks[session] = min(in_turn, key=loads.__getitem__)
        return self.ranks[session]


class CacheAware:
    def __init__(self, trace, deployment):
        self.trace, self.rules, self.clock = trace, deployment, count(1)
        self.trees = {}  # for each rank, {piece of text: (its tokens, when it was last sent)}

    def pieces(self, index):
        prefixes, left = self.trace.prefixes, int(self.trace.prompt_tokens[index])
        for name in prefixes.ids[prefixes.offsets[index] : prefixes.offsets[index + 1]]:
            if left > 0:
                yield name, min(left, prefixes.tokens_per_hash)
            left -= prefixes.tokens_per_hash
        if left > 0:
            yield f"the rest of {index}", left

    def match(self, index, rank):
        tree, matched, sent = self.trees.get(rank, {}), 0, 0
        for name, tokens in self.pieces(index):
            if name not in tree:
                break
            matched, sent = matched + tokens, tree[name][1]
        return matched / self.trace.prompt_tokens[index], sent

    def choose(self, index, loads):
        rules, least, most = self.rules, min(loads), max(loads)
        rank = max(range(len(loads)), key=lambda rank: self.match(index, rank))
        if self.match(index, rank)[0] <= rules.router_cache_threshold or (
            most - least > rules.router_balance_abs_threshold
            and most > least * rules.router_balance_rel_threshold
        ):
            rank = loads.index(least)
        tree, now = self.trees.setdefault(rank, {}), next(self.clock)
        for name, tokens in reversed(list(self.pieces(index))):
            tree[name] = tree.pop(name, (tokens,))[0], now
        while sum(tokens for tokens, _ in tree.values()) > rules.router_max_tree_size // 4:
            del tree[next(iter(tree))]
        return rank


def first_ranks(result):
    """Where each request took its first step, numbered through that pool."""
    steps = np.sort(result.measured.step_rows, order="start")
    steps = steps[np.unique(steps["request"], return_index=True)[1]]
    replica = steps["replica"] - (result.deployment.replicas if result.prefill else 0)
    return replica * result.settings.ranks + steps["rank"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("router", "plain"), [("session-affinity", SessionAffinity), ("approximate-prefix", CacheAware)]
)
@settings(max_examples=30)
@given(st.integers(0, 2**32))
def test_a_router_follows_its_rules(layout, router, plain, seed):
    (config, requests), rng = draw_workload(seed), np.random.default_rng(seed)
    trace = with_sessions(trace_of(requests, config["tokens_per_hash"]), seed)
    rules = {
        "router_cache_threshold": rng.choice([0, 0.3, 0.8]),
        "router_balance_abs_threshold": int(rng.choice([0, 2, 64])),
        "router_balance_rel_threshold": rng.choice([1, 1.5, 3]),
        "router_max_tree_size": int(rng.choice([40, 400, 2**26])),
    }
    fleet = {"model": EXPERTS, "kv_cache_tokens": 10**5, "closed_loop": seed % 2 == 0}
    fleet["enable_prefix_caching"] = seed % 3 > 0  # the router does not know
    deployment = deploy(fleet | LAYOUTS[layout] | rules | {"router": router})
    result = replay(trace, deployment, COST, keep_steps=True)
    ranks, sent = first_ranks(result), result.requests["arrival"]
    left = result.requests["first_token" if result.prefill else "last_token"]
    pool, order = (result.prefill or result).settings, np.argsort(sent, kind="stable")
    reference = plain(trace, deployment)
    for place, index in enumerate(order):
        busy = order[:place][left[order[:place]] > sent[index]]
        loads = np.bincount(ranks[busy], minlength=pool.replicas * pool.ranks).tolist()
        assert ranks[index] == reference.choose(index, loads)


def weighted(*requests, **settings):
    """The replicas of requests given as (ms, output, hashes), at 100 tokens to a hash."""
    rows = [
        Request(f"r{number}", ms * 10**6, 100 * len(hashes), output, hashes=tuple(hashes))
        for number, (ms, output, hashes) in enumerate(requests)
    ]
    fleet = {"replicas": 2, "router": "weighted-prefix", "kv_cache_tokens": 10**5, "block_size": 4}
    return first_ranks(replay(trace_of(rows, 100), deploy(fleet | settings), COST, keep_steps=True))


@pytest.mark.parametrize(("text", "stays"), [("abcdefgxyz", True), ("abcdefwxyz", False)])
def test_a_weighted_match_outweighs_a_queue_beyond_two_thirds(text, stays):
    busy = [(0, 200, "abcdefghij"), (100, 1, "abcdefghij")]
    first, queued, last = weighted(*busy, (200, 1, text), max_num_seqs=1)
    assert queued == first
    assert (last == first) == stays


@pytest.mark.parametrize(("text", "stays"), [("abcdwwwxyz", True), ("abcwwwwxyz", False)])
def test_a_weighted_match_outweighs_half_a_cache_beyond_a_third(text, stays):
    first, last = weighted((0, 200, "abcdefghij"), (50, 1, text), kv_cache_tokens=2000)
    assert (last == first) == stays


@pytest.mark.parametrize(("host", "remembers"), [(None, False), (1, True)])
def test_the_weighted_router_remembers_as_much_as_the_larger_cache_holds(host, remembers):
    """Forty texts of 800 tokens come twice. A GPU holds one, and a GiB holds 8,192 tokens."""
    texts = [(1000 * turn, 1, [turn % 40] * 8) for turn in range(80)]
    fleet = {"model": "llama-3.1-8b", "kv_cache_tokens": 1000, "max_model_len": 900}
    ranks = weighted(*texts, **fleet, replicas=8, kv_offloading_size=host)
    assert len(set(ranks)) == 8  # equals are drawn
    assert (np.mean(ranks[:40] == ranks[40:]) > 0.5) == remembers
