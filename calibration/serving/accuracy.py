"""Scores serving terms on the reference runs of vLLM on H100 and H200."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from calibration.serving.bands import Miss
from calibration.serving.fleet import Terms
from calibration.serving.predict import predict
from calibration.serving.reference import ReferenceRun
from calibration.serving.terms import pricing
from calibration.serving.validation import Compared, errors
from planner.engines import deploy


@dataclass(frozen=True)
class Scored:
    run: ReferenceRun
    recorded: Compared
    guessed: Compared


def score(runs: Iterable[ReferenceRun], terms: Mapping[str, Terms]) -> list[Scored]:
    """Each run, with the terms that are given for its fold."""
    prices = {fold: pricing(overheads) for fold, overheads in terms.items()}
    found = []
    for run in runs:
        recorded = guessed = Compared(run.recorded, predict(run.recorded, prices[run.fold]))
        if run.guessed is not run.recorded:
            guessed = Compared(run.guessed, predict(run.guessed, prices[run.fold]))
        found.append(Scored(run, recorded, guessed))
    return found


def misses(held_out: Iterable[Scored]) -> Iterator[Miss]:
    """Guesses count, since a plan knows its own settings."""
    for one in held_out:
        deployment = deploy(one.run.recorded.settings)
        assert deployment.model
        yield Miss.of(deployment, deployment.model.name, one.guessed.miss)


def held_out_errors(
    held_out: Sequence[Scored], band: Mapping[str, float]
) -> dict[str, dict[str, float]]:
    """Of the runs as recorded, by table and load."""
    groups = defaultdict(list)
    for one in held_out:
        groups[one.run.table, one.recorded.group].append(one)
    found = {}
    for (table, group), runs in groups.items():
        figures = {metric: e["error"] for metric, e in errors(r.recorded for r in runs).items()}
        figures["inside_band"] = fmean(one.recorded.miss <= band["vllm"] for one in runs)
        rounded = {name: round(figure, 3) for name, figure in figures.items()}
        found[f"{table}/{group}/all"] = rounded | {"runs": len(runs)}
    return found
