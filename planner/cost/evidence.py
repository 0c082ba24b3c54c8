"""How sure a step cost is: its band, and what no measurement covers."""

import math
from collections.abc import Iterator
from dataclasses import replace

from planner.cost.bundled import serving
from planner.cost.mixers import mixer_caveats
from planner.cost.profile import Cost, Profile
from planner.cost.roofline import Rank
from planner.deployment import Deployment

# From most evidence to least. A fleet has data-parallel ranks, or two pools.
KINDS = ("dense", "quantized", "experts", "fleet")
SERVED_GPUS = ("h100", "h200", "b200", "b300", "gb200", "gb300")  # those of the scored runs
UNSERVED_BAND = 0.1  # for any other: about the held-out error of its kernel fits
# Step costs that rest on a table from the datasheet, or on no measurement of their kind.
THIN_EVIDENCE_BAND = 0.2

PIPELINE = (
    "No measurement covers pipeline parallelism: every stage is taken to be as slow as the one "
    "with the most layers. Check a running pipeline with `servecast validate`."
)
VLLM_FLEET = (
    "No scored run has vLLM with data-parallel ranks or two pools: the error band is that of "
    "SGLang's and TensorRT-LLM's."
)
SPECULATION = (
    "No scored run covers speculative decoding: the cost of drafts is composed from kernel times, "
    "and the acceptance length is yours. Check a running server with `servecast validate`."
)


def kind_of(deployment: Deployment) -> str:
    """The kinds of deployment whose served runs differ most in error."""
    assert deployment.model
    if deployment.prefill_replicas or deployment.data_parallel_size > 1:
        return "fleet"
    if deployment.model.experts:
        return "experts"
    return "dense" if deployment.model.quantization == "none" else "quantized"


def composed_band(profile: Profile, deployment: Deployment) -> float:
    # A profile's own band is that of the simplest kind of deployment. A stored one may be outdated.
    bands = serving().bands
    if profile.source == "datasheet" and deployment.gpu:
        return max(bands[deployment.gpu.vendor], bands[kind_of(deployment)])
    own = max(profile.band, bands[KINDS[0]])
    if profile.source == "composed" and profile.gpu not in SERVED_GPUS:
        own = max(own, math.hypot(bands[KINDS[0]], UNSERVED_BAND))
    return math.sqrt(own**2 + bands[kind_of(deployment)] ** 2 - bands[KINDS[0]] ** 2)


def thin_evidence(rank: Rank, estimated: set[str]) -> Iterator[str]:
    yield from mixer_caveats(rank)
    for what in sorted(estimated):
        yield f"{what} was not measured on {rank.gpu.label}"


def doubted(cost: Cost, *caveats: str) -> Cost:
    band = math.hypot(cost.band, *(THIN_EVIDENCE_BAND for _ in caveats))
    return replace(cost, band=band, caveats=(*cost.caveats, *caveats))
