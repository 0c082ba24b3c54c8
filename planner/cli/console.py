"""Terminal output. Results go to standard output; progress and warnings to standard error."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from planner.report.escape import one_line, printable


class _PlainConsole(Console):
    """Text from users' files stays text: it is neither markup nor terminal codes."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


out = _PlainConsole(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = _PlainConsole(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

WARNINGS_SHOWN = 5

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of tables.")]


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        err.print(f"warning: {one_line(warning)}", style="yellow")


def warn_of_first(warnings: Sequence[str]) -> None:
    """Of a result's warnings, which are ranked. A line that counts one would spare nothing."""
    shown = warnings if len(warnings) <= WARNINGS_SHOWN + 1 else warnings[:WARNINGS_SHOWN]
    warn(shown)
    if rest := len(warnings) - len(shown):
        err.print(f"{rest} lesser warnings are in --json.", style="yellow")


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], text: int = 1) -> None:
    """Print columns under a header: the first `text` of them flush left, the rest flush right."""
    from rich.table import Table

    table = Table(box=None, pad_edge=False, header_style="bold", show_header=any(header))
    for index, title in enumerate(header):
        table.add_column(
            one_line(title), justify="left" if index < text else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*map(one_line, row))
    out.print(table, soft_wrap=False)


def print_facts(facts: Iterable[tuple[str, str]]) -> None:
    print_table(("", ""), facts, text=2)


@contextmanager
def progress(label: str) -> Iterator[Callable[[float], None]]:
    """Show a bar on a terminal; yield the function that sets it, from 0 to 1."""
    if not err.is_terminal:
        yield lambda _: None
        return
    from rich.progress import Progress, TextColumn

    columns = TextColumn("{task.description}", markup=False), *Progress.get_default_columns()[1:]
    with Progress(*columns, console=err, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(one_line(label), total=1.0)
        yield lambda done: bar.update(task, completed=done)
