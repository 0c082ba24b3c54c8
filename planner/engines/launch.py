"""The command that starts one replica of a deployment, in its engine's own words."""

import shlex
from dataclasses import fields, replace
from typing import Any

from planner.deployment import Deployment, EngineSettings, ParallelLayout, flag
from planner.engines.capacity import capacity
from planner.engines.engine import Engine, Launch, Settings
from planner.engines.registry import engine_of

# Always written out, since their defaults vary with the GPU and the version.
_STATED = ("tp", "max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization")
_LEADING = (
    *("tp", "pipeline_parallel_size", "quantization", "max_num_seqs", "max_num_batched_tokens"),
    *("max_model_len", "kv_cache_dtype", "top_p_sampling"),
)
_OF_A_SERVER = {item.name: item for item in (*fields(ParallelLayout), *fields(EngineSettings))}
_APPLIED_AT_LOAD = ("fp8", "mxfp4")  # other formats come from the checkpoint alone


def launch_command(deployment: Deployment) -> str:
    """One line, or one for each pool. A closing comment lists what the engine has no flag for."""
    engine = engine_of(deployment)
    if not isinstance(launch := engine.launch, Launch):
        return launch(deployment)
    if pool := deployment.prefill_pool:
        pools = {"prefill": pool, "decode": replace(deployment, prefill_replicas=0)}
        return "\n".join(_line(engine, launch, pool, role) for role, pool in pools.items())
    return _line(engine, launch, deployment, None)


def _line(engine: Engine, launch: Launch, pool: Deployment, role: str | None) -> str:
    name = (pool.model.source or pool.model.name) if pool.model else "MODEL"
    words, unsaid, notes = [*launch.command.split(), name], [], []
    for setting, value in _stated(engine, launch, pool).items():
        if (phrase := _phrase(engine, launch, setting, value)) is None:
            unsaid += _plain(setting, value)
        else:
            words += phrase
    if role:
        notes.append(f"{role} pool")
        if phrase := _phrase(engine, launch, "role", role):
            words += phrase
        else:
            unsaid.append("--prefill-replicas")
    if unsaid:
        notes.append(f"{engine.label} has no flag for {shlex.join(unsaid)}")
    return shlex.join(words) + (f"  # {'; '.join(notes)}" if notes else "")


def _stated(engine: Engine, launch: Launch, pool: Deployment) -> Settings:
    idle, defaults, chosen = pool.without_effect(), engine.dated_defaults(vars(pool)), {}
    for name in dict.fromkeys((*_LEADING, *_OF_A_SERVER)):
        value, default = getattr(pool, name), defaults.get(name, _OF_A_SERVER[name].default)
        if name in _STATED or (value != default and flag(name) not in idle):
            chosen[name] = value
    if pool.quantization not in _APPLIED_AT_LOAD:
        chosen.pop("quantization", None)
    if launch.states_kv_size:
        del chosen["gpu_memory_utilization"]
        chosen.pop("num_gpu_blocks_override", None)
        if tokens := capacity(pool).tokens:
            chosen["kv_cache_tokens"] = tokens
    return launch.amend(pool, chosen)


def _phrase(engine: Engine, launch: Launch, name: str, value: Any) -> list[str] | None:
    theirs = engine.values.get(value, value)
    if (name, value) in launch.phrases:
        return shlex.split(launch.phrases[name, value])
    if name in ("kv_allocation", "scheduling_policy") and theirs == value:
        return None  # a choice that the engine does not offer
    if (phrase := launch.phrases.get(name)) is not None:
        return [word.replace("{}", str(theirs)) for word in shlex.split(phrase)]
    if own := engine.flags.get(name):
        return [own] if isinstance(value, bool) else [own, str(theirs)]
    return _plain(name, value) if name in launch.same_flags else None


def _plain(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    return [flag(name), str(value)]
