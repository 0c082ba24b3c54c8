"""The work inside a model's window, for steps that are known only by their sums."""

import numpy as np
import pandas as pd

from planner.catalog.model import Model
from planner.catalog.shard import work_window
from planner.cost.work import request_work


def with_windows(steps: pd.DataFrame, model: Model | None) -> pd.DataFrame:
    """As if a step's prompts were alike, and its decodes too. Counted figures are kept."""
    window = work_window(model) if model else 0
    if not window or steps.empty or steps.reindex(columns=["window_pairs"]).notna().any(axis=None):
        return steps
    prompts, decodes = steps.prefill_requests, steps.decode_requests
    chunk = steps.prefill_tokens / prompts.clip(lower=1)
    cached = (steps.pairs / steps.prefill_tokens.clip(lower=1) - chunk / 2).clip(lower=0)
    context = (steps.kv_tokens - prompts * cached).clip(lower=0) / decodes.clip(lower=1)
    pairs = [request_work(n, c, window, 0).window_pairs for n, c in zip(chunk, cached, strict=True)]
    read = prompts * np.minimum(cached, window) + decodes * np.minimum(context, window)
    return steps.assign(window_kv_tokens=read, window_pairs=prompts * pairs)
