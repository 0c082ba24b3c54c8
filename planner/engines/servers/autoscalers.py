"""The `--autoscale` rule of a KEDA ScaledObject or a HorizontalPodAutoscaler."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from planner.deployment import Autoscale
from planner.engines.servers.containers import Document, as_list, as_map, at
from planner.errors import InputError

# Annotations. An autoscaler is not told how long a start takes, and its period is the cluster's.
STARTUP, INTERVAL = "servecast/startup", "servecast/interval"
_KEDA_MOST = "100"  # its default maxReplicaCount
# The engines' gauges. TensorRT-LLM's seconds spent in each second are mean numbers of requests.
_GAUGES = {
    "running": r"num_requests_running|num_running_reqs",
    "waiting": r"num_requests_waiting|num_\w*queue_reqs|trtllm_request_queue_time_seconds_sum",
    "requests": r"trtllm_e2e_request_latency_seconds_sum",
    "kv": r"(kv|gpu)_cache_usage_perc|token_usage|kv_cache_utilization",
}
_LABELS = r'\{(?:"(?:\\.|[^"\\])*+"|[^"}])*+\}'
_TERM = r"sum\((?:[\w:]+|rate\([\w:]+\[\w+\]\))\)"
_TOTAL = re.compile(rf"{_TERM}(?:\+{_TERM})*(?:/\d+)?|sum\([\w:]+(?:\+[\w:]+)+\)")


def rule_for(
    objects: Sequence[Document], scalable: Mapping[str, bool]
) -> tuple[str | None, list[str]]:
    """The rule for the workloads of these names, and warnings. Only some may be `scalable`."""
    scalers = [
        each
        for each in objects
        if each.get("kind") in ("ScaledObject", "HorizontalPodAutoscaler")
        and _target(each) in ("", *scalable)
    ]
    if not scalers:
        return None, []
    try:
        if len(scalers) > 1:
            raise InputError("There are several.")
        if not scalable.get(_target(scalers[0]), all(scalable.values())):
            raise InputError("It scales a prefill pool, or pods that each hold several replicas.")
        keda = scalers[0]["kind"] == "ScaledObject"
        stated, behavior = (_keda if keda else _hpa)(as_map(scalers[0].get("spec")))
        startup = at(scalers[0], "metadata", "annotations", STARTUP)
        if window := at(behavior, "scaleDown", "stabilizationWindowSeconds"):
            stated["cooldown"] = f"{window}s"
        stated |= {"startup": startup} if startup else {}
        if interval := at(scalers[0], "metadata", "annotations", INTERVAL):
            stated["interval"] = interval
        rule = Autoscale.parse(",".join(f"{key}={value}" for key, value in stated.items()))
    except InputError as error:
        return None, [
            f"An autoscaler is in the file, but a fixed number of replicas is replayed. {error} "
            "--autoscale gives a rule."
        ]
    warnings = []
    if not startup:
        warnings.append(
            f"The autoscaler's replicas are taken to start in {rule.startup_s:g} s. Give "
            f"--autoscale {rule} with your own startup."
        )
    limits = as_map(at(behavior, "scaleDown")).keys() - {"stabilizationWindowSeconds"}
    if limits or at(behavior, "scaleUp"):
        warnings.append("The autoscaler's own policies for scaling are replayed as the defaults.")
    return str(rule), warnings


def _target(scaler: Document) -> str:
    return str(at(scaler, "spec", "scaleTargetRef", "name") or "")


def _keda(spec: Document) -> tuple[dict[str, Any], Any]:
    trigger = _only(spec.get("triggers"))
    query = re.sub(rf"{_LABELS}|\s", "", str(at(trigger, "metadata", "query")))
    modified = at(spec, "advanced", "scalingModifiers") or trigger.get("metricType") == "Value"
    if modified or not _TOTAL.fullmatch(query):
        raise InputError("Its trigger is not a plain sum over the replicas.")
    stated = {
        "min": spec.get("minReplicaCount", "0"),
        "max": spec.get("maxReplicaCount", _KEDA_MOST),
        "metric": _metric(query),
        "target": at(trigger, "metadata", "threshold"),
    }
    if "/" in query and stated["metric"] != "kv":  # which is divided among a replica's ranks
        raise InputError("Its trigger is not a plain sum over the replicas.")
    return stated, at(spec, "advanced", "horizontalPodAutoscalerConfig", "behavior")


def _hpa(spec: Document) -> tuple[dict[str, Any], Any]:
    metric = _only(spec.get("metrics"))
    source = metric.get("pods") or metric.get("external")
    name = _metric(str(at(source, "metric", "name")))
    if not (target := re.fullmatch(r"([\d.]+)(m?)", str(at(source, "target", "averageValue")))):
        raise InputError("Its target is no average for each replica.")
    stated = {"min": spec.get("minReplicas", "1"), "max": spec.get("maxReplicas"), "metric": name}
    return stated | {"target": target[1] + ("e-3" if target[2] else "")}, spec.get("behavior")


def _only(metrics: Any) -> Document:
    if len(listed := as_list(metrics)) != 1:
        raise InputError("It does not follow exactly one metric.")
    return as_map(listed[0])


def _metric(text: str) -> str:
    named = {name for name, pattern in _GAUGES.items() if re.search(pattern, text)}
    if named == {"running", "waiting"}:
        return "requests"
    if len(named) != 1 or "running" in named:
        raise InputError("It follows none of running plus waiting requests, waiting ones, or KV.")
    return named.pop()
