"""The profiles that ship with servecast."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from planner.catalog.gpus import GPUS, Gpu
from planner.cost.datasheet import datasheet_profile
from planner.cost.profile import Profile
from planner.files import read_json

FOLDER = Path(__file__).parent / "profiles"


@dataclass(frozen=True)
class Overheads:
    """What a served step costs beyond its measured kernels. One set serves every model and GPU."""

    layer_ms: float  # launching a layer's norms, rotary embedding, activation and KV write
    activation_passes: float  # their memory traffic, over the least that they need
    logit_passes: float  # the sampler's passes over each sequence's float32 logits
    prefill_layer_ms: float  # a step with a prefill leaves the whole-step CUDA graph
    attention_setup: float  # the share of attention's per-sequence set-up that KV reads do not hide
    throttling: float  # the slowdown of compute-bound matmuls under sustained load
    host_ms: float
    host_workers_ms: float  # handing a step to worker processes, under TP
    host_sequence_ms: float
    frontend_ms: float
    frontend_token_ms: float
    frontend_sequence_ms: float


@dataclass(frozen=True)
class Serving:
    """The terms that were fitted to served runs, and the error bands of composed step costs."""

    overheads: Overheads
    bands: dict[str, float]  # by kind of deployment
    held_out_error: dict[str, dict[str, float]]  # of runs as recorded, with their fold's terms
    provenance: tuple[str, ...]
    folds: dict[str, Overheads] = field(default_factory=dict)  # each fitted without those runs


@cache
def bundled_profile(gpu: Gpu) -> Profile:
    path = FOLDER / f"{gpu.name}.json"
    built_in = GPUS.get(gpu.name) == gpu  # a datasheet file may bear a built-in's name
    return Profile.load(path) if built_in and path.exists() else datasheet_profile(gpu)


@cache
def serving() -> Serving:
    path = FOLDER / "serving.json"
    return read_json(Serving, path.read_bytes(), str(path))
