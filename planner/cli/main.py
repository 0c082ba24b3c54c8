"""The `servecast` command, which joins the planner's commands and calibration's.

It sits above both, and nothing imports it. Commands import heavy dependencies when they run.
"""

import atexit
import gc
import io
import os
import sys
from typing import Annotated

import typer

from calibration import cli as calibrate
from planner import __version__
from planner.cli import compare, dashboard, db, plan, plans, replay, trace
from planner.cli.console import err
from planner.errors import InputError

INTERRUPTED = 130  # Typer's exit status after Ctrl-C

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(plan.plan)
app.command()(replay.replay)
app.command()(compare.compare)
app.command()(calibrate.validate)
app.command()(dashboard.dashboard)
app.add_typer(plans.app, name="plans")
app.add_typer(trace.app, name="trace")
app.add_typer(calibrate.app, name="calibrate")
app.add_typer(db.app, name="db")


@app.callback(invoke_without_command=True)
def root(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Size an LLM serving fleet from a request log and a latency objective."""
    if version:
        print(f"servecast {__version__}")
        raise typer.Exit


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:
        # Imports make most of the objects, and collecting among them is a fifth of a short run.
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
        # Its encoding may lack a × or a user's letters.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")
    try:
        app(arguments, prog_name="servecast")
    except SystemExit as stop:
        if stop.code == INTERRUPTED and arguments is None:
            # Everything is closed by now, but a compile may be left, which shutting down crashes.
            sys.stdout.flush()
            os._exit(INTERRUPTED)
        raise
    except InputError as error:
        err.print(f"error: {error}", style="red")
        sys.exit(2)
    except OSError as error:  # such as a name too long, or standard output on a full disk
        what = error.filename or "a file or standard output"
        reason = error.strerror or error
        err.print(f"error: Cannot use {what}: {reason}. Check the path and its disk.", style="red")
        sys.exit(2)
