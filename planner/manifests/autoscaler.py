"""A scaling rule as KEDA's ScaledObject, from which it makes a HorizontalPodAutoscaler."""

import math
from collections.abc import Iterator
from typing import Any

from planner.deployment import Autoscale
from planner.engines.servers.autoscalers import INTERVAL, STARTUP
from planner.manifests.fleet import Fleet
from planner.manifests.queries import scaled_on

PROMETHEUS = "http://prometheus-operated.monitoring.svc:9090"
_LONGEST_WINDOW_S = 3600  # that an HPA takes


def scaled_object(fleet: Fleet, rule: Autoscale, workload: dict[str, Any]) -> dict[str, Any]:
    metadata = workload["metadata"]
    trigger = {
        "serverAddress": PROMETHEUS,
        "query": scaled_on(fleet, rule.metric),
        "threshold": f"{rule.target:.12g}",
        "ignoreNullValues": "false",  # or a fleet that is not scraped shrinks to its floor
    }
    window = min(math.ceil(rule.cooldown_s), _LONGEST_WINDOW_S)
    behavior = {"scaleDown": {"stabilizationWindowSeconds": window}}
    return {
        "apiVersion": "keda.sh/v1alpha1",
        "kind": "ScaledObject",
        "metadata": {
            "name": metadata["name"],
            "labels": metadata["labels"],
            "annotations": {
                STARTUP: f"{rule.startup_s:.12g}s",
                INTERVAL: f"{rule.interval_s:.12g}s",
            },
        },
        "spec": {
            "scaleTargetRef": {key: workload[key] for key in ("apiVersion", "kind")}
            | {"name": metadata["name"]},
            "minReplicaCount": rule.min,
            "maxReplicaCount": rule.max,
            "advanced": {"horizontalPodAutoscalerConfig": {"behavior": behavior}},
            "triggers": [{"type": "prometheus", "metricType": "AverageValue", "metadata": trigger}],
        },
    }


def autoscaler_notes(fleet: Fleet) -> Iterator[str]:
    if not (rule := fleet.deployment.autoscale):
        return
    yield (
        f"Scaling needs KEDA, and a Prometheus at {PROMETHEUS} that scrapes as monitoring.yaml "
        f"says. The rule was planned for replicas that serve {rule.startup_s:g} s after they are "
        "asked for, with their node, image and weights. A scrape's delay comes on top."
    )
    if rule.interval_s != Autoscale.interval_s:
        yield (
            f"The rule acts every {rule.interval_s:g} s. No manifest can say that: it is the "
            "cluster's --horizontal-pod-autoscaler-sync-period, by default 15 s."
        )
    if rule.cooldown_s > _LONGEST_WINDOW_S:
        yield f"The cooldown is cut to {_LONGEST_WINDOW_S} s, the longest that Kubernetes takes."
    if fleet.deployment.scheduler == "trtllm":
        yield (
            "TensorRT-LLM 1.2 does not export its KV cache's use. The rule needs a later image."
            if rule.metric == "kv"
            else "TensorRT-LLM 1.2 has no gauges of requests. The rule follows a mean over those "
            "that ended in the last minute, so it acts later than the replay's."
        )
