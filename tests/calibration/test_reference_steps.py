"""Composed costs against whole steps, and the work inside a window of steps known by their sums."""

import pandas as pd
import pytest

from calibration.steps.reference import FILES, compared
from calibration.steps.windows import with_windows
from planner.catalog.models import find_model
from planner.cost.work import add, request_work


@pytest.mark.parametrize(
    ("name", "most"), [("qwen3.6-35b-a3b_tp1_ep1", 0.2), ("deepseek-v4-flash_tp4_ep4", 0.4)]
)
def test_composed_decodes_are_near_whole_steps(reference_data, name, most):
    (timed,) = (timed for timed in FILES if timed.file.endswith(name))
    decodes = compared(reference_data, timed).query("phase == 'decode'")
    assert (decodes.composed_ms / decodes.measured_ms - 1).abs().median() < most


def test_sums_give_the_work_inside_top_k():
    prompt, decode = request_work(1000, 1500, 2048, 0), request_work(1, 9000, 2048, 0)
    whole = add(prompt, add(decode, decode))
    sums = {"prefill_requests": 1, "prefill_tokens": 1000, "decode_requests": 2}
    steps = pd.DataFrame([{**sums, "kv_tokens": whole.kv_tokens, "pairs": whole.pairs}])
    (step,) = with_windows(steps, find_model("deepseek-v3.2")).itertuples()
    assert (step.window_kv_tokens, step.window_pairs) == (1500 + 2 * 2048, whole.window_pairs)
