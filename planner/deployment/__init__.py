"""Frozen descriptions of a fleet and of an SLO."""

from planner.deployment.autoscale import Autoscale
from planner.deployment.duration import duration_ms
from planner.deployment.engine_settings import EngineSettings
from planner.deployment.layout import ParallelLayout
from planner.deployment.parse import parse_value, plain_kind
from planner.deployment.pool import Pool
from planner.deployment.setting import MAX_COUNT, MAX_REPLICAS, NAMED, NO_BUDGET, flag
from planner.deployment.spec import Deployment
from planner.deployment.version import Release, release_of

__all__ = [
    "MAX_COUNT",
    "MAX_REPLICAS",
    "NAMED",
    "NO_BUDGET",
    "Autoscale",
    "Deployment",
    "EngineSettings",
    "ParallelLayout",
    "Pool",
    "Release",
    "duration_ms",
    "flag",
    "parse_value",
    "plain_kind",
    "release_of",
]
