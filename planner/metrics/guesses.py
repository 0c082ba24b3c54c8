"""Inputs that nothing has confirmed, and that could change the answer by more than its band."""

from collections.abc import Iterator

from planner.catalog.memory import GIB
from planner.cost.evidence import SERVED_GPUS
from planner.cost.profile import Cost
from planner.deployment import Deployment
from planner.engines import capacity
from planner.engines.kv_plan import layout_of
from planner.metrics.notices import Code, Notice, passed_on
from planner.replay import Replay
from planner.trace.growth import INFERRED
from planner.trace.intervals import UNSEEN, Intervals
from planner.trace.reuse import TURN_TOKENS, reusable_share
from planner.trace.trace import Trace

DECISIVE_REUSE = 0.4  # of all tokens, in and out
NOTABLE_HITS = 0.15  # of the tokens that a running request holds
MEMORY_ERROR_GIB = 0.8  # the most by which a KV cache was overestimated, against start-up logs
THIN_CACHE_GIB = 3 * MEMORY_ERROR_GIB

STATE_REUSE = (
    "Log cached tokens or prefix hashes, or give your servers' --prefix-hit-rate (0 for none)."
)


def unchecked_gpus(cost: Cost) -> Iterator[Notice]:
    for profile in (each.profile for each in (cost, cost.prefill) if each):
        composed = profile.source == "composed" and profile.gpu not in SERVED_GPUS
        if composed or profile.source == "datasheet":
            basis = "sums of kernel times" if composed else "estimates from the datasheet"
            yield Notice(
                Code.GPU_UNCHECKED,
                f"Step costs for {profile.gpu} are {basis}, and were never checked against a real "
                "server, so even their error band is a guess.",
                "Before you buy, rent one and run `servecast calibrate endpoint` on it.",
                profile.gpu,
                f"step costs for {profile.gpu} that were never checked against a real server",
            )


def thin_cache_gib(pool: Deployment) -> float | None:
    """The cache is what the weights leave, so a small one has all of the estimate's error."""
    if pool.kv_size_is_stated or not (tokens := capacity(pool).tokens):
        return None
    gib = tokens * layout_of(pool).token_bytes / GIB
    return gib if gib < THIN_CACHE_GIB else None


def thin_cache(deployment: Deployment) -> Iterator[Notice]:
    for pool in filter(None, (deployment, deployment.prefill_pool)):
        if gib := thin_cache_gib(pool):
            yield Notice(
                Code.THIN_CACHE,
                f"The model barely fits, leaving {gib:.1f} GiB of each GPU for the KV cache. That "
                f"estimate can be {MEMORY_ERROR_GIB} GiB too high, so a real server may hold far "
                "fewer tokens, or not start.",
                "Start one and give its log to --from-server, or spread the model over more GPUs.",
                guess="a KV cache so small that the error of its size matters",
            )


def synthetic(trace: Trace) -> Iterator[Notice]:
    if trace.synthetic:
        text = "The traffic is synthetic: its lengths, bursts and shared prefixes are made up."
        remedy = "Buy only on a log of your own requests."
        yield Notice(Code.SYNTHETIC, text, remedy, guess="synthetic traffic")
    if trace.metered:
        yield synthesized(trace.metered.intervals, UNSEEN)


def synthesized(intervals: Intervals, effect: str) -> Notice:
    return Notice(
        Code.SYNTHESIZED,
        intervals.caveat(effect),
        "A request log of the busiest hour would show them.",
        guess=f"requests {intervals.origin} (shorter bursts are unknown, {effect})",
    )


def of_the_reader(trace: Trace, deployment: Deployment) -> Iterator[Notice]:
    """The trace's own warnings, of which one is a guess."""
    yield from passed_on(Code.TRACE, (text for text in trace.warnings if text != INFERRED))
    if INFERRED in trace.warnings and deployment.enable_prefix_caching:
        yield Notice(Code.REUSE_INFERRED, INFERRED, guess="prefixes inferred from session growth")


def shared_memory(replay: Replay) -> Iterator[Notice]:
    """Counted hits are on one text, which running requests share. Conversations' are not."""
    if not replay.trace.has_counted_hits or replay.capacity.tokens is None:
        return
    rows = replay.requests
    own = 1 - rows["cached"].sum() / (rows["prompt"].sum() + replay.generated.sum() / 2)
    used = replay.measured.totals.peak_blocks / max(1, replay.kv.blocks)
    if own < 1 - NOTABLE_HITS and used > own:
        yield Notice(
            Code.SYNTHESIZED,
            "Cache hits are replayed on one common text, which takes KV memory once. If each "
            "request hits a history of its own, as in chats and agents, the fullest moment needs "
            f"about {used / own:.0%} of this fleet's KV cache.",
            "A plan's figure in bursts allows for that. A request log would settle it.",
            "memory",
            "cache hits on one common text, without which KV memory would run out",
        )


def reuse_could_matter(trace: Trace, deployment: Deployment) -> bool:
    """Whether the trace is silent on shared prefixes, and its prompts have room for long ones."""
    unknown = trace.prefix_reuse == "unknown" and deployment.enable_prefix_caching
    return unknown and reusable_share(trace) >= DECISIVE_REUSE


def unknown_reuse(trace: Trace, deployment: Deployment) -> Iterator[Notice]:
    if reuse_could_matter(trace, deployment):
        yield Notice(
            Code.REUSE_UNKNOWN,
            "The trace does not say which prompts start alike, so none is a cache hit. If they "
            f"resend a history and add up to {TURN_TOKENS:,} new tokens, prefix caching spares "
            f"{reusable_share(trace):.0%} of all tokens, and far fewer GPUs may do.",
            STATE_REUSE,
            guess="unknown prefix reuse",
        )
