"""List, reopen, compare and delete saved plans."""

from typing import Annotated

import typer

from planner.cli import console
from planner.cli.db import DbOption

app = typer.Typer(help=__doc__, no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="As `servecast plans list` shows it.")]


@app.command()
def delete(name: Name, db: DbOption = None) -> None:
    """Delete a saved plan."""
    from planner.store.store import open_store

    with open_store(db) as store:
        store.delete_plan(name)
    console.out.print(f"Deleted plan {name}.")
