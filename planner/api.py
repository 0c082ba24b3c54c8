"""The command line's `plan` and `replay` as functions, with pandas frames in and out."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from planner.cost.select import Costs
from planner.deployment import parse_value
from planner.deployment.slo import METRICS, parse_slo
from planner.engines import deploy
from planner.engines.current import spelled_out
from planner.engines.servers import read_server
from planner.engines.settings import ACCEPTED, canonical
from planner.errors import InputError, unknown
from planner.manifests.folder import write_folder
from planner.manifests.render import manifests_of
from planner.metrics.results import ReplaySummary, latencies
from planner.metrics.summary import summarize
from planner.replay import explains_quickly, replay
from planner.report import document, findings, saved
from planner.report.escape import as_argument
from planner.scenario.read import read_key
from planner.simulator.request import STATUS_NAMES
from planner.sizing.drift.check import check_plan, planned_costs
from planner.sizing.drift.results import PlanCheck
from planner.sizing.margins import check_margins
from planner.sizing.plan import default_name, make_plan
from planner.sizing.question import Origin, Question, as_flags
from planner.sizing.results.plan import CapacityPlan
from planner.sizing.unattainable import Unattainable
from planner.store.costs import load_costs
from planner.trace.options import ReadOptions, Shape
from planner.trace.read import Source, read_trace
from planner.trace.shape import reshape
from planner.trace.trace import NS, Trace

__all__ = ["InputError", "Plan", "Prediction", "Unattainable", "load_plan", "plan", "predict"]

_READING, _SHAPING = ([item.name for item in fields(kind)] for kind in (ReadOptions, Shape))
_PRICING = ("profile", "step_cost", "db")


@dataclass(frozen=True, repr=False)
class Plan:
    data: CapacityPlan  # as `servecast plan --json` prints it

    @property
    def fleets(self) -> pd.DataFrame:
        """The minimum and recommended fleets, and today's if it was given."""
        plan = self.data
        fleets = {"minimum": plan["minimum"], "recommended": plan["recommended"]}
        if plan["current"]:
            fleets["current"] = plan["current"]
        return _frame(list(fleets.values())).set_axis(list(fleets))

    @property
    def ranges(self) -> pd.DataFrame:
        """The minimum's GPUs from `low` to `high`: overall, and from each source alone."""
        found = {
            "overall": findings.overall_range(self.data),
            "step costs": self.data["gpus_range"],
            "traffic": self.data.get("gpus_range_traffic"),
        }
        known = {source: ends for source, ends in found.items() if ends}
        return pd.DataFrame.from_dict(known, "index", columns=["low", "high"])

    @property
    def slo(self) -> pd.DataFrame:
        return _checks(self.data["recommended"]["predicted"])

    @property
    def candidates(self) -> pd.DataFrame:
        return _frame(self.data["candidates"])

    @property
    def alternatives(self) -> pd.DataFrame:
        """For each value that was searched, the fleet to buy with it or the reason for none."""
        rows: Sequence[Mapping[str, Any]] = self.data.get("alternatives", [])
        return _frame([{**row, **(row["recommended"] or {}), "recommended": {}} for row in rows])

    @property
    def changed_limits(self) -> pd.DataFrame:
        """What each limit that is not the engine's default buys."""
        return _frame(self.data.get("changed_limits", []))

    @property
    def schedule(self) -> pd.DataFrame:
        periods = self.data["schedule"]["periods"] if self.data["schedule"] else []
        return pd.DataFrame(periods, columns=["start_s", "end_s", "requests_per_s", "replicas"])

    @property
    def autoscaling(self) -> pd.DataFrame:
        """Replicas and load over time under the planned rule. Empty if the plan has none."""
        found = self.data.get("autoscaling")
        return pd.DataFrame(found["series"] if found else {})

    @property
    def speculation(self) -> pd.DataFrame:
        """The recommended fleet by load, with drafts and without. Empty if the plan has none."""
        found = self.data.get("speculation")
        return pd.json_normalize(found["curve"] if found else [], sep="_")

    @property
    def caching(self) -> pd.DataFrame:
        """The GPUs that each router and size of host memory takes. Empty if not searched."""
        found = self.data.get("caching")
        return _frame(found["options"] if found else [])

    @property
    def session_capacity(self) -> pd.DataFrame:
        """The active sessions that the recommended fleet and today's carry. Empty without any."""
        found: Mapping[str, Any] = self.data.get("session_capacity") or {}
        fleets = {name: carried for name, carried in found.items() if carried}
        return _frame(list(fleets.values())).set_axis(list(fleets))

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write .html, .md or .json."""
        _require("A report's name", path, (str, os.PathLike), "a path")
        document.write_report(self.data, Path(path))

    def manifests(self, folder: str | os.PathLike[str] | None = None) -> dict[str, str]:
        """Kubernetes YAML, a Compose file and alerts, by name. A `folder` gets them as files."""
        _require("The manifests' folder", folder, (str, os.PathLike, type(None)), "a path")
        files = manifests_of(self.data).files
        if folder is not None:
            write_folder(files, Path(folder))
        return files

    def save(self, name: str | None = None, db: str | None = None) -> str:
        """Keep it where `servecast plans` looks. Returns its name."""
        name = name or self.data.get("name") or default_name(self.data)
        _require("A plan's name", name, str, "text")
        saved.save_plan(self.data, name, db and os.fspath(db))
        return name

    def check(
        self, trace: "Source | Sequence[Source]", *, served_by: int | None = None, **options: Any
    ) -> PlanCheck:
        """Replay the recommended fleet on newer traffic, as `servecast plans check --json` does."""
        settings, options = _split(options)
        for name in (*settings, *options.keys() & {"from_server"}):
            raise InputError(f"A check replays the plan's own fleet. Leave out {name}.")
        _require("served_by", served_by, (int, type(None)), "a whole number")
        priced = planned_costs(self.data, options.get("profile"), options.get("step_cost"))
        options["profile"], options["step_cost"] = priced
        origin = _origin(trace, options)
        return check_plan(self.data, *_load(trace, options, ()), served_by=served_by, origin=origin)

    def __repr__(self) -> str:
        fleet = self.data["recommended"]
        return f"<Plan: {findings.size(fleet)}, as {findings.layout(fleet)}>"

    def _repr_markdown_(self) -> str:
        return document.as_markdown(self.data)


@dataclass(frozen=True, repr=False)
class Prediction:
    data: ReplaySummary  # as `servecast replay --json` prints it
    requests: pd.DataFrame

    @property
    def latency(self) -> pd.DataFrame:
        """Milliseconds: a row for each metric, a column for each statistic."""
        return pd.DataFrame(list(latencies(self.data).values()), METRICS, dtype=float)

    @property
    def slo(self) -> pd.DataFrame:
        return _checks(self.data)

    @property
    def met(self) -> bool:
        return all(check["met"] for check in (*self.data["slo"], *self.data.get("margins", ())))

    def __repr__(self) -> str:
        return f"<Prediction, in ms:\n{self.latency.round(1)}>"


def plan(
    trace: "Source | Sequence[Source]",
    slo: str | Sequence[str],
    *,
    slo_window: str | None = None,
    search: str | Sequence[str] | Mapping[str, Sequence[Any]] = (),
    price: float | Mapping[str, float] | None = None,
    reserved_price: float | Mapping[str, float] | None = None,
    minimize: str | None = None,
    headroom: float | str = 0,
    spare: int = 0,
    current: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    host_memory: float | None = None,
    deployable: bool = False,
    cluster: str | None = None,
    progress: Callable[[float], None] | None = None,
    **options: Any,
) -> Plan:
    """Find the cheapest fleet that meets an SLO, or raise `Unattainable`.

    `trace` is a frame, a path, or a list of them. `options` are the command's other flags, such as
    `model`, `gpu`, `rate_scale` and `max_num_seqs`.
    """
    settings, options = _split(options)
    server = read_server(options.pop("from_server", None), settings, counts_copies=False)
    settings = server.settings
    today, doubts = spelled_out(_listed(current), settings.get("model")) if current else (None, ())
    _require("spare", spare, (int, np.integer), "a whole number")
    _require("progress", progress, (Callable, type(None)), "a function")
    question = Question(
        settings,
        _pairs(slo),
        slo_window and str(slo_window),
        _pairs(search),
        _pairs(price),
        minimize,
        headroom,
        int(spare),
        today,
        None if host_memory is None else parse_value("host_memory", float, str(host_memory)),
        _pairs(reserved_price),
        parse_value("deployable", bool, str(deployable)),
    )
    origin = _origin(trace, options)
    requests, costs = _load(trace, options, (*server.warnings, *doubts))
    return Plan(
        make_plan(requests, question, costs, origin=origin, cluster=cluster, progress=progress)
    )


def predict(
    trace: "Source | Sequence[Source]",
    slo: str | Sequence[str] = (),
    *,
    slo_window: str | None = None,
    slower_steps: float | str = 0,
    headroom: float | str = 0,
    spare: int = 0,
    **options: Any,
) -> Prediction:
    """Replay a trace on one deployment. The arguments are as in `plan`.

    With margins, `met` says whether the SLO also holds under each of them and under all.
    """
    _require("spare", spare, (int, np.integer), "a whole number")
    settings, options = _split(options)
    objectives = parse_slo(_pairs(slo), slo_window and str(slo_window))
    server = read_server(options.get("from_server"), settings)
    deployment = deploy(server.settings)
    requests, costs = _load(trace, options, server.warnings)
    explain = explains_quickly(requests, deployment)
    cost, asked = costs.of(deployment), (slower_steps, headroom, int(spare))
    margins = check_margins(requests, deployment, cost, objectives, *asked)
    result = replay(requests, deployment, cost, explain=explain)
    latency = {f"{m}_ms": result.latency_ms(m) for m in ("ttft", "tpot", "e2e")}
    columns = {
        "request_id": requests.ids(),
        "status": pd.Categorical.from_codes(result.requests["status"], STATUS_NAMES),
        "arrival_s": result.requests["arrival"] / NS,
        "session": requests.sessions.id if requests.sessions else None,
        "tenant": requests.tenant,
        "priority": requests.priority,
        "prompt_tokens": requests.prompt_tokens,
        "generated_tokens": result.generated,
        **{name: np.where(result.completed, ms, np.nan) for name, ms in latency.items()},
        "preemptions": result.requests["preemptions"],
        "cached_tokens": result.requests["cached"],
    }
    frame = pd.DataFrame({name: column for name, column in columns.items() if column is not None})
    summary = summarize(result, objectives)
    return Prediction({**summary, "margins": margins} if margins else summary, frame)


def load_plan(name: str, db: str | None = None) -> Plan:
    """Reopen a plan that the command line, the dashboard or `Plan.save` saved."""
    _require("A plan's name", name, str, "text")
    return Plan(saved.load_plan(name, db and os.fspath(db)))


def _origin(trace: "Source | Sequence[Source]", options: Mapping[str, Any]) -> Origin:
    sources = trace if isinstance(trace, list | tuple) else [trace]
    paths = [as_argument(source) for source in sources if isinstance(source, str | Path)]
    words = as_flags({name: value for name, value in options.items() if name not in ("db", "seed")})
    files = [*paths, *filter(None, [options.get("profile")])]
    return Origin([*(paths if len(paths) == len(sources) else ["TRACE"]), *words], files)


def _require(name: str, value: Any, kinds: Any, wanted: str) -> None:
    if not isinstance(value, kinds):
        raise InputError(f"{name} must be {wanted}, not {type(value).__name__}.")


def _split(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The deployment's settings, and the rest."""
    others = (*_READING, *_SHAPING, *_PRICING, "from_server")
    given: dict[str, Any] = {}
    for key, value in options.items():
        if (name := canonical(key)) not in (*ACCEPTED, *others):
            raise unknown("option", key, dict.fromkeys((*ACCEPTED, *others)))
        if value is None:
            continue
        plain = value.item() if isinstance(value, np.generic) else value
        plain = os.fspath(plain) if isinstance(plain, os.PathLike) else plain
        typed = str(plain) if name == "db" else read_key(name, plain)
        if given.setdefault(name, typed) != typed:
            raise InputError(f"{name} is given twice, under two of its names. Keep one.")
    return (
        {name: value for name, value in given.items() if name in ACCEPTED},
        {name: value for name, value in given.items() if name in others},
    )


def _load(
    trace: "Source | Sequence[Source]", options: Mapping[str, Any], warnings: Sequence[str]
) -> tuple[Trace, Costs]:
    reading, shaping = (
        {k: options[k] for k in keys if k in options} for keys in (_READING, _SHAPING)
    )
    sources = trace if isinstance(trace, list | tuple) else [trace]
    for source in sources or [trace]:
        _require("The trace", source, (pd.DataFrame, str, Path, bytes), "a frame or a path")
    costs = load_costs(*map(options.get, _PRICING))
    requests = reshape(read_trace(trace, ReadOptions(**reading)), Shape(**shaping))
    return requests.warn(*warnings), costs


def _listed(current: Any) -> str:
    """Today's fleet as --current takes it, with any server's own settings last."""
    if not isinstance(current, Mapping):
        return os.fspath(current) if isinstance(current, os.PathLike) else ",".join(_pairs(current))
    sources = [key for key in current if canonical(str(key)) == "from_server"]
    others = {key: value for key, value in current.items() if key not in sources}
    return ",".join([*_pairs(others), *(str(current[key]) for key in sources)])


def _pairs(value: Any) -> list[str]:
    """A value, a list or a mapping as the words that the command line would be given."""
    if isinstance(value, Mapping):
        return [f"{name}={','.join(_pairs(listed))}" for name, listed in value.items()]
    return (
        [] if value is None else [str(item) for item in ([value] if np.isscalar(value) else value)]
    )


def _frame(rows: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """Without nested values, which stay in `data`."""
    return pd.DataFrame(
        [{k: v for k, v in row.items() if not isinstance(v, dict | list)} for row in rows]
    )


def _checks(summary: ReplaySummary) -> pd.DataFrame:
    return pd.json_normalize(summary["slo"], sep="_")
