"""Which files a plan has. This needs neither its model nor its GPU to be at hand."""

import math

from planner.engines.servers.fleet import KUBERNETES_FILE
from planner.errors import InputError
from planner.manifests.containers import SERVED
from planner.sizing.results.plan import CapacityPlan

MONITORING_FILE, ALERTS_FILE, COMPOSE_FILE = "monitoring.yaml", "alerts.yaml", "compose.yaml"
FILES = (KUBERNETES_FILE, MONITORING_FILE, ALERTS_FILE, COMPOSE_FILE)
NOT_RUN = "These files have not been run on a GPU cluster."


def check_engine(scheduler: str | None) -> None:
    if scheduler and scheduler not in SERVED:
        raise InputError(
            f"There are no manifests for {scheduler}. Plan with --scheduler {' or '.join(SERVED)}."
        )


def contents(plan: CapacityPlan) -> dict[str, str]:
    """What each file is for. Empty for an engine that has none."""
    fleet = plan["recommended"]
    if fleet["scheduler"] not in SERVED:
        return {}
    scales = (scaling := plan.get("autoscaling")) and scaling["met"]
    files = {
        KUBERNETES_FILE: "The servers, their router and Service"
        + (", and the scaling rule for KEDA" if scales else ""),
        MONITORING_FILE: "Scraping and alerts, for the Prometheus Operator",
        ALERTS_FILE: "The same alerts, as a plain rule file",
    }
    nodes = fleet.get("nodes") or math.ceil(fleet["gpus"] / 8)
    if nodes == 1:
        files[COMPOSE_FILE] = "The fleet on one machine, for Docker Compose"
    elif nodes <= fleet["replicas"] and not fleet["prefill_replicas"]:
        files[COMPOSE_FILE] = "One node's replicas, for Docker Compose"
    return files
