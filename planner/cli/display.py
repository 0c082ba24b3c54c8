"""Results as terminal tables."""

import math
from collections.abc import Sequence
from itertools import chain, zip_longest

from planner.cli.console import err, out, print_facts, print_table, warn_of_first
from planner.deployment import Deployment
from planner.metrics.attribution import PARTS
from planner.metrics.results import (
    Attribution,
    GroupSummary,
    PoolLayout,
    ReplaySummary,
    SessionSummary,
)
from planner.report import findings, wording
from planner.simulator.run import is_compiled, is_kept
from planner.trace.trace import Trace

GROUPS_SHOWN = 10
COLUMNS_SHOWN = 5  # side by side, in 80 characters


def announce(trace: Trace) -> None:
    err.print(wording.traffic(trace), style="dim")
    if not is_compiled():
        every_time = "Set NUMBA_CACHE_DIR to a folder that can be written, to do it only once."
        again = "This happens once." if is_kept() else every_time
        err.print(f"Compiling the simulator, which takes some seconds. {again}", style="dim")


def show_replay(deployment: Deployment, summary: ReplaySummary) -> None:
    out.print(wording.fleet(deployment), style="bold")
    _show_guesses(summary["guesses"])
    _section(*wording.latency_table(summary, "Latency"))
    if sessions := summary["sessions"]:
        _show_sessions(sessions)
    _section(findings.SLO_HEADER, findings.slo_rows(summary["slo"]), text=4)
    _section(findings.MARGIN_HEADER, findings.margin_rows(summary.get("margins", [])), text=4)
    _show_groups("Tenant", summary["tenants"])
    _show_groups("Priority", summary["priorities"])
    if summary["attribution"]:
        _show_attribution(summary["attribution"])
    out.print()
    print_facts([*_hardware(summary), *wording.facts(summary)])
    out.print(f"\n{summary['launch_command']}")


def _hardware(summary: ReplaySummary) -> list[tuple[str, str]]:
    main, prefill = summary["layout"], summary["prefill_layout"]
    pools = {"Prefill layout": prefill, "Decode layout": main} if prefill else {"Layout": main}
    text = f"{wording.count(summary['gpus'], 'GPU')} in {wording.count(summary['nodes'], 'node')}"
    text += " at the peak" if summary["autoscaler"] else f"; {summary['gpu_hours']:,.2f} GPU-hours"
    if weights := summary["weights_gib"]:
        text += f"; {weights:,.1f} GiB of weights per {'decode ' if prefill else ''}GPU"
    return [("Hardware", text), *((name, _layout(pool)) for name, pool in pools.items())]


def _layout(pool: PoolLayout) -> str:
    sizes = (
        f"TP {pool['tp']}, DP {pool['dp']}, EP {pool['ep']}, {wording.count(pool['pp'], 'stage')}"
    )
    replicas, nodes = (
        wording.count(pool["replicas"], "replica"),
        wording.count(pool["nodes"], "node"),
    )
    return f"{replicas} at {sizes}, in {nodes}"


def _section(header: Sequence[str], rows: Sequence[Sequence[str]], text: int = 1) -> None:
    if rows:
        out.print()
        print_table(header, rows, text)


def _show_sessions(sessions: SessionSummary) -> None:
    durations = sessions["duration_s"]
    rows = [("Duration", *("–" if s is None else findings.duration(s) for s in durations.values()))]
    if slowdown := sessions["slowdown"]:
        rows.append(("Against an idle fleet", *(f"{each:,.2f}×" for each in slowdown.values())))
    _section((wording.count(sessions["count"], "session"), *durations), rows)
    if failed := sessions["count"] - sessions["completed"]:
        out.print(f"Left out: {failed:,} with a turn that was not served.")
    if (given_up := sessions["throughput_given_up"]) is not None:
        out.print(f"Clients gave up {given_up:.1%} of their throughput to the fleet's load.")


def _show_groups(title: str, groups: dict[str, GroupSummary]) -> None:
    if len(groups) < 2:
        return
    largest = sorted(groups, key=lambda name: -groups[name]["requests"]["offered"])[:GROUPS_SHOWN]
    rows = [
        (
            name,
            f"{group['requests']['offered']:,}",
            f"{group['requests']['rejected']:,}",
            *(
                wording.ms(ms["p99"])
                for ms in (group["ttft_ms"], group["tpot_ms"], group["e2e_ms"])
            ),
            wording.ms(group["longest_wait_ms"]),
        )
        for name, group in groups.items()
        if name in largest
    ]
    _section(
        (title, "offered", "rejected", "TTFT p99", "TPOT p99", "E2E p99", "longest wait"), rows
    )
    if len(groups) > len(rows):
        out.print(f"{len(groups) - len(rows):,} smaller ones are in --json.", style="dim")


def _show_attribution(found: Attribution) -> None:
    ttft, e2e = found["ttft"], found["e2e"]
    columns = [ttft["median"], ttft["slowest"], e2e["median"], e2e["slowest"]]
    rows = [
        (label, *(wording.ms(column[part] or None) for column in columns))
        for part, label in PARTS.items()
        if any(column[part] for column in columns)
    ]
    _section(("Time spent", "TTFT median", "slowest 1%", "E2E median", "slowest 1%"), rows)
    out.print(found["sentence"], style="bold")


def warn_of_each(summaries: dict[str, ReplaySummary]) -> None:
    warn_of_first(_merged({name: each["warnings"] for name, each in summaries.items()}))


def _merged(texts: dict[str, list[str]]) -> list[str]:
    """Each text once, everyone's first before anyone's second, with names unless all have it."""
    merged = []
    for text in dict.fromkeys(filter(None, chain(*zip_longest(*texts.values())))):
        names = [name for name, own in texts.items() if text in own]
        merged.append(text if len(names) == len(texts) else f"{', '.join(names)}: {text}")
    return merged


def _show_guesses(guesses: Sequence[str]) -> None:
    if guesses:
        out.print(wording.rests_on(guesses), style="yellow")


def show_comparison(description: str, summaries: dict[str, ReplaySummary]) -> None:
    if description:
        out.print(description, style="bold")
    _show_guesses(_merged({name: each["guesses"] for name, each in summaries.items()}))
    names = list(summaries)
    width = math.ceil(len(names) / math.ceil(len(names) / COLUMNS_SHOWN))
    for start in range(0, len(names), width):
        shown = names[start : start + width]
        columns = [wording.figures(summaries[name]) for name in shown]
        labels = dict.fromkeys(label for column in columns for label in column)
        _section(("", *shown), [(label, *(c.get(label, "–") for c in columns)) for label in labels])
    causes = {name: each["attribution"] for name, each in summaries.items()}
    _section(("", ""), [(name, cause["sentence"]) for name, cause in causes.items() if cause], 2)
