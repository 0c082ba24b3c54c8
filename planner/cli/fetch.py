"""`servecast trace fetch`: a public trace, or the metrics in a Prometheus."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from planner.cli import console
from planner.cli.groups import with_groups
from planner.deployment import flag
from planner.errors import InputError
from planner.files import decode

METRICS_FILE = "metrics.jsonl.gz"


@dataclass(frozen=True)
class QueryOptions:
    start: Annotated[
        str | None, Option(metavar="TIME", help="A time ago, or a date with its zone. Default: 1h.")
    ] = None
    end: Annotated[str | None, Option(metavar="TIME", help="The same. Default: now.")] = None
    step: Annotated[
        str | None, Option(metavar="TIME", help="Longer intervals than a scrape, for a long range.")
    ] = None
    match: Annotated[
        list[str] | None, Option(metavar="LABEL=VALUE", help="Keep only these servers. Repeatable.")
    ] = None
    timeout: Annotated[
        str | None, Option(metavar="TIME", help="For each page of the range. Default: 60s.")
    ] = None
    token_file: Annotated[
        Path | None,
        Option(metavar="FILE", help="Holds a bearer token; or set SERVECAST_PROMETHEUS_TOKEN."),
    ] = None


@with_groups
def fetch(
    query: QueryOptions,
    name: Annotated[
        str | None, Argument(help="A public trace, or a Prometheus URL. Leave out to list names.")
    ] = None,
    out: Annotated[Path | None, Option("--out", "-o", help="File or folder to write.")] = None,
    mirror: Annotated[
        str | None, Option(metavar="URL", help="A folder that serves the publisher's files.")
    ] = None,
) -> None:
    """Download a public trace, or save what a Prometheus has of vLLM's or SGLang's metrics."""
    from planner.trace.fetch import PUBLIC, fetch

    if name and ":" in name:
        if mirror:
            raise InputError("--mirror is for a public trace, not for Prometheus. Leave it out.")
        _fetch_metrics(name, query, out or Path())
    elif given := [option for option, value in vars(query).items() if value is not None]:
        raise InputError(f"{flag(given[0])} needs the URL of a Prometheus, with its http://.")
    elif name is None:
        rows = ((known, trace.licence, trace.credit) for known, trace in PUBLIC.items())
        console.print_table(("Name", "Licence", "From"), rows, text=3)
    else:
        with console.progress(name) as advance:
            path = fetch(name, out, mirror, advance)
        trace = PUBLIC[name]
        facts = ("Saved", str(path)), ("Licence", trace.licence), ("From", trace.credit)
        console.print_facts(facts)


def _fetch_metrics(url: str, options: QueryOptions, out: Path) -> None:
    from planner.trace.prometheus.client import TOKEN_VARIABLE, Query, fetch_metrics

    asked = {name: value for name, value in vars(options).items() if value is not None}
    token = os.environ.get(TOKEN_VARIABLE, "")
    if file := asked.pop("token_file", None):
        try:
            token = decode(file.read_bytes())
        except OSError as error:  # its name is left out: it may be the token, given by mistake
            raise InputError(f"Cannot read the --token-file: {error.strerror}.") from None
    if str(out) == "-":
        raise InputError("Give --out a file: nothing is written until the whole range has come.")
    path = out / METRICS_FILE if out.is_dir() else out
    with console.progress("Querying") as advance:
        intervals, notes = fetch_metrics(url, Query(**asked), path, token, advance)
    console.warn(notes)
    console.print_facts(
        (
            ("Saved", str(path)),
            ("Intervals", f"{len(intervals.requests):,} of {intervals.step_s:g} s"),
            ("Requests", f"{intervals.requests.sum():,.0f}"),
        )
    )
