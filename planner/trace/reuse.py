"""The most prefix reuse that is plausible, for a log that gives only its prompts' lengths.

A prompt may resend a conversation and add one turn, or begin with a system prompt that is nearly
as long as the shortest prompts. Whichever spares more is taken.
"""

from dataclasses import replace

import numpy as np

from planner.trace.shape import common_text
from planner.trace.trace import Ints, Trace

TURN_TOKENS = 1024  # the most that a turn is taken to add
OWN_TOKENS = 256  # what the shortest prompts are taken to add to a system prompt
SHORTEST = 5  # the percentile that stands for them; the very shortest may be a health check
SAMPLED = 100_000


def reusable_share(trace: Trace) -> float:
    """Of all tokens, in and out."""
    rows = slice(None, None, 1 + len(trace) // SAMPLED)
    prompts = trace.prompt_tokens[rows].astype(np.int64)
    shared = _shared_tokens(prompts)
    hits = shared.sum() - shared.max()  # some request has to compute them first
    return float(hits / (prompts.sum() + trace.output_tokens[rows].sum(dtype=np.int64)))


def with_most_reuse(trace: Trace) -> Trace:
    shared = _shared_tokens(trace.prompt_tokens.astype(np.int64))
    return replace(trace, prefixes=common_text(trace, shared), prefix_source="assumed")


def _shared_tokens(prompts: Ints) -> Ints:
    system = int(np.percentile(prompts, SHORTEST)) - OWN_TOKENS
    shared: Ints = np.maximum(prompts - TURN_TOKENS, np.minimum(prompts - OWN_TOKENS, system))
    return shared.clip(0)
