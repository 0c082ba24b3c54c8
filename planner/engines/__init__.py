"""The serving engines: their defaults, flags, memory rules and launch lines."""

from planner.engines.capacity import Capacity, capacity
from planner.engines.defaults import deploy, resolve_names
from planner.engines.launch import launch_command

__all__ = ["Capacity", "capacity", "deploy", "launch_command", "resolve_names"]
