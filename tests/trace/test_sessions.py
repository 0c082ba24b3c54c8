"""Sessions are read from logs, with their pauses, their sub-agents and the prefixes they imply."""

import gzip
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from planner.errors import InputError
from planner.trace.options import Shape
from planner.trace.runs import IdLists
from planner.trace.shape import reshape
from planner.trace.trace import NS
from planner.trace.write import native_csv

HEADER = "arrival_s,prompt_tokens,output_tokens,session_id"
TURNS = f"""{HEADER},think_s
0,100,10,a,
1,200,10,b,5
9,300,10,a,2.5
4,150,10,a,1
5,50,10,,3
6,250,10,b,
"""


def links(trace):
    return trace.sessions.previous.tolist(), (trace.sessions.think_ns / NS).tolist()


def said(trace, words):
    return any(words in warning for warning in trace.warnings)


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_a_turn_with_a_pause_waits_for_its_sessions_turn_before(read):
    trace = read(TURNS)
    assert trace.sessions.id.tolist() == [0, 1, 0, -1, 1, 0]
    assert links(trace) == ([-1, -1, 0, -1, -1, 2], [0, 0, 1, 0, 0, 2.5])
    assert said(trace, "1 of 3 later turns have no usable think_s")


def test_taken_turns_wait_only_for_turns_taken_before_them(read):
    trace = read(TURNS)
    assert links(trace.take(np.array([2, 5]))) == ([-1, 0], [0, 2.5])
    assert links(trace.take(np.array([5, 2, 0]))) == ([-1, -1, -1], [0, 0, 0])
    assert links(trace.take(np.array([0, 2, 0, 2]))) == ([-1, 0, -1, 2], [0, 1, 0, 1])


def test_a_skipped_turns_time_joins_the_next_pause(read):
    text = f"{HEADER},think_s,model\n0,9,1,a,,big\n3,9,1,a,1,small\n5,9,0,a,1,big\n9,9,1,a,2,big\n"
    assert links(read(text, only_model="big")) == ([-1, 0], [0, 7])  # the first turn ended at 2 s
    assert links(read(text)) == ([-1, 0, 1], [0, 1, 5])


def test_a_repeated_line_is_no_turn(read):
    text = f"{HEADER},think_s,request_id\n0,9,1,a,,x\n3,9,5,a,1,y\n3,9,1,a,1,y\n9,9,1,a,2,z\n"
    assert links(read(text)) == ([-1, 0, 1], [0, 1, 2])


def test_a_turn_may_have_a_pause_in_place_of_a_time(read):
    turn = {"session_id": "s", "input_length": 9, "output_length": 1, "hash_ids": [1]}
    trace = read(lines(turn | {"timestamp": 0}, turn | {"delay": 1500}, turn | {"delay": 250}))
    assert (trace.arrival_ns / NS).tolist() == [0, 1.5, 1.75]
    assert links(trace) == ([-1, 0, 1], [0, 1.5, 0.25])
    assert said(trace, "2 turns have a pause but no arrival time") and said(trace, "a whole prompt")


def test_a_rate_starts_sessions_and_leaves_their_pace(read):
    trace = read(
        "prompt_tokens,output_tokens,session_id,think_s\n9,1,a,\n9,1,a,70\n9,1,b,\n", rate=1
    )
    assert trace.arrival_ns[-1] == 70 * NS
    assert links(trace) == ([-1, -1, 0], [0, 0, 70])


def test_pauses_come_from_latencies_and_a_main_agent_waits_for_its_last_sub_agent(read):
    turns = [(0, 2, ""), (3, 4, "x"), (3, 1, "y"), (8, 1, "y"), (10, 5, "x"), (16, 1, "")]
    rows = "".join(f"{start},9,1,a,{took},{agent}\n" for start, took, agent in turns)
    trace = read(f"{HEADER},e2e_s,agent_id\n{rows}")
    assert links(trace) == ([-1, 0, 0, 2, 1, 4], [0, 1, 1, 4, 3, 1])
    assert said(trace, "5 pauses were derived")
    assert links(read("".join(native_csv(trace)))) == links(trace)


def test_without_pauses_or_latencies_turns_keep_their_times(read):
    trace = read(f"{HEADER}\n0,9,1,a\n5,9,1,a\n")
    assert links(trace) == ([-1, -1], [0, 0])
    assert said(trace, "keep their arrival times")


def test_pauses_in_the_wrong_unit_are_refused(read):
    with pytest.raises(InputError, match="think_s in seconds"):
        read(f"{HEADER},think_s\n0,9,1,a,\n5,9,1,a,3e9\n")


def test_overlapping_logs_share_no_sessions_but_consecutive_ones_do(read):
    assert read(TURNS, TURNS).sessions.count == 4
    later = read(TURNS, f"{HEADER},think_s\n20,400,1,a,7\n")
    assert (later.sessions.count, later.sessions.previous[-1]) == (2, 5)


def span(number, **attributes):
    usage = {"gen_ai.usage.input_tokens": 9, "gen_ai.usage.output_tokens": 1}
    start = f"2026-01-05T10:00:0{number}Z"
    return {"span_id": f"s{number}", "start_time": start, "attributes": usage | attributes}


def aiperf(number, session):
    start = 1_790_000_000 * NS + number * NS
    return {
        "metadata": {"request_start_ns": start, "x_correlation_id": session, "conversation_id": 1},
        "metrics": {f"{side}_sequence_length": {"value": 9} for side in ("input", "output")},
    }


def response(number, previous):
    usage = {"input_tokens": 9, "output_tokens": 1}
    named = {"id": f"r{number}", "previous_response_id": previous}
    return named | {"created_at": 1_790_000_000 + number, "usage": usage}


@pytest.mark.parametrize(
    ("records", "ids"),
    [
        ([span(n, **{"gen_ai.conversation.id": s}) for n, s in enumerate("aba")], [0, 1, 0]),
        ([span(n, **{"session.id": s}) for n, s in enumerate("aab")], [0, 0, 1]),
        ([span(n, **{"thread.id": 7}) for n in range(3)], None),
        ([aiperf(n, s) for n, s in enumerate("abb")], [0, 1, 1]),
        ([response(n, p) for n, p in enumerate([None, None, "r0", "r2"])], [0, -1, 0, 0]),
    ],
)
def test_each_writers_session_ids(read, records, ids):
    sessions = read(lines(*records)).sessions
    assert (sessions and sessions.id.tolist()) == ids


def test_sessions_of_the_public_formats(read, samples):
    assert read(samples / "bailian.jsonl").sessions.id.tolist()[:4] == [0, -1, -1, 0]
    assert read(samples / "burstgpt_8col.csv").sessions.id.tolist()[:2] == [0, -1]


def test_a_grown_prompt_repeats_the_last_and_a_shrunk_one_does_not(read, hits):
    turns = [("a", 160), ("b", 320), ("a", 330), ("a", 64), ("b", 400), ("a", 800), ("", 900)]
    trace = read(HEADER + "".join(f"\n{n},{size},1,{s}" for n, (s, size) in enumerate(turns)))
    assert hits(trace) == [0, 0, 160, 0, 320, 64, 0]
    again = read("".join(native_csv(trace)))
    for each in (trace, again):
        assert each.prefix_reuse == "session growth" and said(each, "are inferred")
    without = reshape(trace, Shape(prefix_hit_rate=0))
    for each in (without, read("".join(native_csv(without)))):
        assert (each.prefixes, each.prefix_reuse) == (None, "assumed")
        assert not said(each, "are inferred")


def test_sub_agents_grow_apart_and_logged_hits_come_first(read, hits):
    text = f"{HEADER},agent_id,%s\n0,320,1,a,,0\n1,32,1,a,x,0\n2,400,1,a,,16\n3,64,1,a,x,0\n"
    assert hits(read(text % "unknown")) == [0, 0, 320, 32]
    logged = read(text % "cached_tokens")
    assert (hits(logged), logged.prefix_reuse) == ([0, 0, 16, 0], "logged hits")


def test_unrelated_prompts_under_one_id_are_no_conversation(read):
    sizes = np.random.RandomState(0).randint(100, 9000, 200)
    trace = read(HEADER + "".join(f"\n{n},{size},1,user" for n, size in enumerate(sizes)))
    assert trace.prefix_reuse == "unknown" and said(trace, "do not look like conversations")


def request(t, ids, **more):
    return {"t": t, "in": 64 * len(ids) + 5, "out": 9, "hash_ids": ids, "api_time": 2} | more


def recorded(subagent_t=30, inner_t=0, **more):
    inner = [request(inner_t, [20, 21]), request(inner_t + 20, [20, 21, 22], think_time=18)]
    agent = {"type": "subagent", "t": subagent_t, "requests": inner} | more
    requests = [request(0, [1, 2, 3]), request(5, [1, 2, 3, 4], think_time=3), agent]
    requests.append(request(34, [1, 2, 9], think_time=27))
    scope = {"block_size": 64, "hash_id_scope": "local", "tool_tokens": 70, "system_tokens": 64}
    return {"id": "same", **scope, "requests": requests}


@pytest.mark.parametrize(
    "record",
    [recorded(30, 0, duration_ms=22_000), recorded(8, 0, duration_ms=22_000), recorded(7, 8)],
    ids=["stamped at its end", "at its start", "on the session's clock"],
)
def test_a_recorded_main_agent_waits_for_its_sub_agent(read, record):
    trace = read(lines(record))
    assert (trace.arrival_ns / NS).tolist() == [0, 5, 8, 28, 34]
    assert links(trace) == ([-1, 0, 1, 2, 3], [0, 3, 1, 18, 4])
    assert said(trace, "have no start times")


def test_recorded_sessions_share_only_their_tools(read, hits):
    one = lines(recorded(duration_ms=22_000))
    for trace in (read(one + one), read(one, json.dumps(json.loads(one), indent=1))):
        assert trace.sessions.id.tolist() == [0, 1] * 5
        assert hits(trace) == [0, 64, 192, 192, 0, 0, 128, 128, 128, 128]


def test_the_published_sessions(read, reference_data, same):
    path = reference_data / "sessions" / "claude_code.jsonl.gz"
    sessions = [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]
    each = [
        [r for e in s["requests"] for r in e.get("requests", [e]) if r["out"]] for s in sessions
    ]
    trace = read(path)
    assert (trace.sessions.count, trace.sessions.turns_without_pause) == (79, 0)
    assert trace.prompt_tokens.sum() == sum(r["in"] for requests in each for r in requests)
    local = sum(len({block for r in requests for block in r["hash_ids"]}) for requests in each)
    tools = sum(session["tool_tokens"] // 64 for session in sessions)
    assert local - trace.prefixes.ids.max() == pytest.approx(tools, rel=0.1)
    # A closed loop with the recorded latencies would send each turn when it was recorded.
    previous = trace.sessions.previous
    late = (trace.arrival_ns - trace.arrival_ns[previous] - trace.sessions.think_ns) / NS
    assert np.nanmax(np.abs(late - trace.e2e_ms[previous] / 1000)[previous >= 0]) < 1
    same(read("".join(native_csv(trace))), trace)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.sampled_from([1, 2, 11, 12, 112]), min_size=1, max_size=5)))
def test_lists_parse_the_same_whatever_came_before(lists):
    parser = IdLists()
    assert [[n for run in parser.parse(str(ids)[1:-1]) for n in run] for ids in lists] == lists


@pytest.mark.parametrize("spell", [int, "block{}".format, lambda n: 7 * n, lambda n: n + 2**62])
def test_long_lists_mean_the_same_whatever_their_ids(read, hits, spell):
    turns = [
        (5, "a", [*range(700)]),
        (0, "a", [*range(600)]),
        (7, "b", [*range(50), *range(900, 1400)]),
    ]
    rows = (
        {"arrival_s": time, "prompt_tokens": 16 * len(ids), "output_tokens": 1}
        | {"session_id": session, "hash_ids": list(map(spell, ids))}
        for time, session, ids in turns
    )
    assert hits(read(lines(*rows))) == [0, 16 * 600, 16 * 50]


def test_lists_and_ranges_in_one_log(read, hits):
    text = "tokens_per_hash,hash_ids,hash_ranges\n1,32,1,a,16,0 1,\n0,32,1,a,16,,0-1\n"
    assert hits(read(f"{HEADER},{text}2,48,1,a,16,,0-0 7-8\n3,16,1,a,16,0,")) == [0, 0, 16, 16]


@pytest.mark.parametrize("runs", ["5", "9-3", "0-99999999999", "a-b"])
def test_bad_hash_ranges_are_refused(read, runs):
    with pytest.raises(InputError, match=r"hash_ranges|limit"):
        read(f"{HEADER},tokens_per_hash,hash_ranges\n0,64,1,a,16,{runs}\n")


@pytest.mark.parametrize("ids", [["x"], [1.5], [-1], [10**30], [[1]]])
def test_recorded_hashes_must_be_numbers(read, ids):
    with pytest.raises(InputError, match="whole numbers"):
        read(lines({"block_size": 64, "requests": [request(0, ids)]}))
