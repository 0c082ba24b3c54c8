"""From the settings that a user gave to a whole deployment."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from planner.catalog.gpus import find_gpu
from planner.deployment import MAX_COUNT, MAX_REPLICAS, NAMED, Autoscale, Deployment, Pool, flag
from planner.deployment.pool import draft_method
from planner.engines.aliases import translate
from planner.engines.capacity import capacity
from planner.engines.engine import Engine, Settings
from planner.engines.host_pool import offloading_conflicts
from planner.engines.kv_plan import layout_of
from planner.engines.overrides import overridden
from planner.engines.registry import ENGINES, find_engine
from planner.engines.speculation import acceptance_needed
from planner.errors import InputError, check_range


def deploy(settings: Settings) -> Deployment:
    """Look up the model and GPU by name, and give unset settings the engine's defaults."""
    from planner.catalog.methods import with_precision  # it loads the built-in models

    resolved = resolve_names(settings)
    given = _ranks_as_replicas(_whole_experts(_whole_experts(dict(resolved), ""), "prefill_"))
    if rule := given.get("autoscale"):
        given["autoscale"] = Autoscale.parse(str(rule))
        if "replicas" not in resolved:
            given["replicas"] = given["autoscale"].min
    engine = find_engine(given.get("scheduler", Pool.scheduler))
    if model := given.get("model"):
        model = replace(model, top_p=given.get("top_p_sampling", model.top_p))
        given["model"] = overridden(model, text) if (text := given.get("hf_overrides")) else model
    given = _defaults(engine, given) | given
    if model := given.get("model"):
        precision = given.get("quantization"), given.get("kv_cache_dtype")
        given["model"] = with_precision(model, *precision)
    _check_drafts(engine, given)
    deployment = Deployment(**given)
    for pool in filter(None, (deployment, deployment.prefill_pool)):
        for why in _conflicts(engine, pool):
            raise InputError(why)
        if (model := deployment.model) and (caveats := tuple(engine.caveats(pool))):
            notes = tuple(dict.fromkeys((*model.approximations, *caveats)))
            deployment = replace(deployment, model=replace(model, approximations=notes))
    return _with_states_to_run_in(engine, deployment, "max_num_seqs" in resolved)


def resolve_names(settings: Settings) -> dict[str, Any]:
    """Drop unset settings, undo aliases, and replace names of models and GPUs by what they name."""
    from planner.catalog.models import find_model  # --help does without the built-in models

    given = translate({name: value for name, value in settings.items() if value is not None})
    for name in NAMED:
        if isinstance(given.get(name), str):
            given[name] = (find_model if name == "model" else find_gpu)(given[name])
    return given


def _whole_experts(given: dict[str, Any], pool: str) -> dict[str, Any]:
    """A size that means all of a pool's GPUs, or none, becomes vLLM's switch."""
    size, switch = f"{pool}expert_parallel_size", f"{pool}enable_expert_parallel"
    tp, ranks = (
        given.get(pool + name, given.get(name, 1)) for name in ("tp", "data_parallel_size")
    )
    if size not in given:
        return given
    dealt = given[size] > 1
    if tp * ranks > 1 and given.get(switch, dealt) != dealt:
        raise InputError(f"{flag(size)} {given[size]} contradicts {flag(switch)}. Give only one.")
    if given[size] in (1, tp * ranks):
        given[switch] = given.pop(size) > 1
    return given


def _ranks_as_replicas(given: dict[str, Any]) -> dict[str, Any]:
    """Data-parallel ranks that share no experts never wait for each other."""
    check_range("--data-parallel-size", given.get("data_parallel_size"), 1, MAX_REPLICAS)
    model, dealt = given.get("model"), given.get("expert_parallel_size", 1) > 1
    if model.experts if model else (dealt or given.get("enable_expert_parallel")):
        return given
    ranks = given.pop("data_parallel_size", 1)
    if ranks > 1 and given.get("autoscale"):
        raise InputError(
            "A dense model's data-parallel ranks are replicas, which --autoscale adds one by one. "
            "Leave out --data-parallel-size."
        )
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


def _check_drafts(engine: Engine, given: Settings) -> None:
    if (drafts := given.get("num_speculative_tokens", 0)) < 1:
        return
    if not engine.speculates:
        raise InputError(_lacking(engine, "--num-speculative-tokens", lambda each: each.speculates))
    if "acceptance_length" not in given:
        raise acceptance_needed(draft_method(given) or "", drafts, engine.reports_acceptance)


def _with_states_to_run_in(engine: Engine, deployment: Deployment, asked: bool) -> Deployment:
    """Lower --max-num-seqs to the recurrent states that the engine sets aside."""
    model = deployment.model
    if not (model and engine.own_memory_rule and layout_of(deployment).recurrent_groups):
        return deployment
    if not (most := capacity(deployment).most_running) or most >= deployment.max_num_seqs:
        return deployment
    if asked:
        note = f"{engine.label} has recurrent states for {most:,} requests, so no more run at once."
        model = replace(model, approximations=(*model.approximations, note))
    return replace(deployment, model=model, max_num_seqs=most)


def _lacking(engine: Engine, what: str, offers: Callable[[Engine], bool]) -> str:
    able = " or ".join(name for name, each in ENGINES.items() if offers(each))
    return f"{what} needs --scheduler {able}. It is not modelled for {engine.name}."


def _conflicts(engine: Engine, pool: Deployment) -> Iterator[str]:
    policy = pool.scheduling_policy
    needs: list[tuple[bool, str, Callable[[Engine], bool]]] = [
        (pool.pad_prompts, "--pad-prompts", lambda each: each.whole_batches),
        (pool.pipeline_parallel_size > 1, "A pipeline", lambda each: each.pipelines),
        (bool(pool.kv_offloading_size), "--kv-offloading-size", lambda each: bool(each.loading)),
        (pool.split.dp > 1, "--data-parallel-size", lambda each: each.shares_experts),
        (
            bool(pool.expert_parallel_size),
            "--expert-parallel-size",
            lambda each: each.shares_experts,
        ),
        (
            any(policy in each.own_policies for each in ENGINES.values()),
            f"--scheduling-policy {policy}",
            lambda each: policy in each.own_policies,
        ),
    ]
    for asked, what, offers in needs:
        if asked and not offers(engine):
            yield _lacking(engine, what, offers)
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
    yield from offloading_conflicts(pool)
    yield from engine.conflicts(pool)
