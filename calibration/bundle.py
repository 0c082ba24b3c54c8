"""Regenerates the bundled profiles, and the figures that docs/accuracy.md gives for them.

    python -m calibration.bundle REFERENCE_DATA [--keep-fits]

With --keep-fits, the stored profiles and terms are only scored again.
"""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from calibration.kernels.bundle import COMMAND, write_profiles
from calibration.serving import accuracy, accuracy_page, bands, fleet, fleet_accuracy, terms
from calibration.serving.fleet import FleetRun, Terms
from calibration.serving.markdown import with_tables
from calibration.serving.plot import validation_chart
from calibration.serving.reference import TABLES, ReferenceRun, reference_runs
from calibration.serving.tails import tail_table
from calibration.serving.validation import row_of
from calibration.steps.reference import composed_errors
from planner.cost.bundled import ENGINES, FOLDER, Overheads, Serving, serving
from planner.files import decode
from planner.report.theme import save_chart

PAGE = Path(__file__).parents[1] / "docs" / "accuracy.md"
FOLDS = Path(__file__).parent / "serving" / "folds.json"
# The one table of vLLM's that shares models with the fleet table's vLLM runs.
SHARES_MODELS = "closed_loop"


def main(data: Path, keep_fits: bool) -> None:
    runs, fleet_runs = reference_runs(data), fleet.fleet_runs(data)
    if keep_fits:
        engines, folds = dict(serving().engines), stored_folds()
    else:
        write_profiles(data)
        engines, folds = _fit(runs, fleet.sample(fleet_runs))
        members = (f"{json.dumps(k)}: {json.dumps(v, default=asdict)}" for k, v in folds.items())
        FOLDS.write_text("{\n" + ",\n".join(members) + "\n}\n")
    _publish(data, runs, fleet_runs, engines, folds)


def stored_folds() -> dict[str, Terms]:
    """The terms that were fitted without each fold of vLLM's runs, and each model of the fleet."""
    stored = json.loads(FOLDS.read_bytes())
    return {k: {engine: Overheads(**own) for engine, own in v.items()} for k, v in stored.items()}


def _fit(
    runs: Sequence[ReferenceRun], sample: Sequence[FleetRun]
) -> tuple[dict[str, Overheads], dict[str, Terms]]:
    fit_vllm, fit_fleet, vllm = terms.fitter(runs), fleet.fitter(sample), ENGINES[0]
    folds: dict[str, Terms] = {
        fold: {vllm: fit_vllm(fold)} for fold in dict.fromkeys(run.fold for run in runs)
    }
    for model in dict.fromkeys(one.model for one in sample):
        folds[model] = fit_fleet(folds[SHARES_MODELS][vllm], model)
    return dict(fit_fleet(fit_vllm(None), None)), folds


def _publish(
    data: Path,
    runs: Sequence[ReferenceRun],
    fleet_runs: Sequence[FleetRun],
    engines: dict[str, Overheads],
    folds: Mapping[str, Terms],
) -> None:
    held_out, scores = accuracy.score(runs, folds), fleet_accuracy.score(fleet_runs, folds)
    estimated = fleet_accuracy.from_datasheets(fleet.sample(fleet_runs))
    misses = [*accuracy.misses(held_out), *fleet_accuracy.misses(s for s in scores if s.run.nvidia)]
    of_datasheets = {
        "nvidia": list(fleet_accuracy.misses(fleet_accuracy.score(estimated, folds))),
        "amd": list(fleet_accuracy.misses(s for s in scores if not s.run.nvidia)),
    }
    widths = bands.bands(misses) | {k: bands.width(own) for k, own in of_datasheets.items()}
    credits = (f"Fitted to {name}.csv: {credit}." for name, credit in TABLES.items())
    errors = accuracy.held_out_errors(held_out, widths) | fleet_accuracy.held_out_errors(
        scores, widths
    )
    fitted = Serving(engines, widths, errors, (*credits, fleet.CREDIT, COMMAND))
    (FOLDER / "serving.json").write_text(json.dumps(asdict(fitted), indent=1) + "\n")
    serving.cache_clear()

    tables = {
        "fleet": fleet_accuracy.headline_table(scores),
        "fleet groups": fleet_accuracy.group_table(scores),
        "held out": accuracy_page.error_table(held_out),
        "bundled": accuracy_page.error_table(accuracy.score(runs, dict.fromkeys(folds, engines))),
        "bands": accuracy_page.band_table(misses, of_datasheets),
        "terms": accuracy_page.term_table(engines, folds),
        "tails": tail_table(data),
        "steps": accuracy_page.step_table(composed_errors(data)),
    }
    PAGE.write_text(with_tables(decode(PAGE.read_bytes()), tables), encoding="utf-8")
    sweeps = [row_of(one.recorded) for one in held_out if one.run.table == "h100_sweeps"]
    save_chart(validation_chart(sweeps), PAGE.with_suffix(".png"))


if __name__ == "__main__":
    match sys.argv[1:]:
        case [folder, *flags] if flags in ([], ["--keep-fits"]):
            main(Path(folder), keep_fits=bool(flags))
        case _:
            sys.exit(__doc__)
