"""Manage the database."""

from typing import Annotated

import typer

from planner.cli.console import out

app = typer.Typer(help=__doc__, no_args_is_help=True)

DbOption = Annotated[
    str | None,
    typer.Option(
        "--db",
        metavar="URL",
        help="SQLAlchemy URL or SQLite file. Default: SERVECAST_DB, else the user's data folder.",
    ),
]


@app.command()
def upgrade(db: DbOption = None) -> None:
    """Create the database, or bring its schema up to date and keep its data."""
    from planner.store.store import open_store
    from planner.store.tables import REVISION

    with open_store(db) as store:
        before, name = store.database.upgrade(), store.database.name
    if before is None:
        out.print(f"Created {name} with schema {REVISION}.")
    elif before == REVISION:
        out.print(f"{name} is up to date, at schema {REVISION}.")
    else:
        out.print(f"Upgraded {name} from schema {before} to {REVISION}.")
