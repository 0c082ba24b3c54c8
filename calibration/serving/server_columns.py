"""A table's description of a server, as settings. Benchmarks have their own words for some."""

from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from planner.catalog.model import Model
from planner.catalog.models import find_model
from planner.catalog.precision import SIXTEEN_BIT, Precision
from planner.deployment import release_of
from planner.engines.settings import SETTINGS
from planner.engines.sglang import SGLANG
from planner.engines.vllm import VLLM
from planner.errors import InputError

Row = Mapping[str, Any]

COLUMNS: dict[str, type] = {
    **dict.fromkeys(("config", "engine", "speculative", "speculative_config"), str),
    **dict.fromkeys(("prefix_caching", "disaggregated"), bool),
    **dict.fromkeys(("num_gpu_blocks", "draft_tokens", "workers", "prefill_workers"), int),
    **dict.fromkeys(("ep", "prefill_ep", "gpus_per_worker", "prefill_gpus_per_worker"), int),
}
_RENAMED = {
    "prefix_caching": "enable_prefix_caching",
    "num_gpu_blocks": "num_gpu_blocks_override",
    "engine": "scheduler",
    "workers": "replicas",
    "prefill_workers": "prefill_replicas",
}
_SIXTEEN_BIT = ("bf16", "bfloat16", "fp16", "float16")
_PRECISIONS = {
    **dict.fromkeys(_SIXTEEN_BIT, SIXTEEN_BIT),
    "fp8": Precision("fp8"),
    "int4": Precision("int4", 128),
    "mxfp4": Precision("mxfp4", 32),
    "nvfp4": Precision("nvfp4", 16),
}


def settings_of(row: Row, flags: Row, table: Path) -> dict[str, Any]:
    """`flags` win over the row."""
    found = {setting: row[column] for column, setting in _RENAMED.items() if column in row}
    found |= _experts(row, "") | _experts(row, "prefill_") | _speculation(row)
    found |= {name: row[name] for name in (*SETTINGS, "speculative_config") if name in row}
    if not release_of(found.get("engine_version", "")):  # it is only a label
        found.pop("engine_version", None)
    if "config" in row:
        precision = found.pop("quantization", "").lower()
        found["model"] = _model(_beside(table, row["config"]), precision)
    if found.get("scheduler") == SGLANG.name and "engine" in row:
        found = _from_sglang(found)
    found |= {name: value for name, value in flags.items() if value is not None}
    if "engine_version" in found and found.get("scheduler", VLLM.name) == VLLM.name:
        # Stated, since a validation takes a run without it for one whose overlap is unknown.
        found.setdefault(
            "async_scheduling", VLLM.dated_defaults(found).get("async_scheduling", True)
        )
    _check_sizes(row)
    return found


def _experts(row: Row, pool: str) -> dict[str, Any]:
    """`ep` deals the experts to so many groups of a worker's GPUs."""
    if not (groups := row.get(f"{pool}ep")):
        return {}
    gpus = row.get(f"{pool}tp", 1) * row.get(f"{pool}data_parallel_size", 1)
    if 1 < groups < gpus:
        return {f"{pool}expert_parallel_size": groups}
    return {f"{pool}enable_expert_parallel": groups > 1} if groups > 1 or pool else {}


def _speculation(row: Row) -> dict[str, Any]:
    method = row.get("speculative", "none").lower()
    found = {} if method == "none" else {"speculative_method": method}
    if found and "draft_tokens" not in row and "num_speculative_tokens" not in row:
        raise InputError(f"it speculates with {method}, and does not give draft_tokens.")
    return found | (
        {"num_speculative_tokens": row["draft_tokens"]} if row.get("draft_tokens") else {}
    )


def _from_sglang(settings: dict[str, Any]) -> dict[str, Any]:
    """Beside an `engine` column, limits are as that engine was given them: for all its ranks."""
    found, ranks = dict(settings), settings.get("data_parallel_size", 1)
    for name in found.keys() & {"max_num_seqs", "max_num_batched_tokens"}:
        found[name] = max(1, found[name] // ranks)
    if "gpu_memory_utilization" in found:
        found["mem_fraction_static"] = found.pop("gpu_memory_utilization")
    return found


def _check_sizes(row: Row) -> None:
    if row.get("disaggregated") and not row.get("prefill_workers", row.get("prefill_replicas")):
        raise InputError("it is disaggregated, and does not give prefill_workers.")
    for pool in ("", "prefill_"):
        sizes = ("tp", "data_parallel_size", "pipeline_parallel_size")
        tp, dp, pp = (row.get(f"{pool}{size}", 1) for size in sizes)
        if (stated := row.get(f"{pool}gpus_per_worker", tp * dp * pp)) != tp * dp * pp:
            raise InputError(
                f"{pool}gpus_per_worker is {stated}, and its layout has {tp * dp * pp}."
            )


def _beside(table: Path, config: str) -> Path:
    """Relative to the table's folder, or to the one above it."""
    folder = table.resolve().parent
    return folder / config if (folder / config).exists() else folder.parent / config


@lru_cache(maxsize=64)
def _model(config: Path, precision: str) -> Model:
    """The config gives the shape. Its precision holds only if the row names no other."""
    model = find_model(str(config))
    if precision and precision not in _PRECISIONS:
        raise InputError(f"beside a config, quantization is one of {', '.join(_PRECISIONS)}.")
    if not precision or _PRECISIONS[precision].quantization == model.quantization:
        return model
    wanted = _PRECISIONS[precision]
    if wanted.quantization == "fp8" and model.experts:  # their checkpoints scale blocks
        wanted = Precision("fp8", 128)
    # Four-bit checkpoints of expert models keep attention wider.
    narrow = model.experts and precision.endswith("4")
    return model.quantized(wanted, {"attention", "recurrent"} if narrow else ())
