"""Small traces and step costs whose behaviour can be worked out by hand."""

import numpy as np
import pandas as pd

from planner.cost.profile import Profile
from planner.cost.select import Costs
from planner.cost.step import StepCost
from planner.trace.read import read_trace

STEP = "base_ms=5,token_ms=0.05,context_ms=0.0001"
SMALL = ("max-num-seqs=4,16,64", "max-num-batched-tokens=128,512,2048")


def chat(requests=400, rate=40.0, seed=0, **columns):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "arrival_s": random.exponential(1 / rate, requests).cumsum().round(6),
            "prompt_tokens": random.lognormal(5.8, 0.7, requests).astype(int) + 1,
            "output_tokens": random.integers(1, 60, requests),
            **columns,
        }
    )


def steady(requests, gap_s, prompt=1, output=1, **columns):
    arrivals = np.arange(requests) * gap_s
    return pd.DataFrame(
        {"arrival_s": arrivals, "prompt_tokens": prompt, "output_tokens": output, **columns}
    )


def trace_of(frame):
    return read_trace(frame)


def profile(step=STEP, band=0.0):
    return Profile("test", "measured", "h100", "", band, step=StepCost.parse(step))


def costs(step=STEP, band=0.0):
    return Costs(profile=profile(step, band))


def written(frame, folder, name="trace.csv"):
    frame.to_csv(folder / name, index=False)
    return folder / name
