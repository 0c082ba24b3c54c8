"""Oversized or damaged input ends in a message, and what a log keeps private stays so."""

import gzip
import json
import pickle
import random

import pytest

from planner.errors import InputError

HEADER = "arrival_s,prompt_tokens,output_tokens\n"
PROMPT, KEY = "my secret plan", "sk-abc123DEF456ghi789"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: HEADER + "0,100000001,1", "line 2 is over the limit of 100,000,000"),
        (lambda: HEADER + f"0,1,{10**30}", "line 2 is over the limit"),
        (lambda: HEADER + "0,1,1\n0,1,1\n1e30,1,1", "line 4 is over a century"),
        (lambda: HEADER + "0" * 17 * 2**20, "line is over the limit of 16 MiB"),
        (lambda: "c," * 200_000 + HEADER + "0,1,1", "200,003 columns, over the limit of 10,000"),
        (lambda: HEADER + "x\n" * 100_001, "Over 100,000 lines"),
        (lambda: '{"a": ' + "[" * 200_000, "nested too deeply"),
        (lambda: gzip.compress(b'{"a": 1}') + gzip.compress(b" " * 2**23) * 999, "expands over"),
    ],
)
def test_limits(read, make, message):
    with pytest.raises(InputError, match=message):
        read(make())


@pytest.mark.parametrize(
    ("limit", "message"), [("trace.MAX_REQUESTS", "2 requests"), ("source.MAX_BYTES", "The log is")]
)
def test_size_limits(read, monkeypatch, limit, message):
    monkeypatch.setattr(f"planner.trace.{limit}", 2)
    with pytest.raises(InputError, match=message):
        read(HEADER + "0,1,1\n" * 3)


def test_damaged_samples_give_a_sound_trace_or_a_message(read, samples):
    chance, sound = random.Random(0), 0
    junk = [b"", b'"', b",", b"\n", b"-", b"[", b"{}", b"null", b"1e99", b"9" * 30, b"\xff", b"."]
    for path in sorted(samples.iterdir()) * 12:
        data = bytearray(path.read_bytes())
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(data))
            data[at : at + chance.choice([0, 1, 5])] = chance.choice(junk)
        try:
            trace = read(bytes(data))
        except InputError:
            continue
        sound += 1
        assert trace.arrival_ns[0] >= 0 and sorted(trace.arrival_ns) == list(trace.arrival_ns)
        assert min(trace.prompt_tokens.min(), trace.output_tokens.min()) >= 1
    assert sound > 50


@pytest.mark.parametrize(
    "text",
    [
        f"arrival_s,prompt_tokens,output_tokens,prompt,api_key\n0,1,1,{PROMPT},{KEY}\n"
        f"{KEY},{PROMPT},1,x,y\n{PROMPT},{KEY}",
        f"{PROMPT},{KEY}\n{PROMPT},{KEY}",
        f"0,{PROMPT},{KEY}\n1,{PROMPT},{KEY}",
        json.dumps({"messages": [PROMPT], KEY: 1}),
        json.dumps({"arrival_s": 0, "prompt_tokens": 1, "output_tokens": 1, "error": PROMPT}),
        f'{{\n"prompt": "{PROMPT}" {KEY}, "more": "of the same"\n}}',
    ],
)
def test_prompts_and_keys_are_neither_kept_nor_shown(read, text):
    try:
        everything = pickle.dumps(read(text))
    except InputError as error:
        everything = str(error).encode()
    assert b"secret" not in everything and b"abc123" not in everything


def test_keys_used_as_tenants_are_replaced(read):
    text = f"arrival_s,prompt_tokens,output_tokens,api_key\n0,1,1,{KEY}\n1,1,1,b\n2,1,1,{KEY}"
    first, second, third = read(text, columns="tenant=api_key").tenant
    assert first == third != second
    assert "abc123" not in first
