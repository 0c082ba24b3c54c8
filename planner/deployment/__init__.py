"""Frozen descriptions of a fleet and of an SLO."""

from planner.deployment.spec import MAX_REPLICAS, NO_BUDGET, Deployment, flag

__all__ = ["MAX_REPLICAS", "NO_BUDGET", "Deployment", "flag"]
