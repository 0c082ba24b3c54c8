"""Prometheus alerts: at the load where a plan breaks, on its objectives, and on lost replicas."""

import math
from collections.abc import Iterator
from typing import Any

from planner.deployment import Deployment
from planner.deployment.slo import Objective
from planner.manifests.fleet import Fleet, pool_name
from planner.manifests.kubernetes import FLEET_LABEL, POOL_LABEL, named
from planner.manifests.queries import METRICS, labels, scaled_on
from planner.metrics.results import BACKLOG, objective_of
from planner.sizing.results.plan import CapacityPlan

Rule = dict[str, Any]

_SHORTEST_S = 60  # a rate needs a few scrapes
_LONGEST_S = 86_400  # of a window that is worth evaluating all the time
_LATENCY_WINDOW_S = 300


def rule_file(fleet: Fleet, plan: CapacityPlan) -> dict[str, Any]:
    rules = [*_load(fleet, plan), *_latency(fleet, plan), *_replicas(fleet)]
    return {"groups": [{"name": fleet.name, "rules": rules}]}


def monitoring(fleet: Fleet, plan: CapacityPlan) -> list[dict[str, Any]]:
    """The same for the Prometheus Operator, with the scraping that the rules rely on."""
    source = f"__meta_kubernetes_pod_label_{POOL_LABEL}".replace(".", "_").replace("/", "_")
    endpoint = {
        "port": "http",
        "path": METRICS[fleet.deployment.scheduler].path,
        "interval": "15s",
        "relabelings": [
            {"targetLabel": "fleet", "replacement": fleet.name},
            {"targetLabel": "pool", "sourceLabels": [source]},
        ],
    }
    pools = {"key": POOL_LABEL, "operator": "In", "values": [*map(pool_name, fleet.pools)]}
    selector = {"matchLabels": {FLEET_LABEL: fleet.name}, "matchExpressions": [pools]}
    scraping = {"selector": selector, "podMetricsEndpoints": [endpoint]}
    return [
        named(fleet, "monitoring.coreos.com/v1", "PodMonitor") | {"spec": scraping},
        named(fleet, "monitoring.coreos.com/v1", "PrometheusRule")
        | {"spec": rule_file(fleet, plan)},
    ]


def _rule(fleet: Fleet, name: str, expr: str, summary: str, wait: str = "", **more: str) -> Rule:
    """Labels and annotations are templates, so none of them holds a user's text."""
    return {
        "alert": f"Servecast{name}",
        "expr": expr,
        **({"for": wait} if wait else {}),
        "labels": {"severity": "critical", "fleet": fleet.name, **more},
        "annotations": {"summary": summary},
    }


def _rate(fleet: Fleet, pool: Deployment, metric: str, window_s: float, by: str = "") -> str:
    series = f"rate({metric}{labels(fleet, pool)}[{math.ceil(window_s)}s])"
    return f"sum by ({by}) ({series})" if by else f"sum({series})"


def _planned_rates(plan: CapacityPlan) -> Iterator[tuple[str, float, float]]:
    """What is counted, a window, and its rate in the trace's busiest window of that length."""
    traffic = plan["traffic"]
    rate, span = traffic["requests_per_s"], traffic["span_s"]
    if plan["recommended"]["settings"].get("concurrency"):  # which ignores the arrival times
        return
    if rate["peak"] and _SHORTEST_S <= rate["peak_window_s"] < span:
        yield "requests", rate["peak_window_s"], rate["peak"]
    if 0 < span <= _LONGEST_S:
        # A fleet can absorb a burst that it could not carry for long.
        window = max(_SHORTEST_S, span)
        yield "requests", window, traffic["requests"] / span
        yield "prompt tokens", window, traffic["prompt_tokens"] / span
        yield "output tokens", window, traffic["output_tokens"] / span


def _load(fleet: Fleet, plan: CapacityPlan) -> Iterator[Rule]:
    counters, holds = METRICS[fleet.deployment.scheduler].counters, plan["holds_to_load"]
    past = "the plan breaks" if plan["breaks"] else "the plan was not tried"
    levels = [("LoadPastPlan", "critical", holds, f"beyond which {past}")]
    if holds > 1:
        levels.append(("HeadroomHalfUsed", "warning", (1 + holds) / 2, "half of its headroom"))
    for what, window, rate in _planned_rates(plan):
        pool = fleet.pools[0 if what == "prompt tokens" else -1]
        for name, severity, load, meaning in levels if what in counters else ():
            limit, over = f"{rate * load:.5g}", f"{math.ceil(window)}s"
            yield _rule(
                fleet,
                name,
                f"{_rate(fleet, pool, counters[what], window)} > {limit}",
                f"Over {limit} {what} a second for {over}: {load:.3g} times the planned "
                f"traffic, {meaning}.",
                severity=severity,
                counted=what,
                window=over,
            )


def _objectives(plan: CapacityPlan) -> list[Objective]:
    rows = (row for row in plan["recommended"]["predicted"]["slo"] if row["slo"] != BACKLOG)
    return list(dict.fromkeys(map(objective_of, rows)))


def _is_watched(fleet: Fleet, objective: Objective) -> bool:
    """A histogram knows neither tenants nor sessions, nor its largest sample."""
    histograms = METRICS[fleet.deployment.scheduler].histograms
    known = all(metric in histograms for metric, _ in objective.limits_ms)
    return known and not objective.scope and objective.percentile != 100


def _latency(fleet: Fleet, plan: CapacityPlan) -> Iterator[Rule]:
    for objective in filter(lambda each: _is_watched(fleet, each), _objectives(plan)):
        window = max(_SHORTEST_S, objective.window_s or _LATENCY_WINDOW_S)
        for metric, limit_ms in objective.limits_ms:
            name = METRICS[fleet.deployment.scheduler].histograms[metric]
            pool = fleet.pools[0 if metric == "ttft" else -1]
            if objective.percentile is None:
                parts = (_rate(fleet, pool, f"{name}_{part}", window) for part in ("sum", "count"))
                value = " / ".join(parts)
            else:
                buckets = _rate(fleet, pool, f"{name}_bucket", window, by="le")
                value = f"histogram_quantile({objective.percentile / 100:.12g}, {buckets})"
            yield _rule(
                fleet,
                "SloMissed",
                f"{value} > {limit_ms / 1000:.12g}",
                f"By the servers' own {metric} histogram, the fleet misses {objective}.",
                "2m",
                slo=str(objective),
                metric=metric,
            )


def _replicas(fleet: Fleet) -> Iterator[Rule]:
    metrics = METRICS[fleet.deployment.scheduler]
    for pool in fleet.pools:
        least = pool.autoscale.min if pool.autoscale else pool.replicas
        pods = least * (pool.nodes_per_replica if metrics.on_every_node else 1)
        yield _rule(
            fleet,
            "ReplicasMissing",
            f"(sum(up{labels(fleet, pool)}) or vector(0)) < {pods}",
            f"The {pool_name(pool)} pool has fewer than its {least} replicas, or is not scraped.",
            "10m",
            pool=pool_name(pool),
        )
    if rule := fleet.deployment.autoscale:
        yield _rule(
            fleet,
            "AtCeiling",
            f"{scaled_on(fleet, rule.metric)} > {rule.max * rule.target:.12g}",
            f"The autoscaler wants more than its {rule.max} replicas.",
            "5m",
            severity="warning",
        )


def alert_notes(fleet: Fleet, plan: CapacityPlan) -> Iterator[str]:
    if unwatched := [str(each) for each in _objectives(plan) if not _is_watched(fleet, each)]:
        yield f"The engine's metrics cannot show {', '.join(unwatched)}, so no alert watches that."
    if not any(_planned_rates(plan)):
        yield "The plan has no rate of arrivals to compare with, so there is no alert on load."
    elif fleet.deployment.autoscale:
        size = plan["recommended"]["replicas"]
        yield f"The alerts on load are for a fixed fleet of {size} replicas, not for the rule."
    elif fleet.deployment.closed_loop:
        yield "The alerts on load take the log's own pace, which sessions that wait may not keep."
    if fleet.deployment.prefill_replicas:
        yield "The alerts take TTFT from the prefill pool, which leaves out the proxy and transfer."
