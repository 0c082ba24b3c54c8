"""`calibrate import` and `calibrate fit`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from planner.cli.console import JsonFlag, out, print_json, warn
from planner.cli.db import DbOption
from planner.errors import InputError
from planner.files import replacing

if TYPE_CHECKING:
    from planner.cost.profile import Profile
    from planner.store.store import Store
    from planner.store.tables import Run

PlotOption = Annotated[
    Path | None, Option(help="Draw the held-out residuals to a .png, .svg or .html file.")
]


def import_(
    path: Annotated[
        Path,
        Argument(
            help="The harness's .jsonl, steps as .csv, a profile's .json, or a kernel folder."
        ),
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
    if as_json:
        runs = [run.id for run in imported.runs]
        found = {"added": imported.added, "runs": runs, "profile": imported.profile}
        print_json(found | {"unused": list(imported.unused)})
    elif imported.profile:
        out.print(f"Stored the profile {imported.profile}.")
    else:
        numbers = ", ".join(str(run.id) for run in imported.runs)
        named = f"run {numbers}" if len(imported.runs) == 1 else f"runs {numbers}"
        known = "" if imported.added else " The database held them all."
        out.print(f"Added {imported.added:,} samples to {named}.{known}")
        if imported.unused:
            out.print(f"No step cost is composed from {', '.join(imported.unused)}: not imported.")
        out.print("Next: servecast calibrate fit")


def fit(
    run: Annotated[int | None, Option(help="The run's number, from `calibrate list`.")] = None,
    gpu: Annotated[str | None, Option(help="Take the latest run on this GPU.")] = None,
    model: Annotated[str | None, Option(help="Take the latest run of this model.")] = None,
    tp: Annotated[
        int | None, Option("--tp", "--tensor-parallel-size", help="Take the latest run at this TP.")
    ] = None,
    composed_attention: Annotated[
        bool,
        Option(
            "--composed-attention", help="Replace PyTorch's attention times by vLLM's kernels'."
        ),
    ] = False,
    plot: PlotOption = None,
    to: Annotated[Path | None, Option("--out", help="Also write the profile as JSON.")] = None,
    db: DbOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Fit a profile to what was imported or measured last, and store it for later plans."""
    from calibration.steps.importers import labelled_model
    from planner.catalog.gpus import gpu_key
    from planner.store.store import open_store

    given = {
        "gpu": gpu_key(gpu) if gpu else None,
        "model": labelled_model(model).name if model else None,
        "tp": tp,
    }
    columns = {name: value for name, value in given.items() if value is not None}
    with open_store(db) as store:
        runs = [store.run(run)] if run is not None else store.latest_runs(**columns)
        if not runs:
            raise InputError(
                f"{store.database.name} holds no {'such ' if columns else ''}measurements. "
                "`servecast calibrate list` shows them; `calibrate run` or `import` adds some."
            )
        report_fits(store, runs, as_json, plot, to, composed_attention)


def report_fits(
    store: "Store",
    runs: Sequence["Run"],
    as_json: bool,
    plot: Path | None = None,
    to: Path | None = None,
    composed_attention: bool = False,
) -> None:
    """Fit, store and print a profile for each run of steps, or one for a GPU's kernels."""
    from calibration.cli.display import describe, print_profile

    fitted: list[tuple[Profile, Run | None, tuple[str, ...]]]
    if runs[0].kind == "kernels":
        from calibration.kernels.fit import fit_kernels

        if plot or composed_attention:
            raise InputError("--plot and --composed-attention are for whole steps, not kernels.")
        calibrations, profile = [], fit_kernels(store, runs[0])
        fitted = [(profile, None, profile.caveats)]
    else:
        from calibration.steps.profile import fit_run

        if to and len(runs) > 1:
            numbers = ", ".join(str(run.id) for run in runs)
            raise InputError(f"--out takes one profile. Choose among runs {numbers} with --run.")
        calibrations = [fit_run(store, run, composed_attention) for run in runs]
        fitted = [(c.profile, c.run, c.warnings) for c in calibrations]

    described = []
    for profile, run, warnings in fitted:
        store.save_profile(profile, run)
        described.append({**describe(store, profile, run), "warnings": list(warnings)})
        if not as_json:
            print_profile(described[-1])
        warn(warnings)
        if to:
            with replacing(to) as draft:
                draft.write_text(profile.to_json(), encoding="utf-8")
    if plot:
        from calibration.steps.residuals import residual_chart
        from planner.report.theme import save_chart

        save_chart(residual_chart(calibrations), plot)
    if as_json:
        print_json({"profiles": described})
