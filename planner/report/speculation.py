"""Whether speculative decoding pays, in words and table rows."""

from planner.report.findings import Fact
from planner.report.wording import count, ms, speculation
from planner.sizing.results.plan import CapacityPlan
from planner.sizing.results.speculation import Speculation, SpeculationPoint

HEADER = ("Traffic", "Requests/s", "TPOT with drafts", "Without", "Batch with drafts", "Without")


def facts(plan: CapacityPlan) -> list[Fact]:
    found = plan.get("speculation")
    return [("Speculation", verdict(found))] if found else []


def verdict(found: Speculation) -> str:
    drafts = speculation(found["num_speculative_tokens"], found["acceptance_length"])
    return f"With {drafts} ({found['method']}), {_latency(found)}. {_capacity(found)}"


def rows(found: Speculation) -> list[tuple[str, ...]]:
    return [
        (
            f"{point['load']:g}×",
            f"{point['requests_per_s']:,.1f}",
            *(ms(each["tpot_ms"]) for each in (point["drafts"], point["plain"])),
            *(f"{each['batch_size']:,.1f}" for each in (point["drafts"], point["plain"])),
        )
        for point in found["curve"]
    ]


def _latency(found: Speculation) -> str:
    starts, stops = found["starts_paying"], found["stops_paying"]
    tried = f"{found['curve'][0]['load']:g}× to {_load(found['curve'][-1])}"
    if found["pays"] == "throughout":
        return f"drafts lower mean TPOT at every load tried, from {tried}"
    if found["pays"] == "never":
        return f"drafts do not pay: plain decoding does better from {tried}"
    phrases = [f"start paying at {_load(starts)}"] if starts else []
    if stops:
        phrases.append(f"stop paying at {_load(stops)}, beyond which plain decoding does better")
    elif starts:
        phrases.append(f"still pay at {found['curve'][-1]['load']:g}×, the most that was tried")
    return f"drafts {' and '.join(phrases) or f'pay at only some loads from {tried}'}"


def _load(point: SpeculationPoint) -> str:
    rate, batch = point["requests_per_s"], point["drafts"]["batch_size"]
    return f"{point['load']:g}× the traffic ({rate:,.1f} requests/s, batches of {batch:,.0f})"


def _capacity(found: Speculation) -> str:
    holds = {
        name: f"{load:g}×" if load else "no load" for name, load in found["holds_to_load"].items()
    }
    gpus = {
        name: count(n, "GPU") if n else "no number of GPUs" for name, n in found["gpus"].items()
    }
    return (
        f"This fleet holds the SLO to {holds['drafts']} with them and {holds['plain']} without. "
        f"At its layout, limits and margins it takes {gpus['drafts']} with them and "
        f"{gpus['plain']} without."
    )
