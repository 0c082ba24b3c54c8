"""How sure a step cost is: its band, and what no measurement covers."""

import math
from collections.abc import Iterator
from dataclasses import replace

from planner.cost.bundled import serving
from planner.cost.mixers import mixer_caveats
from planner.cost.profile import Cost, Profile
from planner.cost.roofline import Rank
from planner.deployment import Deployment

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


def band_name(deployment: Deployment) -> str:
    """Served runs differ in error by engine more than by model. vLLM's have one pool and rank."""
    plain = not deployment.prefill_replicas and deployment.data_parallel_size == 1
    return "vllm" if plain and deployment.scheduler == "vllm" else "other"


def composed_band(profile: Profile, deployment: Deployment) -> float:
    # A profile's own band is the narrower of the two, vLLM's. A stored one may be outdated.
    bands = serving().bands
    least, band = bands["vllm"], bands[band_name(deployment)]
    if profile.source == "datasheet" and deployment.gpu:
        return max(bands[deployment.gpu.vendor], band)
    own = max(profile.band, least)
    if profile.source == "composed" and profile.gpu not in SERVED_GPUS:
        own = max(own, math.hypot(least, UNSERVED_BAND))
    return math.sqrt(own**2 + band**2 - least**2)


def thin_evidence(rank: Rank, estimated: set[str]) -> Iterator[str]:
    yield from mixer_caveats(rank)
    for what in sorted(estimated):
        yield f"{what} was not measured on {rank.gpu.label}"


def doubted(cost: Cost, *caveats: str) -> Cost:
    band = math.hypot(cost.band, *(THIN_EVIDENCE_BAND for _ in caveats))
    return replace(cost, band=band, caveats=(*cost.caveats, *caveats))
