"""Scores serving terms on the reference runs, and sets the error bands."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from calibration.serving.predict import predict
from calibration.serving.reference import ReferenceRun
from calibration.serving.terms import pricing
from calibration.serving.validation import Compared, errors
from planner.cost.bundled import Overheads
from planner.cost.evidence import KINDS
from planner.cost.profile import Profile

BAND_QUANTILE = 0.9


@dataclass(frozen=True)
class Scored:
    run: ReferenceRun
    recorded: Compared
    guessed: Compared


def score(
    runs: Iterable[ReferenceRun], profiles: Mapping[str, Profile], terms: Mapping[str, Overheads]
) -> list[Scored]:
    """Each run, with the terms that are given for its fold."""
    prices = {fold: pricing(profiles, overheads) for fold, overheads in terms.items()}
    found = []
    for run in runs:
        recorded = guessed = Compared(run.recorded, predict(run.recorded, prices[run.fold]))
        if run.guessed is not run.recorded:
            guessed = Compared(run.guessed, predict(run.guessed, prices[run.fold]))
        found.append(Scored(run, recorded, guessed))
    return found


def bands(held_out: Sequence[Scored]) -> dict[str, float]:
    """A kind's band rests on every run of that kind or a simpler one, and is never narrower.

    Guesses count, since a plan knows its own settings.
    """
    misses: list[float] = []
    quantiles = []
    for kind in KINDS:
        misses += [one.guessed.miss for one in held_out if one.run.kind == kind]
        quantiles.append(np.quantile(misses, BAND_QUANTILE))
    return dict(zip(KINDS, np.maximum.accumulate(quantiles).round(3).tolist(), strict=True))


def bands_without(table: str, held_out: Sequence[Scored]) -> dict[str, float]:
    return bands([one for one in held_out if one.run.table != table])


def coverage(runs: Iterable[Scored], band: Mapping[str, float], guessed: bool) -> float:
    """The share of runs that are inside the band of their kind."""
    return fmean(
        (one.guessed if guessed else one.recorded).miss <= band[one.run.kind] for one in runs
    )


def held_out_errors(held_out: Sequence[Scored]) -> dict[str, dict[str, float]]:
    """Of the runs as recorded, by table and load, with bands that the other tables set."""
    groups = defaultdict(list)
    for one in held_out:
        groups[one.run.table, one.recorded.group].append(one)
    found = {}
    for (table, group), runs in groups.items():
        figures = {metric: e["error"] for metric, e in errors(r.recorded for r in runs).items()}
        figures["inside_band"] = coverage(runs, bands_without(table, held_out), guessed=False)
        rounded = {name: round(figure, 3) for name, figure in figures.items()}
        found[f"{table}/{group}/all"] = rounded | {"runs": len(runs)}
    return found
