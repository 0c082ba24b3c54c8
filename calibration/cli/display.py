"""Runs and profiles as JSON objects, and those objects as tables."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from calibration.harness.records import OK, REPLAYED, achieved, beside
from planner.cli.console import out, print_facts, print_table

if TYPE_CHECKING:
    from calibration.steps.summary import Summary
    from planner.cost.profile import Profile
    from planner.cost.step import StepCost
    from planner.store.store import Store
    from planner.store.tables import Run

Facts = dict[str, Any]

RUN_COLUMNS = ("id", "kind", "origin", "gpu", "device", "driver", "engine", "model", "tp")


def run_facts(run: "Run", samples: int) -> Facts:
    names = (*RUN_COLUMNS, "quantization", "kv_cache_dtype")
    facts = {name: getattr(run, name) for name in names}
    return {**facts, "samples": samples, "created_at": run.created_at.isoformat(timespec="seconds")}


def profile_facts(profile: "Profile", run_id: int | None) -> Facts:
    facts = asdict(profile)
    del facts["kernels"], facts["step"]  # `calibrate export` has the coefficients
    return {**facts, "run": run_id, "warnings": facts.pop("caveats")}


def describe(store: "Store", profile: "Profile", run: "Run | None") -> Facts:
    facts = profile_facts(profile, run.id if run else None)
    return {**facts, "phases": _phases(store, run, profile.step) if run else []}


def describe_run(store: "Store", run: "Run") -> Facts:
    facts = run_facts(run, store.sample_counts().get(run.id, 0))
    facts |= {name: run.details.get(name) for name in ("versions", "dtype", "checks", "rates")}
    facts |= {"warnings": run.details.get("caveats", []), "skipped": {}, "phases": []}
    if run.kind == "steps":
        steps = store.steps(run)
        facts["skipped"] = steps.status[~steps.status.isin((OK, REPLAYED))].value_counts().to_dict()
        facts["phases"] = _phases(store, run)
        if facts["rates"]:
            facts["rates"] |= achieved(steps.fillna(0).itertuples())
    return facts


def _phases(store: "Store", run: "Run", fitted: "StepCost | None" = None) -> list[Facts]:
    from calibration.steps.composed import side_by_side
    from calibration.steps.profile import timed_steps

    if (steps := timed_steps(store, run, (OK, REPLAYED))).empty:
        return []
    # By way of JSON, so that NaN becomes null.
    return list(json.loads(side_by_side(run, steps, fitted).to_json(orient="records")))


def shown_db(db: str | None) -> str | None:
    """`--db`, for a printed command to repeat. A server's URL may hold a password."""
    if db is None or db == os.environ.get("SERVECAST_DB"):
        return None
    return "DB" if "://" in db else db


def print_summary(summary: "Summary") -> None:
    from calibration.steps.summary import summary_lines

    print_facts(summary_lines(summary))
    out.print(f"Next: {summary['next']}")


def print_profile(facts: Facts) -> None:
    print_facts(profile_lines(facts))
    _print_phases(facts["phases"])


def profile_lines(facts: Facts) -> list[tuple[str, str]]:
    errors = ", ".join(f"{name} {error:.1%}" for name, error in facts["held_out_error"].items())
    lines = [
        ("Profile", f"{facts['name']} ({facts['source']})"),
        ("For", f"{_target(facts['target'])} on {facts['gpu']}"),
        ("Timed in", facts["engine"]),
        ("Held-out error", errors or "unknown"),
        ("Error band", _band(facts)),
    ]
    if covered := facts["coverage"]:
        extent = "{tokens:,} tokens, {sequences:,} sequences, {kv_tokens:,} KV tokens"
        lines.append(("Covers up to", extent.format(**covered)))
    return [*lines, ("Source", " ".join(facts["provenance"]))]


def print_run(facts: Facts) -> None:
    named = ("origin", "gpu", "device", "driver", "engine", "dtype")
    lines = [("Run", f"{facts['id']}, of {facts['created_at']}"), ("Model", _target(facts))]
    lines += [
        (name.capitalize().replace("Gpu", "GPU"), facts[name]) for name in named if facts[name]
    ]
    skipped = "".join(f"; {count} {status}" for status, count in facts["skipped"].items())
    lines.append(("Samples", f"{facts['samples']:,}{skipped}"))
    lines += [(check["name"].capitalize(), check["used"]) for check in facts["checks"] or ()]
    print_facts([*lines, *(beside(facts["rates"]) if facts["rates"] else ())])
    _print_phases(facts["phases"])


def print_lists(runs: Sequence[Facts], profiles: Sequence[Facts]) -> None:
    if runs:
        rows = [
            (str(r["id"]), r["gpu"], _target(r), r["origin"], f"{r['samples']:,}") for r in runs
        ]
        print_table(("Run", "GPU", "Model", "From", "Samples"), rows, text=4)
    if runs and profiles:
        out.print()
    if profiles:
        cells = [(p["name"], p["source"], p["engine"], _band(p)) for p in profiles]
        print_table(("Profile, newest first", "Source", "Timed in", "Band"), cells, text=3)
    if withheld := [profile["name"] for profile in profiles if profile["withheld"]]:
        out.print(f"\nUsed only with --profile, not the default: {', '.join(withheld)}.")


def _band(facts: Facts) -> str:
    """Kernel times alone have none: composing a model's steps from them adds it."""
    return f"±{facts['band']:.0%}" if facts["target"] else "by engine"


def _target(facts: Facts | None) -> str:
    if not facts:
        return "any model"
    if not facts["model"]:
        return f"kernels of {facts['engine']}"
    weights = "" if facts["quantization"] == "none" else f", {facts['quantization']}"
    cache = "" if facts["kv_cache_dtype"] == "auto" else f", {facts['kv_cache_dtype']} KV"
    ranks = f", DP {size}" if (size := facts.get("data_parallel_size", 1)) > 1 else ""
    return f"{facts['model']}, TP {facts['tp']}{ranks}{weights}{cache}"


def _print_phases(phases: Sequence[Facts]) -> None:
    """The mean step of each phase. Columns that nothing is known of are left out."""
    titles = {
        "measured_ms": "Measured",
        "measured_attention_ms": "in attention",
        "fitted_ms": "Fitted",
        "composed_ms": "Composed",
        "composed_attention_ms": "in attention",
    }
    if not phases:
        return
    known = [name for name in titles if all(phase[name] is not None for phase in phases)]
    rows = [(p["phase"], f"{p['steps']:,}", *(f"{p[name]:,.2f}" for name in known)) for p in phases]
    out.print()
    print_table(("Mean ms", "Steps", *(titles[name] for name in known)), rows)
    out.print()
