"""What a replay's figures rest on, or leave out."""

from planner.engine import request as state
from planner.engine.jit import Array
from planner.replay import Replay


def uncovered_share(replay: Replay) -> float:
    totals = replay.measured.totals
    return float(totals.uncovered_time / max(1.0, totals.busy_time))


def warnings(replay: Replay) -> list[str]:
    """Everything that the figures rest on, or leave out, and that the user did not ask for."""
    model = replay.deployment.model
    found = [*replay.trace.warnings, *_unserved(replay)]
    found += [f"vLLM would refuse to start: {why}." for why in replay.capacity.refusals]
    if (share := uncovered_share(replay)) > 0.01:
        found.append(
            f"{share:.0%} of simulated time was in steps larger than any that the profile "
            "measured; their cost is extrapolated."
        )
    return [*found, *(model.approximations if model else ()), *replay.cost.caveats]


def _unserved(replay: Replay) -> list[str]:
    deployment, status = replay.deployment, replay.requests["status"]
    too_long = f"--max-model-len {deployment.length_limit or 0:,}"
    causes = {
        state.OVER_MODEL_LEN: f"the prompt leaves no room for output under {too_long}",
        state.OVER_KV_CACHE: f"too long for a KV cache of {replay.capacity.tokens or 0:,} tokens",
        state.OVER_TOKEN_BUDGET: "too long for one step, with chunked prefill off",
        state.LIVELOCKED: "preempted without end by a request of the same priority and arrival",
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
