"""The command that starts one replica of a deployment, in its engine's own words."""

import re
import shlex
from dataclasses import fields, replace
from typing import Any

from planner.deployment import Deployment, EngineSettings, ParallelLayout, flag
from planner.engines.capacity import capacity
from planner.engines.engine import Engine, Launch, Settings
from planner.engines.overrides import with_positions
from planner.engines.registry import engine_of

POOL_MARGIN = 0.9  # a real KV pool may be this much of the estimate

# Always written out, since their defaults vary with the GPU and the version.
_STATED = ("tp", "max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization")
_LEADING = (
    *("tp", "pipeline_parallel_size", "quantization", "max_num_seqs", "max_num_batched_tokens"),
    *("max_model_len", "kv_cache_dtype", "top_p_sampling"),
)
_OF_A_SERVER = {item.name: item for item in (*fields(ParallelLayout), *fields(EngineSettings))}
_APPLIED_AT_LOAD = ("fp8", "mxfp4")  # other formats come from the checkpoint alone
_PORTS = {"prefill": 8100, "decode": 8200}  # which leaves 8000 to the proxy before them


def launch_command(deployment: Deployment) -> str:
    """One line, or one for each pool. A closing comment says what the line cannot."""
    engine = engine_of(deployment)
    if not isinstance(launch := engine.launch, Launch):
        return launch(deployment)
    deployment = replace(deployment, max_model_len=_length_that_starts(engine, deployment))
    if pool := deployment.prefill_pool:
        pools = {"prefill": pool, "decode": replace(deployment, prefill_replicas=0)}
        return "\n".join(_line(engine, launch, pool, role) for role, pool in pools.items())
    return _line(engine, launch, deployment, None)


def _length_that_starts(engine: Engine, deployment: Deployment) -> int | None:
    """An unset --max-model-len is the model's, which the server must have room for."""
    if deployment.max_model_len or not (default := deployment.length_limit):
        return deployment.max_model_len
    lengths = []
    for pool in filter(None, (deployment, deployment.prefill_pool)):
        if (longest := capacity(pool).longest) is not None and longest < default:
            stated = pool.kv_cache_tokens or pool.num_gpu_blocks_override
            safe = 0 if stated else int(longest * POOL_MARGIN) // 1024 * 1024
            lengths.append(max(2, safe or longest - pool.block_size))
    budget = deployment.max_num_batched_tokens
    if engine.keeps_to_budget and not deployment.enable_chunked_prefill and budget < default:
        lengths.append(max(2, budget))
    return min(lengths, default=None)


def _line(engine: Engine, launch: Launch, pool: Deployment, role: str | None) -> str:
    if (most := capacity(pool).most_seqs) and most < pool.max_num_seqs:
        # Each sequence takes two blocks or more, so this limit never binds.
        pool = replace(pool, max_num_seqs=max(1, int(most * POOL_MARGIN)))
    name = (pool.model.source or pool.model.name) if pool.model else "MODEL"
    words, unsaid, notes = [*launch.command.split(), name], [], []
    release = engine.release(pool.engine_version)
    for setting, value in _stated(engine, launch, pool, role).items():
        phrase = _phrase(engine, launch, setting, value)
        if phrase is None or release < launch.since.get(setting, release):
            unsaid += ["--prefill-replicas"] if setting == "role" else _plain(setting, value)
        elif phrase and re.match("[A-Z_]+=", phrase[0]):  # a variable
            words = phrase + words
        else:
            words += phrase
    if role:
        notes.append(f"{role} pool")
    if role and launch.proxy:
        words += ["--port", str(_PORTS[role])]
        notes.append(f"clients reach it through {launch.proxy}")
    if unsaid:
        notes.append(f"{engine.label} has no flag for {shlex.join(unsaid)}")
    if launch.logs_pool_as and pool.model and (tokens := capacity(pool).tokens):
        notes.append(f"check that its log gives about {tokens} for {launch.logs_pool_as}")
    notes += [f"it would refuse to start: {why}" for why in capacity(pool).refusals[:1]]
    return launch.write(words) + (f"  # {' '.join('; '.join(notes).split())}" if notes else "")


def _stated(engine: Engine, launch: Launch, pool: Deployment, role: str | None) -> Settings:
    idle, defaults, chosen = pool.without_effect(), engine.dated_defaults(vars(pool)), {}
    for name in dict.fromkeys((*_LEADING, *_OF_A_SERVER)):
        value, default = getattr(pool, name), defaults.get(name, _OF_A_SERVER[name].default)
        if name in _STATED or (value != default and flag(name) not in idle):
            chosen[name] = value
    if pool.quantization not in _APPLIED_AT_LOAD:
        chosen.pop("quantization", None)
    if pool.hf_overrides and pool.model:
        chosen["hf_overrides"] = with_positions(pool.hf_overrides, pool.model.max_positions)
    if launch.logs_pool_as:
        for name in ("gpu_memory_utilization", "num_gpu_blocks_override", "kv_cache_memory_bytes"):
            chosen.pop(name, None)
        if tokens := capacity(pool).tokens:
            chosen["kv_cache_tokens"] = tokens
    return launch.amend(pool, chosen | ({"role": role} if role else {}))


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
