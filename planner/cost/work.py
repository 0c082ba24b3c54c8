"""A step's work, its padding and its price, defined once.

The harness, the fits and the compiled simulator all call these, so they are plain arithmetic that
needs neither NumPy nor Numba.
"""

from typing import Any, NamedTuple, TypeAlias

Number: TypeAlias = Any  # or an array of them, one for each of many steps

LARGEST_GRAPH = 512


class Work(NamedTuple):
    """What a step computes, summed over its requests."""

    tokens: Number
    sequences: Number
    prefills: Number  # requests that compute several tokens, other than by verifying drafts
    sampled: Number  # rows of logits: one for each request, and one for each draft
    kv_tokens: Number  # computed earlier, and read now
    pairs: Number  # of a query and a key, in requests that compute several tokens
    window_kv_tokens: Number  # the same two, within a sliding window
    window_pairs: Number


class Rates(NamedTuple):
    """The time that a unit of each kind of work takes."""

    sequence: float
    kv_token: float
    pair: float
    prefill: float
    window_kv_token: float
    window_pair: float
    host: float
    host_sequence: float
    launch: float
    graphed_tokens: float  # a count, not a time


NO_WORK = Work(0, 0, 0, 0, 0, 0.0, 0, 0.0)


def request_work(tokens: int, context: int, window: int, drafts: int) -> Work:
    """One request that computes `tokens` after `context` earlier ones. The last are `drafts`."""
    pairs = window_pairs = 0.0
    if tokens > 1:
        pairs = tokens * (context + tokens / 2)
        filling = max(0, min(tokens, window - context))
        window_pairs = filling * (context + filling / 2) + (tokens - filling) * window
    prefills = 1 if tokens - drafts > 1 else 0
    return Work(tokens, 1, prefills, 1 + drafts, context, pairs, min(context, window), window_pairs)


def add(a: Work, b: Work) -> Work:
    return Work(
        a.tokens + b.tokens,
        a.sequences + b.sequences,
        a.prefills + b.prefills,
        a.sampled + b.sampled,
        a.kv_tokens + b.kv_tokens,
        a.pairs + b.pairs,
        a.window_kv_tokens + b.window_kv_tokens,
        a.window_pairs + b.window_pairs,
    )


def largest_graph(max_num_seqs: int, max_num_batched_tokens: int, drafts: int = 0) -> int:
    """The most tokens for which vLLM captures a CUDA graph."""
    return min(2 * max_num_seqs * (1 + drafts), LARGEST_GRAPH, max_num_batched_tokens)


def padded(tokens: int, largest: int) -> int:
    """The size of the CUDA graph that runs so many tokens; their own number if none does."""
    multiple = 1 if tokens <= 2 else 4 if tokens <= 4 else 8 if tokens <= 256 else 16
    graph = -(-tokens // multiple) * multiple
    return graph if graph <= largest else tokens


def gpu_time(curve: Number, rates: Rates, work: Work) -> Number:
    """`curve` is the part that depends only on the padded number of tokens."""
    has_prefill = work.prefills > 0  # multiplied, so that arrays work too
    return (
        curve
        + rates.sequence * work.sampled
        + rates.kv_token * work.kv_tokens
        + rates.pair * work.pairs
        + rates.prefill * has_prefill
        + rates.window_kv_token * work.window_kv_tokens
        + rates.window_pair * work.window_pairs
    )


def host_time(rates: Rates, work: Work) -> Number:
    return rates.host + rates.host_sequence * work.sequences


def launch_time(rates: Rates, work: Work) -> Number:
    """Outside a CUDA graph the host starts each kernel, and the GPU cannot get ahead of it."""
    return rates.launch * (work.prefills > 0) * (work.tokens > rates.graphed_tokens)
