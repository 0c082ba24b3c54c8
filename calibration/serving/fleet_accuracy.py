"""Scores the fleet table's runs beside AISimulate's estimates, for docs/accuracy.md."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import fmean

from calibration.serving.bands import Miss
from calibration.serving.fleet import FleetRun, Terms
from calibration.serving.markdown import table
from calibration.serving.terms import pricing
from calibration.serving.validation import Compared, compare_or_pass
from planner.engines import deploy

TPOT, TTFT = "tpot_mean_ms", "ttft_mean_ms"


@dataclass(frozen=True)
class FleetScore:
    run: FleetRun
    ours: Compared | None  # None where it was passed over

    @property
    def peer(self) -> Compared | None:
        return Compared(self.run.run, self.run.peer) if self.run.peer else None


def score(runs: Iterable[FleetRun], terms: Mapping[str, Terms]) -> list[FleetScore]:
    """Each run, with the terms that are given for its model."""
    found = []
    for model, group in groupby(sorted(runs, key=_model), _model):
        own = list(group)
        compared, _ = compare_or_pass([one.run for one in own], pricing(terms[model]))
        by_name = {one.run.name: one for one in compared}
        found += [FleetScore(one, by_name.get(one.run.name)) for one in own]
    return found


def from_datasheets(runs: Iterable[FleetRun]) -> Iterator[FleetRun]:
    """The same runs, on GPUs of which nothing but the datasheet is known."""
    for one in runs:
        if not one.run.unmodelled and (gpu := deploy(one.run.settings).gpu):
            settings = {**one.run.settings, "gpu": replace(gpu, label=f"{gpu.label} datasheet")}
            yield replace(one, run=replace(one.run, settings=settings))


def misses(scores: Iterable[FleetScore]) -> Iterator[Miss]:
    for one in scores:
        if one.ours:
            yield Miss.of(deploy(one.run.run.settings), one.run.model, one.ours.miss)


def mean_error(compared: Iterable[Compared | None], metric: str) -> float | None:
    errors = [abs(one.error(metric) or 0) for one in compared if one]
    return fmean(errors) if errors else None


def held_out_errors(
    scores: Sequence[FleetScore], band: Mapping[str, float]
) -> dict[str, dict[str, float]]:
    found = {}
    for name, two_pools in (("one pool", False), ("two pools", True)):
        runs = [s for s in scores if s.ours and s.run.nvidia and s.run.two_pools == two_pools]
        figures = {m: mean_error((one.ours for one in runs), m) or 0 for m in (TTFT, TPOT)}
        figures["inside_band"] = fmean(miss.size <= band[miss.band] for miss in misses(runs))
        rounded = {metric: round(figure, 3) for metric, figure in figures.items()}
        found[f"fleet/{name}/all"] = rounded | {"runs": len(runs)}
    return found


def headline_table(scores: Sequence[FleetScore]) -> str:
    """Each tool on the runs that it answered, then both on those that both did."""
    nvidia = [one for one in scores if one.run.nvidia]
    answered = (fmean(bool(getattr(one, tool)) for one in nvidia) for tool in ("ours", "peer"))
    rows = [("Runs answered", len(nvidia), *map(_percent, answered), "–")]
    for label, two_pools in (("One pool", False), ("Two pools", True)):
        runs = [one for one in nvidia if one.run.two_pools == two_pools]
        for metric, name in ((TPOT, "TPOT"), (TTFT, "mean TTFT")):
            shared = mean_error((one.ours for one in runs if one.peer), metric)
            rows.append((f"{label}, {name}", len(runs), *_both(runs, metric), _percent(shared)))
    header = ("", "Runs", "servecast", "AISimulate", "servecast, on AISimulate's runs")
    return table(header, rows, 1)


def group_table(scores: Sequence[FleetScore]) -> str:
    """Bold marks where the peer does better."""
    rows = []
    for (two_pools, *labels), group in groupby(sorted(scores, key=_group), _group):
        runs = list(group)
        if signed := [one.ours.error(TPOT) or 0 for one in runs if one.ours]:
            figures = (*_both(runs, TPOT, bold=True), *_both(runs, TTFT, bold=True))
            counts = f"{len(signed)} of {len(runs)}" if len(signed) < len(runs) else len(runs)
            rows.append((*labels, 2 if two_pools else 1, counts, f"{fmean(signed):+.0%}", *figures))
    header = (
        "Model",
        "Engine",
        "GPU",
        "Pools",
        "Runs",
        "TPOT bias",
        "TPOT",
        "Peer",
        "TTFT",
        "Peer",
    )
    return table(header, rows, 3)


def _model(one: FleetRun) -> str:
    return one.model


def _group(one: FleetScore) -> tuple[bool, str, str, str]:
    return one.run.two_pools, one.run.model, one.run.engine, one.run.gpu


def _both(runs: Sequence[FleetScore], metric: str, bold: bool = False) -> tuple[str, str]:
    ours, peer = (mean_error((getattr(r, tool) for r in runs), metric) for tool in ("ours", "peer"))
    lost = bold and ours is not None and peer is not None and ours > peer
    return f"**{_percent(ours)}**" if lost else _percent(ours), _percent(peer)


def _percent(share: float | None) -> str:
    return "–" if share is None else f"{share:.1%}"
