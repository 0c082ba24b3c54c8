"""The prefix hashes in logs' columns, as a trace's `Prefixes`."""

from dataclasses import replace

import numpy as np

from planner.errors import InputError
from planner.trace.arrays import Text, blanks, coalesce, filled, to_arrow
from planner.trace.growth import INFERRED
from planner.trace.hashes import blocks_in, chained, infer_span, split_ids
from planner.trace.log import Log, any_says, kept_labels
from planner.trace.runs import lists_as_runs, split_runs
from planner.trace.trace import Ints, Trace, offsets_of, ranges


def sorted_with_hashes(
    trace: Trace, order: Ints | None, logs: list[Log], span: int | None, apart: bool
) -> Trace:
    """The trace of the logs' kept rows, in this order. With `apart`, logs share no ids."""
    if not any(log.labels.keys() & {"hash_ids", "hash_ranges"} for log in logs):
        return trace if order is None else trace.take(order)
    source = np.repeat(np.arange(len(logs)), [log.table.keep.sum() for log in logs])
    lists, runs = kept_labels(logs, "hash_ids"), kept_labels(logs, "hash_ranges")
    if (filled(lists) & filled(runs)).any():
        raise InputError("A request has both hash_ids and hash_ranges. Keep one of them.")
    if trace.sessions and (converted := lists_as_runs(lists, trace.sessions.id)) is not None:
        lists, runs = blanks(len(trace)), coalesce(converted, runs)
    if order is not None and not filled(lists).any():  # runs are far cheaper to sort than ids
        trace, source, runs = trace.take(order), source[order], runs.take(to_arrow(order))
        order = None
    counts, codes = _ids(lists, runs, source if apart else np.zeros_like(source))
    if len(codes):
        trace = _with_prefixes(trace, logs, source, counts, codes, span)
    return trace if order is None else trace.take(order)


def _ids(lists: Text, runs: Text, scopes: Ints) -> tuple[Ints, Ints]:
    """How many ids each request has, and a number for each. Scopes share no ids."""
    listed, codes = split_ids(lists)
    if scopes.any():
        codes += np.repeat(scopes, listed) * (codes.max(initial=0) + 1)
    if not filled(runs).any():
        return listed, codes
    in_runs, numbers = split_runs(runs, scopes)
    if not len(codes):
        return in_runs, numbers
    joined = np.empty(len(codes) + len(numbers), np.int64)
    from_lists = np.repeat(listed > 0, listed + in_runs)
    joined[from_lists], joined[~from_lists] = codes, numbers + codes.max() + 1
    return listed + in_runs, joined


def _with_prefixes(
    trace: Trace, logs: list[Log], source: Ints, counts: Ints, codes: Ints, span: int | None
) -> Trace:
    if not span:
        spans = {
            log.tokens_per_hash
            or infer_span(counts[rows], trace.prompt_tokens[rows], log.format.tokens_per_hash)
            for index, log in enumerate(logs)
            if counts[rows := source == index].any()
        }
        if len(spans) > 1:
            raise InputError("The logs hash blocks of different sizes. Read them one at a time.")
        span = spans.pop()
        usual = logs[0].format.tokens_per_hash
        if usual and (counts != blocks_in(trace.prompt_tokens, usual))[counts > 0].any():
            trace = trace.warn(
                f"hash_ids do not cover each prompt in blocks of {usual} tokens, as {trace.format} "
                f"logs do; {span} was used. Check --tokens-per-hash and --time-unit."
            )
    fitting = np.minimum(counts, blocks_in(trace.prompt_tokens, span))
    if excess := np.count_nonzero(fitting < counts):
        codes = codes[ranges(offsets_of(counts)[:-1], fitting)]
        trace = trace.warn(
            f"{excess:,} requests have more hash_ids than fit their prompt at {span} tokens each; "
            "the rest were ignored. Check --tokens-per-hash."
        )
    for basis in ("logged hits", "session growth", "assumed"):
        if any_says(logs, "prefix_source", basis):
            trace = replace(trace, prefix_source=basis)
    if trace.prefix_source == "session growth":
        trace = trace.warn(INFERRED)
    return replace(trace, prefixes=chained(fitting, codes, span))
