"""From steps timed in PyTorch to the steps that vLLM would take.

The harness's matrix products are the engine's. Its other kernels are not, so it times them apart,
and vLLM's measured kernels take their place here.
"""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import pandas as pd

from calibration.harness.records import REVISION
from calibration.steps.composed import all_reduce, architecture, attention_ms, bundled_cost
from calibration.steps.regression import curve_tokens
from planner.catalog.gpus import GPUS
from planner.catalog.ops import MoeOp
from planner.catalog.split import Split
from planner.cost import top_p
from planner.cost.bundled import bundled_profile, serving
from planner.cost.composer import Composer
from planner.cost.mixers import mixer_terms
from planner.cost.roofline import Rank
from planner.cost.step import Floats, StepCost, continued
from planner.cost.tables import Tables
from planner.store.tables import Run

KV_WRITE_SHARE = 1 / 5  # of a layer's small kernels, which `Overheads.layer_ms` prices together


def has_substitutes(run: Run) -> bool:
    """Whether it is a run of the harness, on a GPU where vLLM's kernels were measured."""
    if "all_reduce" not in run.details:
        return False
    bundled = bundled_cost(architecture(run), run.gpu, run.tp or 1)
    return bool(bundled and bundled.profile.source == "composed")


def lent_top_p(run: Run) -> Literal["none", "kernel"] | None:
    """The price that `as_engine` adds. None for the first revision, whose steps hold a sort."""
    model = architecture(run)
    if not model or run.details.get("revision") != REVISION:
        return None
    return "kernel" if model.top_p else "none"


def as_engine(run: Run, steps: pd.DataFrame, raw: bool) -> tuple[pd.DataFrame, list[str]]:
    """The steps, with the all-reduces that one shard lacks, and sentences on what was done."""
    tokens = curve_tokens(steps, bool(run.details.get("graph_padding")))
    replacing = not raw and has_substitutes(run)
    reduce_ms, label = all_reduce(run, tokens, as_vllm=replacing)
    times, sentences = steps.step_ms.to_numpy(float), [label] if label else []
    if replacing:
        names, removed, added = zip(*_parts(run, steps, tokens), strict=True)
        times = np.maximum(times - sum(removed), 0) + sum(added)
        sentences.append(
            "Where PyTorch's kernels are not vLLM's, times come from the bundled profile: "
            f"{', '.join(names)}. `calibrate fit --raw` keeps PyTorch's times."
        )
    return steps.assign(step_ms=times + reduce_ms), sentences


def _parts(
    run: Run, steps: pd.DataFrame, tokens: Floats
) -> Iterator[tuple[str, Floats | float, Floats]]:
    """Each part's name, its time in PyTorch, and its time in vLLM."""
    model, gpu, overheads = architecture(run), GPUS[run.gpu], serving().overheads_of("vllm")
    kernels, bundled = bundled_profile(gpu).kernels, bundled_cost(model, run.gpu, run.tp or 1)
    assert model and kernels and bundled
    rank, tables = Rank(model, gpu, Split(run.tp or 1)), Tables(kernels.tables, gpu)
    sequences = (steps.prefill_requests + steps.decode_requests).to_numpy(float)
    current = run.details.get("revision") == REVISION

    terms = mixer_terms(rank, tables, overheads.attention_setup)
    fixed = terms["fixed"] + current * KV_WRITE_SHARE * overheads.layer_ms * model.layers
    setup = fixed + terms["token"] * tokens + terms["sequence_ms"] * sequences
    yield "attention", steps.attention_ms.to_numpy(float), setup + attention_ms(bundled.step, steps)

    if table := run.details.get("experts"):
        composer = Composer(rank, tables, overheads)
        each = [layers * composer.experts(moe, compiled=True) for moe, layers in rank.ops(MoeOp)]
        measured = continued(tokens, table["tokens"], table["ms"])
        yield "experts", measured, continued(tokens, composer.tokens, np.sum(each, axis=0))
    if lent_top_p(run) == "kernel":
        each_ms = top_p.KERNEL.sequence_ms(model.vocab, gpu)
        yield "top-p", 0.0, top_p.KERNEL.launch_ms + each_ms * sequences
    yield "leaving the CUDA graph for a prefill", 0.0, _outside_the_graph(bundled.step, steps)


def _outside_the_graph(bundled: StepCost, steps: pd.DataFrame) -> Floats:
    """The harness replays every step as one graph, which vLLM does only for decodes."""
    return np.where(steps.prefill_tokens > steps.prefill_requests, bundled.prefill_ms, 0.0)
