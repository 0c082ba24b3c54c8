"""From the settings that a user gave to a whole deployment."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from planner.catalog.gpus import find_gpu
from planner.catalog.methods import with_precision
from planner.catalog.models import find_model
from planner.deployment import MAX_COUNT, MAX_REPLICAS, NAMED, Deployment, Pool
from planner.engines.aliases import translate
from planner.engines.engine import Engine, Settings
from planner.engines.overrides import overridden
from planner.engines.registry import ENGINES, find_engine
from planner.engines.stated_memory import stated_tokens
from planner.errors import InputError, check_range


def deploy(settings: Settings) -> Deployment:
    """Look up the model and GPU by name, and give unset settings the engine's defaults."""
    given = resolve_names(settings)
    if model := given.get("model"):
        precision = given.get("quantization"), given.get("kv_cache_dtype")
        model = replace(model, top_p=given.get("top_p_sampling", model.top_p))
        if overrides := given.get("hf_overrides"):
            model = overridden(model, overrides)
        given["model"] = with_precision(model, *precision)
    given = _ranks_as_replicas(given)
    engine = find_engine(given.get("scheduler", Pool.scheduler))
    deployment = Deployment(**_defaults(engine, given) | given)
    for pool in filter(None, (deployment, deployment.prefill_pool)):
        for why in _conflicts(engine, pool):
            raise InputError(why)
        if (model := deployment.model) and (caveats := tuple(engine.caveats(pool))):
            notes = tuple(dict.fromkeys((*model.approximations, *caveats)))
            deployment = replace(deployment, model=replace(model, approximations=notes))
    return replace(deployment, kv_cache_tokens=stated_tokens(deployment))


def resolve_names(settings: Settings) -> dict[str, Any]:
    """Drop unset settings, undo aliases, and replace names of models and GPUs by what they name."""
    given = translate({name: value for name, value in settings.items() if value is not None})
    for name in NAMED:
        if isinstance(given.get(name), str):
            given[name] = (find_model if name == "model" else find_gpu)(given[name])
    return given


def _ranks_as_replicas(given: dict[str, Any]) -> dict[str, Any]:
    """Data-parallel ranks that share no experts never wait for each other."""
    model, dealt = given.get("model"), given.get("expert_parallel_size", 1) > 1
    if model.experts if model else (dealt or given.get("enable_expert_parallel")):
        return given
    ranks = given.pop("data_parallel_size", 1)
    check_range("--data-parallel-size", ranks, 1, MAX_REPLICAS)
    given["replicas"] = given.get("replicas", 1) * ranks
    if given.get("prefill_replicas"):
        given["prefill_replicas"] *= given.pop("prefill_data_parallel_size", ranks)
    return given


def _defaults(engine: Engine, given: Settings) -> dict[str, Any]:
    defaults = {**engine.dated_defaults(given), **engine.defaults_for(given)}
    seqs = defaults.get("max_num_seqs", Pool.max_num_seqs)
    tokens = defaults.get("max_num_batched_tokens", Pool.max_num_batched_tokens)
    if given.get("enable_chunked_prefill") is False and engine.unchunked_budget_grows:
        positions = given["model"].max_positions if "model" in given else MAX_COUNT
        tokens = max(tokens, given.get("max_model_len") or positions)
    tokens = given.get("max_num_batched_tokens", tokens)
    if engine.budget_covers_decodes:
        seqs = max(1, min(seqs, tokens))
    if given.get("kv_allocation", "paged") != "paged" and "kv_allocation" not in defaults:
        defaults["enable_prefix_caching"] = False  # a contiguous reservation shares nothing
    return defaults | {"max_num_seqs": seqs, "max_num_batched_tokens": tokens}


def _conflicts(engine: Engine, pool: Deployment) -> Iterator[str]:
    policy = pool.scheduling_policy
    needs: list[tuple[bool, str, Callable[[Engine], bool]]] = [
        (pool.pad_prompts, "--pad-prompts", lambda each: each.whole_batches),
        (pool.pipeline_parallel_size > 1, "A pipeline", lambda each: each.pipelines),
        (pool.num_speculative_tokens > 0, "--num-speculative-tokens", lambda each: each.speculates),
        (
            any(policy in each.own_policies for each in ENGINES.values()),
            f"--scheduling-policy {policy}",
            lambda each: policy in each.own_policies,
        ),
    ]
    for asked, what, offers in needs:
        if asked and not offers(engine):
            able = " or ".join(name for name, each in ENGINES.items() if offers(each))
            yield f"{what} needs --scheduler {able}. It is not modelled for {engine.name}."
    if pool.prefill_replicas and not engine.disaggregates:
        yield (
            f"--scheduler {engine.name} cannot take over a request that another pool prefilled. "
            "Leave out --prefill-replicas, or choose another scheduler."
        )
    cut = pool.enable_chunked_prefill or pool.long_prefill_token_threshold
    if pool.pad_prompts and (cut or pool.enable_prefix_caching or pool.kv_allocation == "paged"):
        yield (
            "--pad-prompts does not go with chunked prefill, prefix caching or "
            "--kv-allocation paged. Leave out one or the other."
        )
    yield from engine.conflicts(pool)
