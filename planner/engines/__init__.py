"""The serving engines: their defaults, flags, memory rules and launch lines."""

from planner.engines.capacity import Capacity, capacity
from planner.engines.defaults import deploy, resolve_names
from planner.engines.engine import Engine
from planner.engines.launch import launch_command
from planner.engines.registry import ENGINES, SCHEDULERS, engine_of, sorts_for_top_p

__all__ = [
    "ENGINES",
    "SCHEDULERS",
    "Capacity",
    "Engine",
    "capacity",
    "deploy",
    "engine_of",
    "launch_command",
    "resolve_names",
    "sorts_for_top_p",
]
