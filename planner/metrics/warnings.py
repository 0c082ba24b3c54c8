"""What a replay's figures rest on, or leave out."""

from dataclasses import replace

from planner.cost.bundled import ENGINES
from planner.cost.profile import Cost
from planner.engines import engine_of
from planner.engines.eager import TIMED_EAGERLY, beside_eager_steps
from planner.engines.kv_plan import grows_by_chunk, layout_of
from planner.engines.vllm import VLLM
from planner.metrics import guesses
from planner.metrics.logged import contradictions
from planner.metrics.notices import Code, Notice, passed_on
from planner.metrics.offload import offloading_notices
from planner.replay import Replay
from planner.simulator import request as state
from planner.simulator.jit import Array
from planner.simulator.policies.sglang_queue import MOST_MATCHED
from planner.simulator.settings import SGLANG

REMEDIES = {
    state.OVER_MODEL_LEN: "Raise it, if the model allows.",
    state.OVER_KV_CACHE: "A higher --tp or an fp8 KV cache makes room.",
    state.OVER_TOKEN_BUDGET: "Raise --max-num-batched-tokens, or turn chunked prefill on.",
    state.LIVELOCKED: "Give the KV cache more room.",
    state.NO_REPLICA: "Add another.",
}


def warnings(replay: Replay) -> list[Notice]:
    """Everything that the figures rest on, or leave out, and that the user did not ask for."""
    model, engine = replay.deployment.model, engine_of(replay.deployment).label
    trace = replay.trace
    if TIMED_EAGERLY in replay.cost.caveats:
        trace = replace(trace, warnings=beside_eager_steps(trace.warnings))
    found = list(guesses.of_the_reader(trace, replay.deployment))
    found += [
        *_unserved(replay),
        *_idle_flags(replay),
        *_assumed(replay),
        *offloading_notices(replay),
        *_unrecorded(replay),
        *contradictions(replay),
    ]
    found += [*guesses.unchecked_gpus(replay.cost), *guesses.synthetic(replay.trace)]
    found += [*guesses.shared_memory(replay), *guesses.thin_cache(replay.deployment)]
    found += guesses.unknown_reuse(replay.trace, replay.deployment)
    for why in replay.capacity.refusals:
        text = f"{engine} would refuse to start: {why}."
        found.append(
            Notice(
                Code.WOULD_NOT_START,
                text,
                "Change that setting, as the launch line does where it can.",
                why,
            )
        )
    if (share := replay.uncovered_share) > 0.01:
        text = (
            f"{share:.0%} of simulated time was in steps larger than any that the profile "
            "measured; their cost is extrapolated."
        )
        remedy = "Measure larger steps with `servecast calibrate`, or lower the scheduler's limits."
        found.append(Notice(Code.EXTRAPOLATED, text, remedy))
    if model:
        found += passed_on(Code.MODEL_APPROXIMATED, model.approximations)
    return found + passed_on(Code.STEP_COST, _caveats(replay.cost))


def _caveats(cost: Cost) -> list[str]:
    """Less what a datasheet's profile says of itself, which `unchecked_gpus` has said."""
    profiles = [each.profile for each in (cost, cost.prefill) if each]
    said = {text for each in profiles if each.source == "datasheet" for text in each.caveats}
    return [text for text in cost.caveats if text not in said]


def _reserves(replay: Replay) -> bool:
    deployment = replay.deployment
    return deployment.kv_allocation == "max-tokens" or engine_of(deployment).reserves_for_max_tokens


def _idle_flags(replay: Replay) -> list[Notice]:
    deployment, trace = replay.deployment, replay.trace
    idle = deployment.without_effect()
    if deployment.max_tokens and (deployment.ignore_eos or not _reserves(replay)):
        idle.append("--max-tokens")
    if deployment.ignore_eos and not _reserves(replay):
        idle.append("--ignore-eos")
    texts = {}
    if idle:
        named, one = ", ".join(idle), len(idle) == 1
        verb, them = ("has", "it") if one else ("have", "them")
        texts[named] = f"{named} {verb} no effect with these settings. Leave {them} out."
    for policy, column, name in (
        ("priority", trace.priority, "priority"),
        ("fair-share", trace.tenant, "tenant"),
    ):
        if deployment.scheduling_policy == policy and column is None:
            texts[policy] = (
                f"The trace has no {name} column, so the queue is first come first served. "
                f"Name one with --columns {name}=COLUMN."
            )
    cached = trace.prefixes and deployment.enable_prefix_caching
    if deployment.scheduling_policy == "lpm" and not cached:
        texts["lpm"] = "Without hash_ids and prefix caching, lpm is first come first served."
    if deployment.router == "prefix-aware" and not cached:
        texts[deployment.router] = (
            "Without hash_ids and prefix caching, prefix-aware routing is least-loaded."
        )
    return [Notice(Code.NO_EFFECT, text, subject=subject) for subject, text in texts.items()]


def _stand_ins(replay: Replay) -> list[str]:
    engine, profile, found = engine_of(replay.deployment), replay.cost.profile, []
    if profile.source == "step-cost" or (engine is VLLM and profile.scheduler in ("", VLLM.name)):
        return []
    if not engine.checked_against:
        found.append("the scheduler follows a description, not a recording")
    if profile.scheduler != engine.name and (profile.step or engine.name not in ENGINES):
        found.append(f"step costs are those of {profile.name}, which are not its own")
    if not engine.own_memory_rule:
        found.append("memory is sized as in vLLM")
    return found


def _assumed(replay: Replay) -> list[Notice]:
    deployment, found = replay.deployment, []
    engine, name = engine_of(deployment), deployment.scheduler
    if stand_ins := _stand_ins(replay):
        text = f"For {engine.label}, {'; '.join(stand_ins)}."
        remedy = "Measure that engine with `servecast calibrate endpoint`."
        found.append(Notice(Code.VLLM_COSTS_STAND_IN, text, remedy, name))
    pipelined = deployment.pipeline_parallel_size > 1 and deployment.async_scheduling
    if pipelined and not replay.settings.waits_for_tokens:
        text = (
            "With --step-cost an asynchronous pipeline is timed as in vLLM's recordings, where a "
            "decode does not wait for its last token. TPOT can be up to half too low."
        )
        found.append(Notice(Code.STEP_COST, text, "Add --no-async-scheduling, or use a profile."))
    if deployment.router == "prefix-aware" and replay.has_ranks:
        text = (
            "Prefix-aware routing is replayed as choosing the data-parallel rank. The engine's own "
            "load balancer ignores prefixes."
        )
        remedy = "Use a router that addresses each rank, as llm-d's does."
        found.append(Notice(Code.ROUTER_CHOOSES_RANKS, text, remedy))
    unknown_limits = replay.trace.max_tokens is None and not deployment.max_tokens
    if (
        _reserves(replay)
        and unknown_limits
        and not deployment.ignore_eos
        and replay.capacity.blocks
    ):
        text = (
            "The trace has no max_tokens, so each request reserves exactly the output that it "
            "makes."
        )
        remedy = "Real clients ask for more: give their limit as --max-tokens."
        found.append(Notice(Code.OUTPUT_LIMIT_UNKNOWN, text, remedy))
    layout = layout_of(deployment)
    hybrid = layout.window_groups or layout.recurrent_groups
    if hybrid and replay.capacity.blocks and not grows_by_chunk(deployment):
        text = (
            "This engine's pools for hybrid models are not modelled. Sliding-window layers are "
            "taken to keep every token, and a cache hit to need no recurrent state."
        )
        if engine.own_memory_rule:
            text = (
                "This engine's pools for windows and recurrent states are sized by its own rule. "
                "Windows are taken never to run out first, and a hit to need no recurrent state."
            )
        remedy = "Compare with --scheduler vllm, whose pool is modelled."
        found.append(Notice(Code.HYBRID_CACHE_STANDS_IN, text, remedy))
    return found


def _unrecorded(replay: Replay) -> list[Notice]:
    """Where SGLang's scheduler is replayed beyond what its recordings cover."""
    deployment = replay.deployment
    if replay.settings.policy != SGLANG:
        return []
    cached = replay.trace.prefixes is not None and deployment.enable_prefix_caching
    ranks = cached and deployment.scheduling_policy == "lpm"
    cases = {
        "speculation follows vLLM's rules": deployment.num_speculative_tokens > 0,
        "a pipeline follows vLLM's rules": deployment.pipeline_parallel_size > 1,
        "cache hits with pages of several tokens can differ": cached and deployment.block_size > 1,
        f"lpm leaves a queue of over {MOST_MATCHED} in its order, and SGLang may rank its head": (
            ranks and replay.measured.totals.peak_waiting > MOST_MATCHED
        ),
    }
    if not (departures := [text for text, applies in cases.items() if applies]):
        return []
    text = f"No recording of SGLang covers this: {'; '.join(departures)}."
    return [Notice(Code.UNRECORDED, text, "Check it against a server with `servecast validate`.")]


def _unserved(replay: Replay) -> list[Notice]:
    deployment = replay.deployment
    status = replay.requests["status"].copy()  # packed, as it is read once for each cause
    too_long = f"--max-model-len {deployment.length_limit or 0:,}"
    cache = f"a KV cache of {replay.capacity.tokens or 0:,} tokens"
    cache += ", or for the prefill pool's" if replay.prefill else ""
    causes = {
        state.OVER_MODEL_LEN: f"the prompt leaves no room for output under {too_long}",
        state.OVER_KV_CACHE: f"too long for {cache}",
        state.OVER_TOKEN_BUDGET: "too long for one step, with chunked prefill off",
        state.LIVELOCKED: "preempted without end by a request of the same priority and arrival",
        state.SHED: "the replica was at --max-queued-requests or --max-concurrent-requests",
        state.TIMED_OUT: f"unfinished at --timeout-s {deployment.timeout_s or 0:g}",
        state.NO_REPLICA: "the only replica was lost",
    }
    found = []
    for code, cause in causes.items():
        if (rejected := status == code).any():
            text = f"{_named(replay, rejected)} rejected, and counted as missing the SLO: {cause}."
            remedy = REMEDIES.get(code, "Raise that limit, or add replicas.")
            found.append(Notice(Code.REJECTED, text, remedy, str(code)))
    cut = replay.completed & (replay.generated < replay.trace.output_tokens)
    if cut.any():
        text = f"{_named(replay, cut)} stopped early at {too_long}, as vLLM would stop them."
        found.append(Notice(Code.TRUNCATED, text, REMEDIES[state.OVER_MODEL_LEN]))
    return found


def _named(replay: Replay, chosen: Array) -> str:
    names = replay.trace.ids()[chosen]
    shown = ", ".join(map(str, names[:3])) + (", …" if len(names) > 3 else "")
    return (
        f"1 request (id {shown})" if len(names) == 1 else f"{len(names):,} requests (ids {shown})"
    )
