"""What a report says, in order. HTML and Markdown are both drawn from this."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from planner.engines.gateways import difference, gateway_for
from planner.manifests.contents import NOT_RUN, contents
from planner.metrics.results import BACKLOG
from planner.report import (
    agents,
    autoscaling,
    cache_charts,
    charts,
    decision,
    findings,
    rivals,
    speculation,
)
from planner.report.findings import Fact, duration, money
from planner.report.wording import count, latency_table, ms, prefix_hits, rests_on
from planner.sizing.results.plan import CapacityPlan

MAX_PANELS = 6
MAX_ROWS = 48


@dataclass(frozen=True)
class Block:
    kind: Literal[
        "heading", "text", "caution", "code", "tiles", "facts", "items", "table", "charts"
    ]
    body: Any
    header: Sequence[str] = ()


@dataclass(frozen=True)
class Section:
    id: str
    heading: str
    blocks: list[Block]


def title(plan: CapacityPlan) -> str:
    fleet = plan["recommended"]
    model = (
        f" {'with' if agents.for_whom(plan) else 'for'} {fleet['model']}" if fleet["model"] else ""
    )
    whom = agents.for_whom(plan)
    return findings.size_in_nodes(fleet) + model + whom + findings.short_margin(plan)


def byline(plan: CapacityPlan) -> str:
    name = f" {plan['name']}" if plan.get("name") else ""
    return f"Capacity plan{name} · {plan['created'][:10]} · servecast {plan['servecast']}"


def outline(plan: CapacityPlan) -> list[Section]:
    """A section with nothing to say is left out."""
    sections = [
        Section("decision", "", [*_decision(plan), *_running(plan)]),
        Section("warnings", "Warnings", [*_warnings(plan)]),
        Section("alternatives", "What the alternatives would take", [*_alternatives(plan)]),
        Section("autoscaling", "Autoscaling", [*_autoscaling(plan)]),
        Section("stress", "Margins, and what breaks them", [*_stress(plan)]),
        Section("traffic", "Traffic", [*_traffic(plan)]),
        Section("load", "Latency against load", [*_load(plan)]),
        Section("caching", "GPUs against hit rate and host memory", [*_caching(plan)]),
        Section("speculation", "Where speculation pays", [*_speculation(plan)]),
        Section(
            "frontier", "Cost against latency, and why the runners-up lost", [*_frontier(plan)]
        ),
        Section("latency", "Latency over time", [*_latency(plan)]),
        Section("tail", "Where the tail comes from", [*_tail(plan)]),
        Section("manifests", "Deploy it", [*_manifests(plan)]),
        Section("assumptions", "Assumptions", [*_assumptions(plan)]),
        Section("step_costs", "Where the step costs come from", [*_step_costs(plan)]),
        Section("reproduce", "Reproduce it", [*_reproduce(plan)]),
    ]
    return [section for section in sections if section.blocks]


def _decision(plan: CapacityPlan) -> Iterator[Block]:
    """The first page, for whoever signs."""
    fleet = plan["recommended"]
    if guesses := plan.get("guesses"):
        yield Block("caution", f"{rests_on(guesses)} The warnings below say what to do.")
    output = f"{money(fleet['cost_per_million_output_tokens'])} per million output"
    output = f"{findings.cost_basis(fleet)}; {output}" if fleet["cost_per_month"] else "no price"
    yield Block(
        "tiles",
        [
            ("To buy", count(fleet["gpus"], "GPU"), fleet["gpu_label"]),
            ("Cost a month", money(fleet["cost_per_month"]), findings.price(fleet)),
            ("Per million tokens", money(fleet["cost_per_million_tokens"]), output),
        ],
    )
    if renting := decision.renting(plan):
        yield Block("facts", renting)
    yield Block("heading", f"Why {fleet['gpus']:,}")
    yield Block("table", decision.adding_up(plan), decision.SUM_HEADER)
    yield Block("heading", "How sure it is")
    yield Block("text", decision.range_of_need(plan))
    yield Block("facts", decision.sources(plan))
    yield Block("heading", "What it rests on")
    yield Block("facts", decision.basis(plan))


def _running(plan: CapacityPlan) -> Iterator[Block]:
    fleet = plan["recommended"]
    yield Block("heading", "How to run it")
    yield Block(
        "text",
        f"Run {findings.layout(fleet)} behind {findings.router(fleet)}. {findings.margins(plan)}",
    )
    yield Block("table", findings.slo_rows(fleet["predicted"]["slo"]), findings.SLO_HEADER)
    yield Block("text", "Start each replica with:")
    yield Block("code", fleet["launch_command"])
    chosen = [*rivals.why_this_layout(plan), *rivals.why_these_limits(plan)]
    if why := [*agents.facts(plan), *chosen, *speculation.facts(plan)]:
        yield Block("facts", why)


def _manifests(plan: CapacityPlan) -> Iterator[Block]:
    if files := contents(plan):
        name = shlex.quote(plan.get("name") or "NAME")
        yield Block("text", f"Once the plan is saved, this writes the files below. {NOT_RUN}")
        yield Block("code", f"servecast plans show --manifests deploy -- {name}")
        yield Block("table", list(files.items()), ("File", "Holds"))
        fleet = plan["recommended"]
        gateway = gateway_for(fleet["scheduler"], bool(fleet["prefill_replicas"]))
        if fleet["gpus"] > fleet["tp"] and (differs := difference(gateway, fleet["router"])):
            yield Block("text", differs)


def _warnings(plan: CapacityPlan) -> Iterator[Block]:
    if plan["warnings"]:
        yield Block("items", plan["warnings"])


def _alternatives(plan: CapacityPlan) -> Iterator[Block]:
    if rows := rivals.alternative_rows(plan):
        yield Block(
            "text",
            "Each value that was searched has a search of its own, with the same headroom and "
            "spares. Its margin for slower steps follows its own error band.",
        )
        yield Block("table", rows, rivals.ALTERNATIVE_HEADER)


def _autoscaling(plan: CapacityPlan) -> Iterator[Block]:
    if not (found := plan.get("autoscaling")):
        return
    marks = {"fixed, to do the same": found["fixed_replicas"]}
    if found["reserved_replicas"] != found["fixed_replicas"]:
        marks["reserved"] = found["reserved_replicas"] or 0
    yield Block("facts", autoscaling.facts(plan))
    yield Block("charts", ([partial(autoscaling.chart, found["series"], marks)], []))
    yield Block("table", findings.slo_rows(found["predicted"]["slo"]), findings.SLO_HEADER)
    if len(found["rules_tried"]) > 1:
        yield Block("table", autoscaling.rows(found), autoscaling.HEADER)
    yield Block(
        "text",
        "GPUs are paid for from when they are asked for until they have drained, and are taken to "
        "be available at once. The rule is tuned to this trace, and a steeper rise may beat it. "
        "To check it on other days, replay them with:",
    )
    yield Block("code", found["replay_command"])


def _stress(plan: CapacityPlan) -> Iterator[Block]:
    yield Block("facts", [findings.minimum(plan), *findings.stress_results(plan)])
    if plan["current"] and plan["current"]["fix"]:
        yield Block("text", "To fix today's fleet, restart each replica with:")
        yield Block("code", plan["current"]["fix"]["launch_command"])
    if not (schedule := plan["schedule"]):
        return
    rows = [
        (
            findings.clock(p["start_s"]),
            f"{p['requests_per_s']:,.2f}",
            str(p["replicas"] or "no number"),
        )
        for p in schedule["periods"]
    ]
    header = ("From", "Requests per second", "Replicas, if judged alone")
    chart = partial(charts.schedule, schedule, plan["recommended"]["replicas"])
    yield Block(
        "text",
        "Below is a stricter test than the SLO: each period is replayed alone and must meet it by "
        "itself, with the same settings and margins. A busy one may then need more than the fleet "
        "to buy; --slo-window sizes for that. The saving assumes that replicas start at once and "
        "cost nothing when stopped.",
    )
    yield Block("charts", ([chart], rows[:MAX_ROWS]), header)


def _traffic(plan: CapacityPlan) -> Iterator[Block]:
    traffic = plan["traffic"]
    rate = traffic["requests_per_s"]
    text = f"{count(traffic['requests'], 'request')} in {duration(traffic['span_s'])}"
    if rate["peak"]:
        text += (
            f": {rate['mean']:,.1f} a second on average, and {rate['peak']:,.1f} in the busiest "
            f"{duration(rate['peak_window_s'])}"
        )
    if sessions := traffic.get("sessions"):
        text += f". They are the turns of {count(sessions, 'session')}"
    lengths = {"Prompts": traffic["prompt_length"], "Outputs": traffic["output_length"]}
    for name, length in lengths.items():
        text += f". {name} average {length['mean']:,.0f} tokens (p99 {length['p99']:,.0f})"
    if traffic["skipped"]:
        text += ". Left out: " + ", ".join(f"{n:,} {why}" for why, n in traffic["skipped"].items())
    yield Block("text", text + ".")
    drawn = [charts.arrivals] if traffic["rate_series"] else []
    yield Block("charts", ([partial(chart, traffic) for chart in (*drawn, charts.lengths)], []))


def _load(plan: CapacityPlan) -> Iterator[Block]:
    if not plan["traffic"]["span_s"]:  # playing it faster changes nothing
        return
    curve = plan["load_curve"]
    names = [check["slo"] for check in curve[0]["slo"]]
    panels = [partial(charts.latency_against_load, curve, i) for i in range(len(names))]
    rows = [(f"{point['load']:g}×", *map(findings.predicted, point["slo"])) for point in curve]
    behind = plan["breaks"] is not None and plan["breaks"]["first"] == BACKLOG
    beyond = "; beyond that it falls behind, and a longer trace would miss" if behind else ""
    yield Block(
        "text",
        f"The recommended fleet at the central step cost, {agents.other_loads(plan)}. "
        f"It holds up to {plan['holds_to_load']:g}×{beyond}.",
    )
    yield Block("charts", (panels[:MAX_PANELS], rows), ("Traffic", *names))


def _caching(plan: CapacityPlan) -> Iterator[Block]:
    if not (found := plan.get("caching")) or len(found["options"]) < 2:
        return
    text = (
        "The recommended layout and limits, sized with the same margins under each setup. The plan "
        "takes the least host memory, and then the simplest router, that needs fewest GPUs, unless "
        "a fuller setup carries a fifth more traffic on them. Its choice is ringed."
    )
    drawn = [cache_charts.gpus_against_hits]
    if len({option["kv_offloading_size"] for option in found["options"]}) > 1:
        drawn.append(cache_charts.gpus_against_host_memory)
    elif found["host_gib_per_node"]:
        text += f" {found['host_gib_per_node']:,.0f} GiB of host memory a node would add no hits."
    yield Block("text", text)
    yield Block("charts", ([partial(chart, found) for chart in drawn], []))
    yield Block("table", agents.cache_rows(found), agents.CACHE_HEADER)


def _speculation(plan: CapacityPlan) -> Iterator[Block]:
    if not (found := plan.get("speculation")):
        return
    yield Block(
        "text",
        f"The recommended fleet at the central step cost, {agents.other_loads(plan)}. "
        "Drafts pay where mean TPOT is lower with them, up to any load from which only plain "
        "decoding meets the SLO. The acceptance length is taken to be the same under every load.",
    )
    yield Block("charts", ([partial(charts.speculation, found)], []))
    yield Block("table", speculation.rows(found), speculation.HEADER)


def _frontier(plan: CapacityPlan) -> Iterator[Block]:
    search, candidates = plan["search"], plan["candidates"]
    goal = "lowest cost" if search["minimized"] == "cost" else "fewest GPUs"
    yield Block(
        "text",
        f"The search looked for the {goal} among {count(search['designs'], 'design')}, in "
        f"{count(search['replays'], 'replay')}. Among equals it took the simplest layout, and then "
        "the fewest changed limits. Below are the nearest rivals without margins, at the central "
        "step cost, most sized with a few likely limits. The recommended fleet is ringed.",
    )
    yield Block("charts", ([partial(charts.frontier, candidates)], []))
    rows = [
        (
            f"{fleet['gpus']:,}",
            f"{count(fleet['replicas'], 'replica')}, {rivals.family(fleet, candidates)}",
            f"{fleet['max_num_seqs']} / {findings.budget(fleet)}",
            money(fleet["cost_per_month"]),
            rivals.outcome(fleet),
        )
        for fleet in candidates
    ]
    yield Block("table", rows, ("GPUs", "Fleet", "Seqs / tokens", "A month", "Outcome"))
    if search["left_out"]:
        yield Block("items", [f"Left out: {why}" for why in search["left_out"]])


def _latency(plan: CapacityPlan) -> Iterator[Block]:
    predicted, span = plan["recommended"]["predicted"], plan["traffic"]["span_s"]
    panels = [partial(charts.latency_over_time, line, span) for line in plan["timeline"]]
    header, rows = latency_table(predicted, "Whole trace")
    yield Block("charts", (panels[:MAX_PANELS], []))
    yield Block("table", rows, header)
    if sessions := predicted.get("sessions"):
        header, rows = agents.session_table(sessions)
        yield Block("table", rows, header)


def _tail(plan: CapacityPlan) -> Iterator[Block]:
    if not (found := plan.get("attribution")):
        return
    labels, ttft, e2e = found["labels"], found["ttft"], found["e2e"]
    named = {"Time to first token": ttft, "End to end": e2e}
    panels = [partial(charts.attribution, split, labels, name) for name, split in named.items()]
    columns = [ttft["median"], ttft["slowest"], e2e["median"], e2e["slowest"]]
    rows = [
        (label, *(ms(column[part]) for column in columns))
        for part, label in labels.items()
        if any(column[part] for column in columns)
    ]
    header = ("Part", "TTFT, median", "TTFT, slowest 1%", "E2E, median", "E2E, slowest 1%")
    yield Block("text", found["sentence"])
    yield Block("charts", (panels, rows), header)


def _step_costs(plan: CapacityPlan) -> Iterator[Block]:
    yield Block("facts", _provenance(plan))
    if plan["profile"]["provenance"]:
        yield Block("items", plan["profile"]["provenance"])


def _reproduce(plan: CapacityPlan) -> Iterator[Block]:
    inputs = plan["reproduce"]
    yield Block("code", inputs["command"])
    promises = " under each of its margins" if "check_command" in plan else ""
    yield Block(
        "text", f"To check only the recommended fleet{promises}, which exits with 3 if it misses:"
    )
    yield Block("code", plan.get("check_command", plan["recommended"]["replay_command"]))
    hashes = [*inputs["files"].items(), ("Requests as replayed", inputs["trace_sha256"])]
    yield Block(
        "table", [*hashes, ("Step costs", inputs["step_cost_sha256"])], ("Input", "SHA-256")
    )


def _assumptions(plan: CapacityPlan) -> Iterator[Block]:
    fleet, model = plan["recommended"], plan["model"]
    sending, growth = agents.assumed_of_clients(plan)
    found = [
        sending,
        f"Each replica batches by the rules of {plan['engine']}. Latency is timed from arrival at "
        "the server, without the network. A request that is not served misses the SLO.",
        growth,
    ]
    if model:
        weights = "16-bit" if model["quantization"] == "none" else model["quantization"]
        cache = "fp8" if model["kv_cache_dtype"] == "fp8" else "16-bit"
        found.append(
            f"{model['name']} has {weights} weights and a {cache} KV cache, and takes requests of "
            f"up to {model['max_model_len']:,} tokens."
        )
    if tokens := fleet["predicted"]["kv_capacity_tokens"]:
        holder = "Each data-parallel rank" if fleet.get("dp", 1) > 1 else "A replica"
        found.append(f"{holder} caches {tokens:,} tokens. Compare that with its start-up log.")
    if plan["traffic"]["tokens_per_hash"]:
        found.append(f"Cache hits are {prefix_hits(fleet['predicted'])}.")
    else:
        found.append("The trace does not say which prompts start alike, so none share a prefix.")
    if fleet["cost_per_month"]:
        whose = "whole log's" if fleet.get("cost_is_of_whole_log") else "trace's"
        found.append(
            f"A month is 730 hours at {findings.price(fleet)}. Cost per token assumes the {whose} "
            "mean rate around the clock."
        )
    if drafts := fleet["settings"].get("num_speculative_tokens"):
        found.append(
            f"Each decode step verifies {count(drafts, 'draft token')} and emits "
            f"{fleet['settings']['acceptance_length']:g} tokens on average, as you stated. Check "
            "that against the mean acceptance length in your server's log."
        )
    yield Block("items", found)


def _provenance(plan: CapacityPlan) -> list[Fact]:
    profile, facts = plan["profile"], [findings.basis(plan)]
    if covered := profile["coverage"]:
        facts.append(
            (
                "Covered range",
                f"steps of up to {covered['tokens']:,} tokens and {covered['sequences']:,} "
                f"sequences; {profile['time_outside_range']:.1%} of simulated time was outside it",
            )
        )
    if errors := profile["held_out_error"]:
        facts.append(("Held-out error", ", ".join(f"{k} {e:.1%}" for k, e in errors.items())))
    return facts
