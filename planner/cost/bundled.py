"""The profiles that ship with servecast."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from planner.catalog.gpus import GPUS, Gpu
from planner.cost.datasheet import datasheet_profile
from planner.cost.profile import Profile
from planner.files import read_json

FOLDER = Path(__file__).parent / "profiles"
ENGINES = ("vllm", "sglang", "trtllm")  # those whose kernels were timed


@dataclass(frozen=True)
class Overheads:
    """What a served step costs beyond its measured kernels. Each engine has one set."""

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
    eager_launch_ms: float  # the host's time to start an operation outside a CUDA graph
    mixer_layer_ms: float  # the gates, norms and reshapes of a recurrent layer or an indexer
    routing_variety: float  # independent choices of experts, for each token of a step


@dataclass(frozen=True)
class Serving:
    """The terms that were fitted to served runs, and the error bands of composed step costs."""

    engines: dict[str, Overheads]
    bands: dict[str, float]  # by `evidence.band_name`, and by vendor for a datasheet
    held_out_error: dict[str, dict[str, float]]  # of runs as recorded, with their fold's terms
    provenance: tuple[str, ...]

    def overheads_of(self, scheduler: str) -> Overheads:
        return self.engines.get(scheduler, self.engines[ENGINES[0]])


def profile_name(gpu: str, scheduler: str) -> str:
    return gpu if scheduler in ("", ENGINES[0]) else f"{gpu}-{scheduler}"


@cache
def bundled_profile(gpu: Gpu, scheduler: str = ENGINES[0]) -> Profile:
    """vLLM's stands in for an engine whose kernels were not timed."""
    path = FOLDER / f"{profile_name(gpu.name, scheduler if scheduler in ENGINES else '')}.json"
    built_in = GPUS.get(gpu.name) == gpu  # a datasheet file may bear a built-in's name
    if built_in and path.exists():
        return replace(Profile.load(path), band=serving().bands["vllm"])
    return replace(datasheet_profile(gpu), band=serving().bands[gpu.vendor])


@cache
def serving() -> Serving:
    path = FOLDER / "serving.json"
    return read_json(Serving, path.read_bytes(), str(path))
