"""What a replay's figures rest on, or leave out."""

from planner.engines.dialects import DIALECTS
from planner.replay import Replay
from planner.simulator import request as state
from planner.simulator.jit import Array


def warnings(replay: Replay) -> list[str]:
    """Everything that the figures rest on, or leave out, and that the user did not ask for."""
    model, engine = replay.deployment.model, DIALECTS[replay.deployment.scheduler].label
    found = [*replay.trace.warnings, *_unserved(replay), *_idle_flags(replay), *_assumed(replay)]
    found += [f"{engine} would refuse to start: {why}." for why in replay.capacity.refusals]
    if (share := replay.uncovered_share) > 0.01:
        found.append(
            f"{share:.0%} of simulated time was in steps larger than any that the profile "
            "measured; their cost is extrapolated."
        )
    return [*found, *(model.approximations if model else ()), *replay.cost.caveats]


def _reserves(replay: Replay) -> bool:
    deployment = replay.deployment
    return deployment.kv_allocation == "max-tokens" or deployment.scheduler == "sglang"


def _idle_flags(replay: Replay) -> list[str]:
    deployment, trace = replay.deployment, replay.trace
    idle = deployment.without_effect()
    if deployment.max_tokens and not _reserves(replay):
        idle.append("--max-tokens")
    found = [f"{name} has no effect with these settings." for name in idle]
    for chosen, column, name in (
        (deployment.scheduling_policy == "priority", trace.priority, "priority"),
        (deployment.scheduling_policy == "fair-share", trace.tenant, "tenant"),
    ):
        if chosen and column is None:
            found.append(
                f"The trace has no {name} column, so the queue is first come first served."
            )
    if deployment.router == "prefix-aware" and not (
        trace.prefixes and deployment.enable_prefix_caching
    ):
        found.append("Without hash_ids and prefix caching, prefix-aware routing is least-loaded.")
    return found


def _assumed(replay: Replay) -> list[str]:
    deployment, pool, found = replay.deployment, replay.prefill, []
    if deployment.scheduler != "vllm" and replay.cost.profile.source != "step-cost":
        found.append(
            f"The {deployment.scheduler} scheduler follows a description, not a recording. Step "
            "costs are the profile's and memory is sized as in vLLM, so only batching differs."
        )
    unknown_limits = replay.trace.max_tokens is None and not deployment.max_tokens
    if _reserves(replay) and unknown_limits and replay.capacity.blocks:
        found.append(
            "The trace has no max_tokens, so each request reserves exactly the output that it "
            "makes. Real clients ask for more: give their limit as --max-tokens."
        )
    if (stated := replay.capacity.blocks) and replay.settings.blocks > 1.05 * stated:
        found.append(
            "KV capacity is stated as if every layer kept every token. Sliding-window layers keep "
            f"fewer, so at this trace's lengths {replay.settings.blocks / stated:.2g}× as many "
            "tokens are taken to fit."
        )
    if pool and pool.peak_parked_tokens > (
        pool.settings.replicas * pool.settings.blocks * pool.settings.block_size
    ):
        found.append(
            "More KV waited for the link or the decode pool than the prefill pool can hold. A real "
            "one would stall, and its TTFT would be worse than shown."
        )
    return found


def _unserved(replay: Replay) -> list[str]:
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
    found = [
        f"{_named(replay, status == code)} rejected, and counted as missing the SLO: {cause}."
        for code, cause in causes.items()
        if (status == code).any()
    ]
    cut = replay.completed & (replay.generated < replay.trace.output_tokens)
    if cut.any():
        found.append(f"{_named(replay, cut)} stopped early at {too_long}, as vLLM would stop them.")
    return found


def _named(replay: Replay, chosen: Array) -> str:
    names = replay.trace.ids()[chosen]
    shown = ", ".join(map(str, names[:3])) + (", …" if len(names) > 3 else "")
    return (
        f"1 request (id {shown})" if len(names) == 1 else f"{len(names):,} requests (ids {shown})"
    )
