"""The trace argument, and the flags that read and shape it."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from planner.trace.options import DateOrder, DecimalMark, ReadOptions, Shape, TimeUnit

if TYPE_CHECKING:
    from planner.trace.trace import Trace

Seed = Annotated[int, Option(metavar="N", help="Seed for whatever is drawn at random.")]


def _flag(metavar: str | None, text: str) -> Any:
    return Option(metavar=metavar, help=text, show_default=False)


@dataclass(frozen=True)
class TraceOptions:
    paths: Annotated[
        list[Path], Argument(metavar="TRACE...", help="Logs or metrics, or - for standard input.")
    ]
    columns: Annotated[
        str | None,
        _flag("FIELD=COLUMN,...", "Name columns: arrival=ts,prompt_tokens=in,output_tokens=out."),
    ] = None
    time_unit: Annotated[TimeUnit | None, _flag(None, "Unit of numeric times.")] = None
    time_zone: Annotated[str | None, _flag("ZONE", "Zone of dates that name none.")] = None
    date_order: Annotated[DateOrder | None, _flag(None, "How to read 01/02/2024.")] = None
    decimal: Annotated[DecimalMark | None, _flag(None, "The log's decimal mark.")] = None
    tokens_per_hash: Annotated[int | None, _flag("N", "Tokens in one entry of hash_ids.")] = None
    run: Annotated[int | None, _flag("N", "Which run of a benchmark file, from 0.")] = None
    only_model: Annotated[str | None, _flag("NAME", "Keep one model's requests.")] = None
    only_tenant: Annotated[str | None, _flag("NAME", "Keep one tenant's requests.")] = None
    rate: Annotated[
        float | None, _flag("PER_S", "Poisson arrivals at this rate, for a log without times.")
    ] = None
    jitter: Annotated[
        bool, Option("--jitter", help="Spread arrivals that coarse timestamps bunch.")
    ] = False
    window: Annotated[str | None, _flag("START:END", "Keep a stretch, such as 10m:20m.")] = None
    busiest: Annotated[
        str | None, _flag("DURATION", "Keep the stretch with the most requests, such as 10m.")
    ] = None
    prompt_scale: Annotated[float, _flag("K", "Multiply prompt lengths by K.")] = 1.0
    output_scale: Annotated[float, _flag("K", "Multiply output lengths by K.")] = 1.0
    copies: Annotated[int, _flag("N", "Grow the traffic to N shifted copies of itself.")] = 1
    rate_scale: Annotated[
        float, _flag("K", "Divide arrival times by K, or multiply sessions by it.")
    ] = 1.0
    shared_prefix: Annotated[
        int | None, _flag("TOKENS", "Assume that all prompts start with the same tokens.")
    ] = None
    prefix_hit_rate: Annotated[
        float | None, _flag("SHARE", "Assume that this share of each prompt, 0 to 1, is shared.")
    ] = None
    active_sessions: Annotated[
        int | None, _flag("N", "Replace the traffic by N of its sessions, kept active.")
    ] = None
    duration: Annotated[
        str | None, _flag("TIME", "For how long. Default: the trace's span, up to 30m.")
    ] = None
    ramp: Annotated[
        str | None, _flag("TIME", "They join over this long. Default: a fifth of --duration.")
    ] = None
    max_pause: Annotated[
        str | None, _flag("TIME", "Their longer pauses are cut to this. Default: 5m.")
    ] = None
    seed: Seed = 0

    def load(self, name: str = "The log") -> "Trace":
        """`name` is what messages call a log that has no path."""
        from planner.trace.read import read_trace
        from planner.trace.shape import reshape

        def values(kind: Any) -> dict[str, Any]:
            return {field.name: getattr(self, field.name) for field in fields(kind)}

        options, shape = ReadOptions(**values(ReadOptions)), Shape(**values(Shape))
        return reshape(read_trace(self.paths, options, name), shape)
