"""The features of latent, sparse and recurrent kernels, for both the fit and its users."""

from typing import NamedTuple

import numpy as np

from planner.cost.kernels import Features, Size

TILE_HEADS = 64  # a kernel multiplies this many heads by a key in about the time of reading it


class Heads(NamedTuple):
    """An attention kernel's shape on one GPU."""

    heads: Size
    dim: Size  # the mean of the key and value widths that a head multiplies
    kv_elements: Size  # of each key and its value, as cached


def attention(shape: Heads, queries: Size = 0, keys: Size = 0) -> Features:
    """`keys` is summed over the queries."""
    return {
        "fixed": 1,
        "heads": shape.heads,
        "queries": queries,
        "query_elements": queries * shape.heads * shape.dim,
        "kv_elements": keys * shape.kv_elements,
        "products": keys * shape.heads * shape.dim,
        "wide_products": keys * np.maximum(shape.heads - TILE_HEADS, 0) * shape.dim,
    }


def indexer(
    width: Size, key_bytes: Size, queries: Size = 0, keys: Size = 0, longest: Size = 0
) -> Features:
    """Each query, of `width` elements over its heads, scores keys and picks the best.

    One block of threads picks for a query, so a decode waits for that with the `longest` context.
    """
    return {
        "index_fixed": 1,
        "choosing": 1,  # skipped while every key is kept
        "index_longest": longest,
        "index_queries": queries,
        "index_bytes": keys * key_bytes,
        "index_products": keys * width,
    }


def absorb(heads: Size, tokens: Size = 0) -> Features:
    """A latent decode multiplies each query into the cache's space, and its result back."""
    return {"fixed": 1, "query_heads": tokens * heads}


def scan_decode(state_bytes: Size, sequences: Size = 0) -> Features:
    return {"fixed": 1, "state_bytes": sequences * state_bytes}


def scan_prefill(state_elements: Size, tokens: Size = 0) -> Features:
    """A sequence's chunks run in turn, so a token takes some time however few the heads are."""
    return {"fixed": 1, "tokens": tokens, "state_elements": tokens * state_elements}


def hyper_connection(elements: Size, tokens: Size = 0) -> Features:
    """Mixing `elements` of residual streams into a sublayer's input, and its output into them."""
    return {"fixed": 1, "elements": tokens * elements}
