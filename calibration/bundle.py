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
from calibration.serving import accuracy, accuracy_page
from calibration.serving.plot import validation_chart
from calibration.serving.reference import TABLES, ReferenceRun, reference_runs
from calibration.serving.terms import fitter
from calibration.serving.validation import row_of
from planner.catalog.gpus import GPUS
from planner.cost.bundled import FOLDER, Overheads, Serving, bundled_profile, serving
from planner.cost.profile import Profile
from planner.files import decode
from planner.report.theme import save_chart

PAGE = Path(__file__).parents[1] / "docs" / "accuracy.md"


def main(data: Path, keep_fits: bool) -> None:
    runs = reference_runs(data)
    if not keep_fits:
        write_profiles(data)
    profiles = {name: bundled_profile(gpu) for name, gpu in GPUS.items()}
    if keep_fits:
        overheads, folds = serving().overheads, serving().folds
    else:
        fit = fitter(runs, profiles)
        overheads = fit(None)
        folds = {fold: fit(fold) for fold in dict.fromkeys(run.fold for run in runs)}
    _publish(runs, profiles, overheads, folds)


def _publish(
    runs: Sequence[ReferenceRun],
    profiles: Mapping[str, Profile],
    overheads: Overheads,
    folds: dict[str, Overheads],
) -> None:
    held_out = accuracy.score(runs, profiles, folds)
    bundled = accuracy.score(runs, profiles, dict.fromkeys(folds, overheads))
    fitted = Serving(
        overheads,
        accuracy.bands(held_out),
        accuracy.held_out_errors(held_out),
        (*(f"Fitted to {name}.csv: {credit}." for name, credit in TABLES.items()), COMMAND),
        folds,
    )
    (FOLDER / "serving.json").write_text(json.dumps(asdict(fitted), indent=1) + "\n")

    tables = {
        "held out": accuracy_page.error_table(held_out),
        "bundled": accuracy_page.error_table(bundled),
        "bands": accuracy_page.band_table(held_out),
        "terms": accuracy_page.term_table(fitted),
    }
    PAGE.write_text(accuracy_page.with_tables(decode(PAGE.read_bytes()), tables), encoding="utf-8")
    sweeps = [row_of(one.recorded) for one in held_out if one.run.table == "h100_sweeps"]
    save_chart(validation_chart(sweeps), PAGE.with_suffix(".png"))


if __name__ == "__main__":
    match sys.argv[1:]:
        case [folder, *flags] if flags in ([], ["--keep-fits"]):
            main(Path(folder), keep_fits=bool(flags))
        case _:
            sys.exit(__doc__)
