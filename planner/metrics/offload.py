"""What host memory did for a replay."""

from planner.replay import Replay


def offload_hit_rate(replay: Replay) -> float:
    """The share of prompt tokens that were loaded from the host."""
    return int(replay.measured.loaded.sum()) / int(replay.requests["prompt"].sum())
