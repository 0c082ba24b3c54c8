"""`calibrate list`, `show`, `export` and `delete`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from calibration.cli import display
from planner.cli.console import JsonFlag, out, print_json, warn
from planner.cli.db import DbOption
from planner.errors import InputError
from planner.files import replacing

Name = Annotated[str, Argument(help="A profile's name or a run's number, from `calibrate list`.")]


def list_(db: DbOption = None, as_json: JsonFlag = False) -> None:
    """List the stored runs and profiles."""
    from planner.catalog.gpus import GPUS
    from planner.store.store import open_store

    with open_store(db) as store:
        counts = store.sample_counts()
        runs = [display.run_facts(run, counts.get(run.id, 0)) for run in store.runs()]
        profiles = [
            display.profile_facts(saved.profile(), saved.run_id) for saved in store.list_profiles()
        ]
    if as_json:
        print_json({"runs": runs, "profiles": profiles})
        return
    if runs or profiles:
        display.print_lists(runs, profiles)
    else:
        out.print("Nothing is stored. Start with `servecast calibrate run` or `calibrate import`.")
    out.print(f"\nBundled profiles: {', '.join(GPUS)}.")


def show(name: Name, db: DbOption = None, as_json: JsonFlag = False) -> None:
    """Show a profile beside the composed one, or a run with its self-checks."""
    from planner.store.store import open_store

    with open_store(db) as store:
        if name.isdecimal():
            facts, print_facts = (
                display.describe_run(store, store.run(int(name))),
                display.print_run,
            )
        else:
            profile = store.load_profile(name)
            run_id = next((saved.run_id for saved in store.list_profiles(name=name)), None)
            facts = display.describe(store, profile, store.run(run_id) if run_id else None)
            print_facts = display.print_profile
    if as_json:
        print_json(facts)
    else:
        print_facts(facts)
        warn(facts["warnings"])
        if withheld := facts.get("withheld"):
            warn([f"It is not the default. {withheld['reason']}"])


def use(
    name: Annotated[str, Argument(help="A profile's name, from `calibrate list`.")],
    db: DbOption = None,
) -> None:
    """Make a stored profile the default for its deployment, even if it seems the worse."""
    from planner.cost.profile import as_default
    from planner.store.store import open_store

    with open_store(db) as store:
        profile = store.load_profile(name)
        if not (saved := store.list_profiles(name=name)):
            raise InputError(f"{name} is bundled. Give `--profile bundled` to plan with it.")
        run = store.run(saved[0].run_id) if saved[0].run_id else None
        store.save_profile(as_default(profile), run)
    out.print(f"{name} is now the default for {profile.target or 'any model'} on {profile.gpu}.")


def export(
    name: Name,
    to: Annotated[Path | None, Option("--out", help="Default: standard output.")] = None,
    db: DbOption = None,
) -> None:
    """Write a profile as JSON, which `calibrate import` reads, or a run's samples as CSV."""
    from planner.store.store import open_store

    with open_store(db) as store:
        if name.isdecimal():
            run = store.run(int(name))
            samples = store.kernels(run) if run.kind == "kernels" else store.steps(run)
            text = samples.to_csv(index=False)
        else:
            text = store.load_profile(name).to_json()
    if to:
        with replacing(to) as draft:
            draft.write_text(text, encoding="utf-8")
    else:
        print(text, end="")


def delete(name: Name, db: DbOption = None) -> None:
    """Delete a profile, so that plans stop using it, or a run with its samples."""
    from planner.store.store import open_store

    with open_store(db) as store:
        if name.isdecimal():
            store.delete_run(int(name))
            out.print(f"Deleted run {name}. Any profile fitted to it stays.")
        else:
            store.delete_profile(name)
            out.print(f"Deleted the profile {name}.")
