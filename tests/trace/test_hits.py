"""Logged cache hits become prefixes that behave like the real ones."""

import json

import numpy as np
import pytest

from planner.trace.generate import generate
from planner.trace.options import Shape
from planner.trace.shape import reshape
from planner.trace.summary import summarize

HEADER = "arrival_s,prompt_tokens,cached_tokens,output_tokens\n"


def room(trace):
    """Tokens of the distinct blocks that are used more than once."""
    return np.count_nonzero(np.bincount(trace.prefixes.ids) > 1) * trace.prefixes.tokens_per_hash


@pytest.mark.parametrize("sessions", [True, False])
def test_each_hit_is_reproduced_and_conversations_stay_apart(read, hits, logs, sessions):
    text = (logs / "messages.jsonl").read_text()
    records = [json.loads(line) for line in text.splitlines()]
    trace = read(text if sessions else text.replace("conversation_id", "unknown"))
    assert hits(trace) == [r["usage"]["cache_read_input_tokens"] // 16 * 16 for r in records]
    assert room(trace) == pytest.approx(room(read(logs / "same-requests.csv")), rel=0.1)
    if sessions:
        rows = np.flatnonzero(trace.prefixes.counts)
        roots = trace.prefixes.ids[trace.prefixes.offsets[rows]]
        pairs = set(zip(roots, (records[row]["conversation_id"] for row in rows), strict=True))
        assert len(pairs) == len(set(roots)) == len({session for _, session in pairs})


@pytest.mark.parametrize("preset", ["chat", "agent"])
def test_hits_alone_recover_a_known_workload(read, hits, preset):
    true = generate(preset, rate=5, duration_s=200)
    rows = zip(
        true.arrival_ns / 1e9, true.prompt_tokens, hits(true), true.output_tokens, strict=True
    )
    made = read(HEADER + "".join("{:.6f},{},{},{}\n".format(*row) for row in rows))
    assert sum(hits(made)) == pytest.approx(sum(hits(true)), rel=0.02)
    assert room(made) == pytest.approx(room(true), rel=0.15)


def test_a_conversation_older_than_the_log_shares_no_other_ones_text(read, hits):
    trace = read(HEADER + "0,8000,0,1\n1,4096,3200,1\n2,5000,4096,1")
    assert hits(trace) == [0, 0, 4096]
    assert "42.7% of prompt tokens" in trace.warnings[0] and "24.0% reusable" in trace.warnings[0]


def test_flags_replace_logged_hits_and_convert_keeps_them(read, hits, logs, servecast, tmp_path):
    trace = read(logs / "invocations.jsonl")
    without = reshape(trace, Shape(prefix_hit_rate=0))
    assert (without.prefixes, without.prefix_reuse) == (None, "assumed")
    assert reshape(trace, Shape(shared_prefix=64)).prefix_reuse == "assumed"
    servecast("trace", "convert", logs / "invocations.jsonl", "--out", out := tmp_path / "a.csv")
    assert read(out).prefix_reuse == "logged hits"
    assert summarize(read(out))["reusable_prefix_tokens"] == sum(hits(trace))


def test_a_vendors_log_replays_like_the_same_requests_with_their_prefixes(servecast, logs):
    fleet = ("--model", "llama-3.1-8b", "--gpu", "h100", "--replicas", 4, "--json", "--router")
    rates = {}
    for router in ("prefix-aware", "round-robin"):
        made, true = (
            servecast("replay", logs / file, *fleet, router).json["prefix_hit_rate"]
            for file in ("messages.jsonl", "same-requests.csv")
        )
        assert made == pytest.approx(true, abs=0.05)
        rates[router] = made
    assert rates["prefix-aware"] > rates["round-robin"] + 0.2
