"""What a router's results rest on."""

from collections.abc import Iterator

from planner.deployment.spec import PROMPT_ROUTERS
from planner.metrics.notices import Code, Notice
from planner.replay import Replay
from planner.replay.inputs import router_of


def router_notices(replay: Replay) -> Iterator[Notice]:
    trace, router = replay.trace, replay.deployment.router
    pools = [pool.settings for pool in (replay, replay.prefill) if pool]
    if all(pool.replicas * pool.ranks == 1 for pool in pools) and not replay.lives:
        return
    if router != router_of(trace, replay.deployment):
        text = (
            f"Metrics do not say which prompts start alike, so {router} routing is replayed as "
            "least-loaded, with the hits that were counted. A real one balances load less well."
        )
        guess = f"{router} routing that balances load perfectly"
        yield Notice(Code.SYNTHESIZED, text, "Size on a request log.", router, guess)
    elif router == "prefix-aware" and trace.prefixes and replay.deployment.enable_prefix_caching:
        text = "prefix-aware routing is an ideal: it sees what every cache holds, with no delay."
        remedy = "Compare it with --router weighted-prefix, approximate-prefix or session-affinity."
        yield Notice(Code.IDEAL_ROUTER, text, remedy)
    elif router == "session-affinity" and not (trace.sessions and trace.sessions.later_turns):
        text = "The trace has no sessions, so session-affinity routing is least-loaded."
        yield Notice(Code.NO_EFFECT, text, "Name them with --columns session_id=COLUMN.", router)
    elif router in PROMPT_ROUTERS and not trace.prefixes:
        text = f"Without hash_ids, {router} routing goes by load alone."
        yield Notice(Code.NO_EFFECT, text, subject=router)
    if router in ("session-affinity", *PROMPT_ROUTERS) and replay.has_ranks:
        text = (
            f"{router} routing is replayed as choosing the data-parallel rank. The engine's own "
            "load balancer ignores sessions and prefixes."
        )
        remedy = "Use a router that addresses each rank, as SGLang's does with --dp-aware."
        yield Notice(Code.ROUTER_CHOOSES_RANKS, text, remedy)
