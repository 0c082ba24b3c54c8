"""Altair charts of what a prefix cache hits, and of the GPUs that follow from it."""

from collections.abc import Mapping
from typing import Any

import altair as alt

from planner.report.charts import panel
from planner.report.theme import COLOURS, GUIDE
from planner.sizing.results.agents import CacheSearch

_HITS = alt.Axis(format="%", tickCount=5)


def gpus_against_hits(caching: CacheSearch) -> Any:
    scale = alt.Scale(zero=False, padding=14)
    x = alt.X("prefix_hit_rate:Q", title="Prompt tokens that are hits", axis=_HITS, scale=scale)
    return _gpus(caching, "GPUs against hit rate", x, joined=False)


def gpus_against_host_memory(caching: CacheSearch) -> Any:
    sizes = sorted({option["host_gib_per_node"] for option in caching["options"]})
    axis, scale = alt.Axis(values=sizes, format=",.0f"), alt.Scale(nice=False, padding=14)
    x = alt.X("host_gib_per_node:Q", title="GiB for KV in each node", axis=axis, scale=scale)
    return _gpus(caching, "GPUs against host memory", x, joined=True)


def _gpus(caching: CacheSearch, title: str, x: Any, joined: bool) -> Any:
    """Shapes tell apart the routers that need the same GPUs."""
    rows = [option for option in caching["options"] if option["gpus"]]
    routers = alt.Scale(domain=list(dict.fromkeys(option["router"] for option in rows)))
    top = 1.15 * max(option["gpus"] or 0 for option in rows)
    axis, scale = alt.Axis(format="d", tickMinStep=1), alt.Scale(domain=[0, top], nice=False)
    base = panel(rows, title).encode(x, alt.Y("gpus:Q", title="GPUs", axis=axis, scale=scale))
    legend = alt.Legend(orient="bottom", columns=2, columnPadding=24, title=None)
    points = base.mark_point(size=70, strokeWidth=2, opacity=1).encode(
        alt.Color("router:N", scale=routers, legend=legend),
        alt.Shape("router:N", scale=routers, legend=legend),
        tooltip=[
            alt.Tooltip("router:N"),
            alt.Tooltip("gpus:Q", title="GPUs"),
            alt.Tooltip("host_gib_per_node:Q", title="GiB a node", format=",.0f"),
            alt.Tooltip("prefix_hit_rate:Q", title="hits", format=".1%"),
        ],
    )
    ring = base.mark_point(size=380, color=GUIDE).transform_filter("datum.recommended")
    if not joined:
        return ring + points
    lines = base.mark_line(strokeWidth=1).encode(alt.Color("router:N", scale=routers, legend=None))
    return (lines + ring + points).resolve_scale(color="independent", shape="independent")


def hits_against_size(cache: Mapping[str, Any]) -> Any:
    """`cache` is the `lru_cache` of `trace inspect --json`."""
    sizes = cache["cache_tokens"]
    rows = [{"tokens": n, "hits": hits} for n, hits in zip(sizes, cache["hit_rate"], strict=True)]
    axis = alt.Axis(values=sizes, format=".2s", labelOverlap="greedy")
    return (
        panel(rows, "Hit rate of one cache of each size")
        .mark_line(color=COLOURS[0], point=alt.OverlayMarkDef(size=18, color=COLOURS[0]))
        .encode(
            alt.X("tokens:Q", title="Tokens", axis=axis, scale=alt.Scale(type="log", nice=False)),
            alt.Y("hits:Q", title="Prompt tokens", axis=_HITS, scale=alt.Scale(domain=[0, 1])),
        )
    )
