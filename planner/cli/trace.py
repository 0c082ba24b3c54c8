"""Inspect, convert, generate and fetch traces."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from planner.cli import console
from planner.cli.curve_options import CurveOptions
from planner.cli.fetch import fetch
from planner.cli.groups import with_groups
from planner.cli.session_options import SessionOptions
from planner.cli.trace_options import Seed, TraceOptions
from planner.errors import InputError
from planner.trace.options import parse_duration

if TYPE_CHECKING:
    from planner.trace.trace import Trace

app = typer.Typer(help=__doc__, no_args_is_help=True)

Out = Annotated[
    Path | None,
    Option("--out", "-o", help="A .csv, .csv.gz or .csv.zst file, else standard output."),
]
PLOT_WIDTH, PLOT_HEIGHT = 60, 6


@app.command()
@with_groups
def inspect(source: TraceOptions, as_json: console.JsonFlag = False) -> None:
    """Show what was understood of a log."""
    from planner.trace.summary import cache_hit_rates, rate_over_time, summarize

    trace = source.load()
    summary = summarize(trace)
    summary["lru_cache"] = cache_hit_rates(trace)
    console.warn(summary["warnings"])
    if as_json:
        console.print_json(summary)
        return
    console.print_facts(facts(summary))
    console.out.print()
    console.print_table(
        ("Tokens", *summary["prompt_length"], "total"),
        (
            (name, *(f"{n:,.0f}" for n in (*summary[f"{name}_length"].values(), total)))
            for name, total in (
                ("prompt", summary["prompt_tokens"]),
                ("output", summary["output_tokens"]),
            )
        ),
    )
    if summary["sessions"]:
        console.out.print()
        console.print_table(("Sessions", *summary["session_turns"]), _session_rows(summary))
    if cache := summary["lru_cache"]:
        console.out.print()
        console.print_table(("LRU cache, tokens", "Hit rate"), _cache_rows(cache))
        if cache["requests"] < len(trace):
            console.out.print(f"These are the hits of the first {cache['requests']:,} requests.")
    if trace.span_s:
        console.out.print("\nRequests per second", style="bold")
        for line in _plot(rate_over_time(trace, PLOT_WIDTH).tolist(), _duration(trace.span_s)):
            console.out.print(line)


def _session_rows(summary: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    for name, key in (
        ("turns", "session_turns"),
        ("pause, s", "think_s"),
        ("span, s", "session_span_s"),
    ):
        if summary[key]:
            yield name, *map(_rate, summary[key].values())


def _cache_rows(cache: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for size, rate in zip(cache["cache_tokens"], cache["hit_rate"], strict=True):
        yield f"{size:,}", f"{rate:.1%}"


def facts(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    rate, unit = summary["requests_per_s"], summary["time_unit"]
    times = {"date": "times as dates", "none": "no times"}.get(unit, f"times in {unit}")
    yield "Format", f"{summary['format']}, {times}"
    if summary["synthetic"]:
        yield "Origin", "synthetic: no real traffic went into it"
    elif summary.get("synthesized"):  # plans that were saved by release 1 lack the newer keys
        interval = summary.get("interval_s")
        record = f"counts for every {_duration(interval)}" if interval else "a record"
        yield "Origin", f"synthesized from {record} of real traffic"
    yield "Requests", f"{summary['requests']:,}"
    if summary.get("sessions"):
        yield "Sessions", f"{summary['sessions']:,}"
    for reason, count in summary["skipped"].items():
        yield "Skipped", f"{count:,} {reason}"
    yield "Span", _duration(summary["span_s"])
    if rate["mean"]:
        yield "Mean rate", f"{_rate(rate['mean'])} requests/s"
        if rate["peak"]:
            yield "Peak rate", f"{_rate(rate['peak'])} requests/s over {rate['peak_window_s']} s"
        yield "Burstiness", f"{summary['arrival_gap_cv']:.2f} (CV of the gaps; Poisson is 1)"
    if span := summary["tokens_per_hash"]:
        share = summary["reusable_prefix_tokens"] / summary["prompt_tokens"]
        notes = {"logged hits": ", from logged cache hits", "assumed": ", assumed"}
        notes["session growth"] = ", from sessions' growth"
        note = notes.get(summary["prefix_reuse"], "")
        yield "Reusable prefix", f"{share:.1%} of prompt tokens, in blocks of {span:,}{note}"
    else:
        yield "Reusable prefix", "unknown: the log has no hashes, cache hits or growing sessions"


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.4g} s"


def _plot(rates: Sequence[float], end: str) -> Iterator[str]:
    bars = "    ...:#" if console.out.options.ascii_only else " ▁▂▃▄▅▆▇█"
    top = max(rates)
    labels = {PLOT_HEIGHT - 1: _rate(top), 0: "0"}
    margin = len(_rate(top))
    for row in reversed(range(PLOT_HEIGHT)):
        eighths = (round(8 * (rate / top * PLOT_HEIGHT - row)) for rate in rates)
        line = "".join(bars[min(max(level, 0), 8)] for level in eighths)
        yield f"{labels.get(row, ''):>{margin}} |{line}".rstrip()
    yield f"{'':>{margin}}  0{end:>{len(rates) - 1}}"


@app.command()
@with_groups
def convert(source: TraceOptions, out: Out = None) -> None:
    """Write a log in the native format, without its prompts or other columns."""
    from planner.trace.summary import all_warnings

    trace = source.load()
    console.warn(all_warnings(trace))
    _write(trace, out, "synthesized requests" if trace.metered else "requests")


@app.command()
@with_groups
def generate(
    sessions: SessionOptions,
    shape: CurveOptions,
    preset: Annotated[
        str | None, Option(metavar="NAME", help="chat, code, rag or agent.", show_default="chat")
    ] = None,
    arrivals: Annotated[str, Option(metavar="KIND", help="poisson, bursty or daily.")] = "poisson",
    rate: Annotated[
        float | None, Option(metavar="PER_S", help="Mean requests per second.", show_default="10")
    ] = None,
    duration: Annotated[
        str | None, Option(metavar="TIME", help="Such as 90s or 1d. Default: 10m, or the curve's.")
    ] = None,
    seed: Seed = 0,
    out: Out = None,
) -> None:
    """Make a synthetic workload, or draw one from recorded sessions."""
    from planner.trace.generate import generate

    duration_s = parse_duration("10m" if duration is None else duration, "--duration")
    if curve := shape.load(None if duration is None else duration_s):
        if arrivals == "daily":
            raise InputError("--arrivals daily is a load curve too. Give only one.")
        console.warn(curve.warnings)
        duration_s = curve.duration_s
        rate = curve.mean_rate if rate is None and sessions.session_rate is None else rate
    if not sessions.given:
        rate = 10 if rate is None else rate
        trace = generate(preset or "chat", arrivals, rate, duration_s, seed, curve)
    elif arrivals == "poisson":
        trace = sessions.generate(preset, rate, duration_s, seed, curve)
    else:
        raise InputError("Sessions start at random, at a steady rate. Leave out --arrivals.")
    console.warn(trace.warnings)
    _write(trace, out, "synthetic requests" if trace.synthetic else "synthesized requests")


def _write(trace: "Trace", path: Path | None, what: str) -> None:
    from planner.trace.write import native_csv, write_trace

    if path is None or str(path) == "-":
        sys.stdout.buffer.writelines(text.encode() for text in native_csv(trace))
        sys.stdout.flush()
    else:
        write_trace(trace, path)
        console.err.print(f"Wrote {len(trace):,} {what} to {path}.")


app.command()(fetch)
