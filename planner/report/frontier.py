"""Cost per million tokens against speed per user, as a chart and as rows."""

from collections.abc import Sequence
from typing import Any

import altair as alt

from planner.report import findings
from planner.report.charts import WIDE, Datum, panel
from planner.report.rivals import family
from planner.report.theme import GUIDE, MANY_COLOURS
from planner.report.wording import count, ms, verdict
from planner.sizing.frontier import Frontier, FrontierPoint, efficient

HEADER = ("Fleet", "Tokens/s for a user", "Per million tokens", "A month", "TTFT p99", "SLO")
METHOD = (
    "Each point is a replay of this traffic on one fleet that keeps up with it. More replicas make "
    "smaller batches, which are faster for each user and dearer for each token. Speed is one over "
    "mean TPOT, and tokens are counted in and out. Step costs are central, margins are left out, "
    "and the scheduler's limits are the engine's own unless they are set, so a plan may differ."
)


def several_gpus(found: Frontier) -> bool:
    return len({point["fleet"]["gpu_label"] for point in found["points"]}) > 1


def layout(point: FrontierPoint, found: Frontier) -> str:
    return family(point["fleet"], [each["fleet"] for each in found["points"]])


def name(point: FrontierPoint, found: Frontier) -> str:
    fleet = point["fleet"]
    peers = [each["fleet"] for each in found["points"] if each["fleet"]["gpu"] == fleet["gpu"]]
    return f"{findings.size(fleet)} ({count(fleet['replicas'], 'replica')}, {family(fleet, peers)})"


def meeting(found: Frontier) -> list[FrontierPoint]:
    """The choices that are worth making: within the SLO, and beaten by no other that is."""
    return efficient([point for point in found["points"] if point["fleet"]["met"]])


def headline(found: Frontier) -> str:
    if not (best := meeting(found)):
        return "None of these fleets meets the SLO."
    return " ".join(
        f"The {word} within the SLO is {name(point, found)}, at "
        f"{findings.money(point['cost_per_million_tokens'])} per million tokens and "
        f"{point['tokens_per_s_per_user']:,.0f} tokens a second for each user."
        for word, point in zip(
            ("cheapest", "fastest drawn"), (best[0], *best[1:][-1:]), strict=False
        )
    )


def rows(points: Sequence[FrontierPoint], found: Frontier) -> list[tuple[str, ...]]:
    return [
        (
            name(point, found),
            f"{point['tokens_per_s_per_user']:,.0f}",
            findings.money(point["cost_per_million_tokens"]),
            findings.money(point["fleet"]["cost_per_month"]),
            ms(point["fleet"]["predicted"]["ttft_ms"]["p99"]),
            verdict(point["fleet"]["met"]),
        )
        for point in points
    ]


def chart(found: Frontier, by_gpu: bool) -> Any:
    """A GPU's curve joins the best of its layouts, and its other points are faint."""
    curves: dict[str, list[FrontierPoint]] = {}
    for point in found["points"]:
        label = point["fleet"]["gpu_label"] if by_gpu else layout(point, found)
        curves.setdefault(label, []).append(point)
    data: list[Datum] = []
    for label, points in curves.items():
        joined = {id(point) for point in (efficient(points) if by_gpu else points)}
        data += [
            {
                "curve": label,
                "speed": point["tokens_per_s_per_user"],
                "cost": point["cost_per_million_tokens"],
                "fleet": name(point, found),
                "verdict": "meets the SLO" if point["fleet"]["met"] else "misses it",
                "joined": id(point) in joined,
            }
            for point in points
        ]
    colours = alt.Scale(domain=list(curves), range=list(MANY_COLOURS))
    legend: dict[str, Any] = {"orient": "bottom", "title": None}
    ticks = [step * 10.0**power for power in range(-4, 5) for step in (1, 2, 5)]
    base = panel(data, "", WIDE, 320).encode(
        alt.X("speed:Q", title="Tokens a second for each user", axis=alt.Axis(tickCount=8)),
        alt.Y(
            "cost:Q",
            title="Cost per million tokens",
            scale=alt.Scale(type="log", nice=False, padding=14),
            axis=alt.Axis(format="$,.4~f", values=ticks),
        ),
        alt.Color("curve:N", scale=colours, legend=alt.Legend(**legend, columns=2)),
    )
    shapes = alt.Scale(domain=["meets the SLO", "misses it"], range=["circle", "cross"])
    marks = base.mark_point(filled=True, size=70).encode(
        alt.Shape(
            "verdict:N",
            scale=shapes,
            legend=alt.Legend(**legend, columns=1, symbolFillColor=GUIDE, symbolStrokeWidth=0),
        ),
        opacity=alt.condition("datum.joined", alt.value(1), alt.value(0.3)),
        tooltip=[
            alt.Tooltip("fleet:N", title="Fleet"),
            alt.Tooltip("speed:Q", title="Tokens a second", format=",.0f"),
            alt.Tooltip("cost:Q", title="Per million tokens", format="$,.3f"),
        ],
    )
    line = base.mark_line(strokeWidth=2).encode(alt.Order("cost:Q"))
    return line.transform_filter("datum.joined") + marks
