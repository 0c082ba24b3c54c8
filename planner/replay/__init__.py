"""Replays a trace on a deployment: typed inputs to arrays, and arrays to results."""

from planner.replay.clients import ClosedLoop
from planner.replay.result import Replay, explains_quickly, replay

__all__ = ["ClosedLoop", "Replay", "explains_quickly", "replay"]
