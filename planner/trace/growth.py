"""Prefixes inferred from the way each session's prompts grow."""

from dataclasses import replace

import numpy as np

from planner.trace.hits import MOST_HASHES
from planner.trace.trace import Ints, Prefixes, Trace, offsets_of, ranges
from planner.trace.turns import earlier_alike, roots

ENOUGH_TURNS = 50  # to tell conversations from unrelated prompts, half of which grow
LEAST_GROWING = 0.65
INFERRED = (
    "The log has sessions but no prefix hashes, so shared prefixes are inferred: a prompt that "
    "grew is taken to start with its session's last one. One that did not was compacted, and "
    "shares nothing, nor do different sessions. To replay without hits, give --prefix-hit-rate 0."
)


def with_growth(trace: Trace, agent: Ints) -> Trace:
    """Each agent of a session has a conversation of its own."""
    assert trace.sessions
    session, prompt = trace.sessions.id.astype(np.int64), trace.prompt_tokens
    before = np.where(session >= 0, earlier_alike(session * (agent.max() + 2) + agent), -1)
    grew = (before >= 0) & (prompt > prompt[before])
    later, growing = np.count_nonzero(before >= 0), np.count_nonzero(grew)
    if later >= ENOUGH_TURNS and growing < LEAST_GROWING * later:
        return trace.warn(
            f"Only {growing / later:.0%} of later turns have a longer prompt than the turn before, "
            "so these sessions do not look like conversations, and no shared prefix was inferred."
        )
    if not growing:
        return trace
    tokens = np.where(grew, prompt[before], 0).astype(np.int64)
    tokens[before[grew]] = prompt[before[grew]]
    span = 16
    while tokens.sum() / span > MOST_HASHES:  # coarser blocks keep a long trace in memory
        span *= 2
    counts, first = tokens // span, roots(np.where(grew, before, -1))
    longest = np.zeros(len(trace), np.int64)
    np.maximum.at(longest, first, counts)
    prefixes = Prefixes(offsets_of(counts), ranges(offsets_of(longest)[first], counts), span)
    return replace(trace, prefixes=prefixes, prefix_source="session growth").warn(INFERRED)
