"""The commands that start one replica of a deployment, in its engine's own words."""

import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

from planner.deployment import Deployment, EngineSettings, ParallelLayout, flag
from planner.engines.capacity import IN_THE_PREFILL_POOL, capacity
from planner.engines.engine import Engine, Launch, Settings
from planner.engines.overrides import with_positions
from planner.engines.registry import engine_of

POOL_MARGIN = 0.9  # a real KV pool may be this much of the estimate

# Always written out, since their defaults vary with the GPU and the version.
_STATED = ("tp", "max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization")
_LEADING = (
    *("tp", "pipeline_parallel_size", "data_parallel_size", "quantization", "max_num_seqs"),
    *("max_num_batched_tokens", "max_model_len", "kv_cache_dtype", "top_p_sampling"),
)
_OF_A_SERVER = {item.name: item for item in (*fields(ParallelLayout), *fields(EngineSettings))}
_APPLIED_AT_LOAD = ("fp8", "mxfp4")  # other formats come from the checkpoint alone
_OUR_WORDS = {"role": ["--prefill-replicas"], "expert_parallel_size": ["--enable-expert-parallel"]}
_CHECKPOINT = "EAGLE_CHECKPOINT"
_PORTS = {"prefill": 8100, "decode": 8200}  # which leaves 8000 to the proxy before them


@dataclass(frozen=True)
class Start:
    """How one replica of a pool is started."""

    pool: Deployment
    nodes: list[list[str]]  # the words of each node's command; one, if it starts them all
    notes: list[str]  # what they cannot say


def launch_command(deployment: Deployment) -> str:
    """A line for each node of each pool's replica. A closing comment says what the line cannot."""
    if not isinstance(launch := engine_of(deployment).launch, Launch):
        return launch(deployment)
    return "\n".join(line for start in starts(deployment, _head) for line in _lines(launch, start))


def starts(deployment: Deployment, head: Callable[[Deployment], str]) -> list[Start]:
    """One for each pool, the prefill pool first. `head` gives the address of its first node."""
    engine = engine_of(deployment)
    assert isinstance(engine.launch, Launch)
    deployment = replace(deployment, max_model_len=length_that_starts(engine, deployment))
    pools = filter(None, (deployment.prefill_pool, deployment))
    return [_start(engine, engine.launch, pool, head(pool)) for pool in pools]


def _head(pool: Deployment) -> str:
    return f"{pool.role.upper()}_HEAD_NODE" if pool.role else "HEAD_NODE"


def length_that_starts(engine: Engine, deployment: Deployment) -> int | None:
    """An unset --max-model-len is the model's, which the server must have room for."""
    if deployment.max_model_len or not (default := deployment.length_limit):
        return deployment.max_model_len
    lengths = []
    for pool in filter(None, (deployment, deployment.prefill_pool)):
        if (longest := capacity(pool).longest) is not None and longest < default:
            safe = 0 if pool.kv_size_is_stated else int(longest * POOL_MARGIN) // 1024 * 1024
            lengths.append(max(2, safe or longest - pool.block_size))
    budget = deployment.max_num_batched_tokens
    if engine.keeps_to_budget and not deployment.enable_chunked_prefill and budget < default:
        lengths.append(max(2, budget))
    return min(lengths, default=None)


def _start(engine: Engine, launch: Launch, pool: Deployment, head: str) -> Start:
    room = capacity(pool)
    if room.most_seqs and room.most_seqs < pool.max_num_seqs:
        # Each sequence takes two blocks or more, so this limit never binds.
        pool = replace(pool, max_num_seqs=max(1, int(room.most_seqs * POOL_MARGIN)))
    elif room.most_running and room.most_running < pool.max_num_seqs:
        pool = replace(pool, max_num_seqs=room.most_running)
    stated, count = _stated(engine, launch, pool), pool.nodes_per_replica
    nodes = list(launch.nodes(pool, head)) if launch.nodes and count > 1 else [{}]
    said = [_words(engine, launch, pool, {**stated, **own}) for own in nodes]
    return Start(pool, [words for words, _ in said], [*_notes(engine, launch, pool, said[0][1])])


def _lines(launch: Launch, start: Start) -> Iterator[str]:
    pool, several = start.pool, len(start.nodes) > 1
    for node, words in enumerate(start.nodes):
        notes = [f"{pool.role} pool"] if pool.role else []
        if (count := pool.nodes_per_replica) > 1:
            notes.append(f"node {node + 1} of {count}" if several else f"on {count} nodes")
        if node == 0 and several:
            notes.append(f"put this node's address for {_head(pool)}")
        if pool.role and launch.proxy:
            words = [*words, "--port", str(_PORTS[pool.role])]
            notes += [f"clients reach it through {launch.proxy}"] if node == 0 else []
        notes += start.notes if node == 0 else []
        comment = f"  # {' '.join('; '.join(notes).split())}" if notes else ""
        yield launch.write(pool, words) + comment


def _words(
    engine: Engine, launch: Launch, pool: Deployment, stated: Settings
) -> tuple[list[str], list[str]]:
    """The command, and our flags for what it cannot say."""
    name = (pool.model.source or pool.model.name) if pool.model else "MODEL"
    words, unsaid = [*launch.command.split(), name], []
    release = engine.release(pool.engine_version)
    for setting, value in stated.items():
        phrase = _phrase(engine, launch, setting, value)
        if phrase is None or release < launch.since.get(setting, release):
            unsaid += _OUR_WORDS.get(setting) or _plain(setting, value)
        elif phrase and re.match("[A-Z_]+=", phrase[0]):  # a variable
            words = phrase + words
        else:
            words += phrase
    return words, unsaid


def _notes(engine: Engine, launch: Launch, pool: Deployment, unsaid: list[str]) -> Iterator[str]:
    room = capacity(pool)
    if unsaid:
        yield f"{engine.label} has no flag for {shlex.join(unsaid)}"
    if pool.draft_method == "eagle" and not pool.speculative_model:
        yield f"put a head trained for this model for {_CHECKPOINT}, or give --speculative-model"
    yield from launch.remarks(pool)
    if launch.logs_pool_as and pool.model and room.tokens:
        yield f"check that its log gives about {room.tokens} for {launch.logs_pool_as}"
    own = [why for why in room.refusals if not why.startswith(IN_THE_PREFILL_POOL)]
    yield from (f"it would refuse to start: {why}" for why in own[:1])


def _drafts(pool: Deployment) -> Settings:
    if not (method := pool.draft_method):
        return {}
    stated: dict[str, Any] = {"speculative_method": method}
    if method == "eagle":
        checkpoint = stated["speculative_model"] = pool.speculative_model or _CHECKPOINT
        if pool.speculative_method == "eagle3" or "eagle3" in checkpoint.lower():
            stated["speculative_method"] = "eagle3"
    return stated


def _stated(engine: Engine, launch: Launch, pool: Deployment) -> Settings:
    idle, defaults, chosen = pool.without_effect(), engine.dated_defaults(vars(pool)), {}
    for name in dict.fromkeys((*_LEADING, *_OF_A_SERVER)):
        value, default = getattr(pool, name), defaults.get(name, _OF_A_SERVER[name].default)
        if name in _STATED or (value != default and flag(name) not in idle):
            chosen[name] = value
    chosen |= {"max_num_batched_tokens": engine.step_tokens(pool), **_drafts(pool)}
    if chosen.pop("enable_expert_parallel", False) or pool.expert_parallel_size:
        chosen["expert_parallel_size"] = pool.split.ep
    if pool.role == "decode" or not pool.kv_offloading_size:
        chosen.pop("kv_offloading_size", None)
    if pool.quantization not in _APPLIED_AT_LOAD:
        chosen.pop("quantization", None)
    if pool.hf_overrides and pool.model:
        chosen["hf_overrides"] = with_positions(pool.hf_overrides, pool.model.max_positions)
    if launch.logs_pool_as:
        for name in ("gpu_memory_utilization", "num_gpu_blocks_override", "kv_cache_memory_bytes"):
            chosen.pop(name, None)
        if tokens := capacity(pool).tokens:
            chosen["kv_cache_tokens"] = tokens
    return launch.amend(pool, chosen | ({"role": pool.role} if pool.role else {}))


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
