"""Measure step times and fit profiles."""

import typer

from calibration.cli import endpoint, fit, run, serving, stored
from calibration.cli.serving import validate

__all__ = ["app", "validate"]

app = typer.Typer(help=__doc__, no_args_is_help=True)
app.command("run")(run.run)
app.command("endpoint")(endpoint.endpoint)
app.command("import")(fit.import_)
app.command("fit")(fit.fit)
app.command("refine")(serving.refine)
app.command("list")(stored.list_)
app.command("show")(stored.show)
app.command("use")(stored.use)
app.command("export")(stored.export)
app.command("delete")(stored.delete)
