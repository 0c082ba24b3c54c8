"""The registry under its former name."""

from planner.engines.registry import ENGINES as DIALECTS

__all__ = ["DIALECTS"]
