"""Sessions, waiting clients and the cache that they need, in words and table rows."""

from planner.metrics.results import SessionSummary
from planner.report.findings import Fact, duration, size
from planner.report.wording import Marked, Row, count
from planner.sizing.results.agents import CacheOption, CacheSearch, SessionCapacity, WaitingClients
from planner.sizing.results.fleets import FleetSpec
from planner.sizing.results.plan import CapacityPlan

CACHE_HEADER = ("Router", "--kv-offloading-size", "Host memory a node", "Prefix hits", "GPUs")


def facts(plan: CapacityPlan) -> list[Fact]:
    found = []
    if clients := plan.get("clients"):
        found.append(("Clients", _clients(clients)))
    if capacities := plan.get("session_capacity"):
        found.append(("Sessions", _carried(plan["recommended"], capacities["recommended"])))
        if capacities["current"] and plan["current"]:
            found.append(("Sessions today", _carried(plan["current"], capacities["current"])))
    if (caching := plan.get("caching")) and len(caching["options"]) > 1:
        found.append(
            ("Cache", _cache(caching, plan["recommended"]["predicted"]["prefix_hit_rate"]))
        )
    if ends := plan.get("gpus_range_reuse"):
        found.append(("Unknown reuse", _reuse(*ends)))
    return found


def for_whom(plan: CapacityPlan) -> str:
    """For a headline."""
    if active := plan["traffic"].get("active_sessions"):
        return f" for {count(active, 'active session')}"
    clients = plan["recommended"]["settings"].get("concurrency")
    return f" for {count(clients, 'client')}" if clients else ""


def _clients(clients: WaitingClients) -> str:
    text = f"wait for their answers, and get {clients['requests_per_s']:,.2f} a second."
    if (given_up := clients["throughput_given_up"]) is not None:
        text += f" They give up {given_up:.1%} of the throughput that an idle fleet would allow."
    if guard := clients["default_objective"]:
        text += f" The SLO has no objective on sessions, so the plan added {guard}."
    return text


def _carried(fleet: FleetSpec, found: SessionCapacity) -> str:
    most, slow = found["active_sessions"], found["at_slow_end"]
    if not most:
        return f"{size(fleet)} misses the SLO even with one active session."
    reach = "up to" if found["limit_found"] else "at least"
    text = f"{size(fleet)} meets the SLO with {reach} {count(most, 'active session')}"
    return f"{text}, or {slow:,} at the slow end of the error band." if slow < most else f"{text}."


def _cache(caching: CacheSearch, hit_rate: float) -> str:
    plain, chosen = caching["options"][0], _chosen(caching)
    text = f"{_setup(chosen)} hits {hit_rate:.0%} of prompt tokens."
    if chosen is plain:
        return f"{text} Nothing else that was tried saves GPUs or clearly adds headroom."
    simpler = [plain] if chosen["router"] != plain["router"] else []
    if chosen["kv_offloading_size"]:
        simpler.insert(0, next(o for o in caching["options"] if o["router"] == chosen["router"]))
    for other in (other for other in simpler if other is not chosen):
        gpus = other["gpus"]
        needs = (
            f"takes {count(gpus, 'GPU')}"
            if gpus
            else f"misses even on {caching['most_gpus']:,} GPUs"
        )
        text += f" Under {_setup(other)}, the same design {needs}."
    return text


def _chosen(caching: CacheSearch) -> CacheOption:
    return next(option for option in caching["options"] if option["recommended"])


def _setup(option: CacheOption) -> str:
    gib = option["host_gib_per_node"]
    memory = f"{gib:,.0f} GiB of host memory a node" if gib else "no host memory"
    return f"{option['router']} with {memory}"


def _reuse(low: int, high: int) -> str:
    return (
        f"the minimum is {count(high, 'GPU')} if no prompts share a prefix, and {low:,} if they "
        "share all that their lengths allow."
    )


def cache_rows(caching: CacheSearch) -> list[Row]:
    def gpus(option: CacheOption) -> str:
        text = f"{option['gpus']:,}" if option["gpus"] else f"misses on {caching['most_gpus']:,}"
        return Marked(f"{text}, recommended", "met") if option["recommended"] else text

    return [
        (
            option["router"],
            f"{option['kv_offloading_size']:g}" if option["kv_offloading_size"] else "–",
            f"{option['host_gib_per_node']:,.0f} GiB" if option["host_gib_per_node"] else "–",
            "–" if option["prefix_hit_rate"] is None else f"{option['prefix_hit_rate']:.1%}",
            gpus(option),
        )
        for option in caching["options"]
    ]


def session_table(sessions: SessionSummary) -> tuple[Row, list[Row]]:
    """Its header and rows."""
    durations = sessions["duration_s"]
    rows = [("Duration", *("–" if s is None else duration(s) for s in durations.values()))]
    if slowdown := sessions["slowdown"]:
        rows.append(("Against an idle fleet", *(f"{each:,.2f}×" for each in slowdown.values())))
    return (count(sessions["count"], "session"), *durations), rows


def other_loads(plan: CapacityPlan) -> str:
    """How the plan made less and more traffic."""
    if plan["recommended"]["settings"].get("concurrency"):
        return "with fewer and more clients"
    if _has_turns(plan):
        return "with fewer and more sessions"
    return "with the trace played slower and faster"


def _has_turns(plan: CapacityPlan) -> bool:
    turns = plan["traffic"].get("session_turns")
    return bool(turns and turns["max"] > 1)


def assumed_of_clients(plan: CapacityPlan) -> tuple[str, str]:
    """When they send, and what more traffic means."""
    sending = "Clients send at the same times however slow the replies"
    growth = "Growth plays the trace faster, so its bursts get shorter as well as denser."
    if _has_turns(plan):
        growth = "Headroom and growth are more sessions, each at its own pace."
    if clients := plan.get("clients"):
        sending = "Clients send each turn after the answer before it and a pause"
        if clients["concurrency"]:
            sending = "Clients send each request as their last one ends"
            growth = "Headroom and growth are more clients."
    return f"Future traffic looks like this trace. {sending}, and do not retry.", growth
