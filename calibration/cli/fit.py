"""`calibrate import` and `calibrate fit`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from planner.cli.console import JsonFlag, out, print_json, warn
from planner.cli.db import DbOption
from planner.errors import InputError
from planner.files import replacing

if TYPE_CHECKING:
    from calibration.steps.profile import Calibration
    from planner.cost.profile import Profile
    from planner.store.store import Store
    from planner.store.tables import Run

PlotOption = Annotated[
    Path | None, Option(help="Draw the held-out residuals to a .png, .svg or .html file.")
]


def import_(
    path: Annotated[
        Path,
        Argument(help="The harness's .jsonl, steps as .csv, a profile's .json, or a folder."),
    ],
    gpu: Annotated[str | None, Option(help="The GPU, if the files do not name it.")] = None,
    model: Annotated[str | None, Option(help="The model of a CSV file; any name.")] = None,
    tp: Annotated[int | None, Option("--tp", "--tensor-parallel-size", help="Its TP.")] = None,
    engine: Annotated[str | None, Option(help="Its engine, such as 'vLLM 0.20.1'.")] = None,
    quantization: Annotated[str | None, Option(help="Its weights' precision.")] = None,
    kv_cache_dtype: Annotated[str | None, Option(help="Its KV cache's precision.")] = None,
    max_num_seqs: Annotated[
        int | None, Option(help="Its engine's limit, which decides what batches vLLM padded.")
    ] = None,
    data_parallel_size: Annotated[
        int | None, Option(help="Its ranks, with expert parallelism, if the steps are one rank's.")
    ] = None,
    db: DbOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Load measurements or a profile into the database. Importing twice adds nothing."""
    from calibration.importers import import_path
    from calibration.steps.importers import Labels
    from planner.store.store import open_store

    labels = Labels(
        gpu, model, tp, engine, quantization, kv_cache_dtype, max_num_seqs, data_parallel_size
    )
    with open_store(db) as store:
        imported = import_path(store, path, labels)
    warn(imported.problems)
    if as_json:
        runs = [run.id for run in imported.runs]
        found = {"added": imported.added, "runs": runs, "profile": imported.profile}
        print_json(found | {"unused": list(imported.unused), "warnings": list(imported.problems)})
    elif imported.profile:
        from calibration.cli.display import print_summary, shown_db
        from calibration.steps.summary import summarize

        out.print(f"Stored the profile {imported.profile}.")
        with open_store(db) as store:
            print_summary(summarize(store.load_profile(imported.profile), db=shown_db(db)))
    else:
        numbers = ", ".join(str(run.id) for run in imported.runs)
        named = f"run {numbers}" if len(imported.runs) == 1 else f"runs {numbers}"
        known = "" if imported.added else " The database held them all."
        out.print(f"Added {imported.added:,} samples to {named}.{known}")
        if imported.unused:
            out.print(f"No step cost is composed from {', '.join(imported.unused)}: not imported.")
        out.print("Next: servecast calibrate fit")


def fit(
    path: Annotated[
        Path | None,
        Argument(help="Import this first: the harness's file, or the folder of `make gpu-check`."),
    ] = None,
    run: Annotated[int | None, Option(help="The run's number, from `calibrate list`.")] = None,
    gpu: Annotated[str | None, Option(help="Take the latest run on this GPU.")] = None,
    model: Annotated[str | None, Option(help="Take the latest run of this model.")] = None,
    tp: Annotated[
        int | None, Option("--tp", "--tensor-parallel-size", help="Take the latest run at this TP.")
    ] = None,
    raw: Annotated[
        bool, Option("--raw", help="Keep PyTorch's times for the kernels that are not vLLM's.")
    ] = False,
    composed_attention: Annotated[
        bool,
        Option("--composed-attention", help="Insist on vLLM's kernels, which are the default."),
    ] = False,
    plot: PlotOption = None,
    to: Annotated[Path | None, Option("--out", help="Also write the profile as JSON.")] = None,
    db: DbOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Fit a profile to what was imported or measured last, and store it for later plans."""
    from calibration.importers import import_path
    from calibration.steps.importers import Labels, labelled_model
    from calibration.steps.substitute import has_substitutes
    from planner.catalog.gpus import gpu_key
    from planner.store.store import open_store

    given = {
        "gpu": gpu_key(gpu) if gpu else None,
        "model": labelled_model(model).name if model else None,
        "tp": tp,
    }
    columns = {name: value for name, value in given.items() if value is not None}
    if path and (columns or run is not None):
        raise InputError(f"{path} says what to fit. Leave out --run, --gpu, --model and --tp.")
    with open_store(db) as store:
        if path:
            if path.suffix == ".json":
                raise InputError(f"{path} holds no steps. `calibrate import` takes a profile.")
            imported = import_path(store, path, Labels())
            warn(imported.problems)
            runs = imported.runs
        else:
            runs = [store.run(run)] if run is not None else store.latest_runs(**columns)
        if not runs:
            raise InputError(
                f"{store.database.name} holds no {'such ' if columns else ''}measurements. "
                "`servecast calibrate list` shows them; `calibrate run` or `import` adds some."
            )
        if raw and (composed_attention or any("all_reduce" not in r.details for r in runs)):
            raise InputError("--raw is for steps timed in PyTorch, without --composed-attention.")
        if composed_attention and not all(map(has_substitutes, runs)):
            raise InputError(
                "--composed-attention needs a run of the harness on a built-in GPU. "
                "Leave the option out."
            )
        report_fits(store, runs, db, as_json, plot, to, raw)


def report_fits(
    store: "Store",
    runs: Sequence["Run"],
    db: str | None,
    as_json: bool,
    plot: Path | None = None,
    to: Path | None = None,
    raw: bool = False,
) -> None:
    """Fit, store and print a profile for each run of steps, or one for a GPU's kernels."""
    from calibration.cli.display import describe, print_profile, print_summary, shown_db
    from calibration.steps.composed import architecture
    from calibration.steps.summary import summarize

    fitted: list[tuple[Profile, Run | None, tuple[str, ...]]]
    if runs[0].kind == "kernels":
        from calibration.kernels.fit import fit_kernels
        from calibration.steps.verdict import worse_kernels

        if plot:
            raise InputError("--plot is for whole steps, not kernels.")
        calibrations, profile = [], fit_kernels(store, runs[0])
        profile = replace(profile, withheld=worse_kernels(profile))
        fitted = [(profile, None, profile.caveats)]
    else:
        if to and len(runs) > 1:
            numbers = ", ".join(str(run.id) for run in runs)
            raise InputError(f"--out takes one profile. Choose among runs {numbers} with --run.")
        calibrations = _fit_each(store, runs, raw)
        fitted = [(c.profile, c.run, c.warnings) for c in calibrations]

    described = []
    for new, run, warnings in fitted:
        profile = store.save_fit(new, run)
        summary = summarize(profile, architecture(run) if run else None, shown_db(db))
        facts = {**describe(store, profile, run), "warnings": list(warnings), "summary": summary}
        described.append(facts)
        if not as_json:
            print_profile(facts)
        warn(warnings)
        if not as_json:
            print_summary(summary)
            if len(described) < len(fitted):
                out.print()
        if to:
            with replacing(to) as draft:
                draft.write_text(profile.to_json(), encoding="utf-8")
    if plot:
        from calibration.steps.residuals import residual_chart
        from planner.report.theme import save_chart

        save_chart(residual_chart(calibrations), plot)
    if as_json:
        print_json({"profiles": described})


def _fit_each(store: "Store", runs: Sequence["Run"], raw: bool) -> list["Calibration"]:
    """A run that was cut too short does not stop the others."""
    from calibration.steps.profile import fit_run

    calibrations, problems = [], []
    for run in runs:
        try:
            calibrations.append(fit_run(store, run, raw))
        except InputError as error:
            problems.append(f"Run {run.id}, of {run.model}: {error}")
    if not calibrations:
        raise InputError(" ".join(problems))
    warn(problems)
    return calibrations
