"""Composed step costs beside whole steps of vLLM on B300, to which nothing was fitted.

python -m calibration.steps.reference REFERENCE_DATA
"""

import sys
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from calibration.steps.composed import engine_ms
from calibration.steps.importers import read_steps
from calibration.steps.regression import phases
from calibration.steps.windows import with_windows
from planner.cost.select import Costs
from planner.cost.work import largest_graph
from planner.engines import deploy

COMPILING_MS = 1000  # a longer step was compiling a kernel
MAX_NUM_SEQS, MAX_NUM_BATCHED_TOKENS = 128, 2048


class Timed(NamedTuple):
    file: str
    model: str
    tp: int
    dp: int = 1
    kv_cache_dtype: str = "auto"


_QWEN = "qwen3.5-35b-a3b"  # Qwen3.6-35B-A3B has its shape
FILES = (
    *(Timed(f"b300_qwen3-32b_tp{tp}_ep1", "qwen3-32b", tp) for tp in (1, 2, 8)),
    Timed("more/b300_qwen3.6-35b-a3b_tp1_ep1", _QWEN, 1),
    Timed("b300_qwen3.6-35b-a3b_tp2_ep2", _QWEN, 2),
    Timed("more/b300_qwen3.6-35b-a3b_tp4_ep4", _QWEN, 4),
    Timed("more/b300_qwen3.6-35b-a3b_tp1_dp4_ep4", _QWEN, 1, 4),
    Timed("more/b300_deepseek-v4-flash_tp4_ep4", "deepseek-v4-flash", 4, 1, "fp8"),
    Timed("more/b300_deepseek-v4-flash_tp1_dp4_ep4", "deepseek-v4-flash", 1, 4, "fp8"),
)


def composed_errors(data: Path) -> pd.DataFrame:
    """For each file and phase, medians: of times, of the signed error, and of its size.

    Means would say little, since time leaks between neighbouring steps, and a data-parallel rank
    also waits for prefills of other ranks that the files do not record.
    """
    steps = pd.concat(compared(data, timed) for timed in FILES)
    error = steps.composed_ms / steps.measured_ms - 1
    groups = steps.assign(bias=error, error=error.abs()).groupby(
        ["model", "tp", "dp", "phase"], sort=False
    )
    medians = groups[["measured_ms", "composed_ms", "bias", "error"]].median()
    return medians.assign(steps=groups.size()).reset_index()


def compared(data: Path, timed: Timed) -> pd.DataFrame:
    deployment = deploy(
        {
            "model": timed.model,
            "gpu": "b300",
            "tp": timed.tp,
            "data_parallel_size": timed.dp,
            "enable_expert_parallel": not timed.file.endswith("ep1"),
            "kv_cache_dtype": timed.kv_cache_dtype,
            "engine_version": "0.20.1",
        }
    )
    steps = read_steps(data / "steps" / f"{timed.file}.csv").query(f"step_ms < {COMPILING_MS}")
    steps = with_windows(steps, deployment.model)
    steps = steps.assign(largest_graph=largest_graph(MAX_NUM_SEQS, MAX_NUM_BATCHED_TOKENS))
    return steps.assign(
        model=timed.file.split("_")[1],
        tp=timed.tp,
        dp=timed.dp,
        phase=phases(steps),
        measured_ms=steps.step_ms,
        composed_ms=engine_ms(Costs().of(deployment).step, steps, timed.dp),
    ).sort_values("phase", kind="stable")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print(composed_errors(Path(sys.argv[1])).round(2).to_string(index=False))
