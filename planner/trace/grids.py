"""The earlier name of `tabular`, which calibration imports."""

from planner.trace.tabular import BLOCK, read_delimited

__all__ = ["BLOCK", "read_delimited"]
