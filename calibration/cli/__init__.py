"""Measure step times and fit profiles."""

import typer

app = typer.Typer(help=__doc__, no_args_is_help=True)
