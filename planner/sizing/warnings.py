"""What a plan rests on or leaves out, beyond the warnings of its replays."""

import math
from collections.abc import Iterator

from planner.metrics import backlog
from planner.metrics.guesses import STATE_REUSE
from planner.metrics.notices import Code, Notice
from planner.sizing.design import Design
from planner.sizing.fleets import FleetDescriber
from planner.sizing.question import Question
from planner.sizing.results.fleets import parallelism, split_of
from planner.sizing.results.plan import CapacityPlan
from planner.sizing.space import Space
from planner.sizing.stress import GROWTH
from planner.sizing.trial import Trial
from planner.trace.trace import Trace

FEWEST_EACH = 5  # requests for each client
DECISIVE_SAVING = 0.2  # of the minimum's GPUs; less is within the error of step costs


def fleet_notices(
    describer: FleetDescriber, recommended: Trial, minimum: Trial, current: Design | None
) -> list[Notice]:
    """Those of the replays, but for the two matters on which a plan knows better.

    It has searched what prefix reuse could change, and only today's fleet can have served the log.
    """
    found = describer.notices(recommended) + describer.notices(minimum)
    settled = {Code.REUSE_UNKNOWN, Code.LOG_DIFFERS}
    if not current:
        return [notice for notice in found if notice.code not in settled]
    today = describer.notices(Trial(current, current.deployment.replicas))
    settled |= {Code.LOG_OUT_OF_REACH, Code.LOG_SLOWER}
    kept = [notice for notice in found if notice.code not in settled]
    return kept + [n for n in today if n.guess and n.code != Code.REUSE_UNKNOWN]


def missed(case: Trial | None) -> Iterator[Notice]:
    """`case` is one in which the recommended fleet fails, although it passes at all its margins."""
    if case:
        slower = case.conditions.slowdown(case.design) - 1
        steps = f"steps {slower:.0%} slower" if slower else "the central step cost"
        yield Notice(
            Code.RECOMMENDED_MISSES,
            f"The recommended fleet misses the SLO at {steps}, with {case.replicas:,} in service "
            f"and {case.conditions.load:g}× the traffic.",
            "Leave --replicas to the search, or add --search router.",
        )


def reuse_decides(minimum: Trial, with_reuse: Trial | None) -> Iterator[Notice]:
    if with_reuse and with_reuse.gpus <= (1 - DECISIVE_SAVING) * minimum.gpus:
        yield Notice(
            Code.REUSE_UNKNOWN,
            "The trace does not say which prompts start alike, so none is a cache hit. With the "
            "prefix reuse that their lengths allow, as in an agent's or a chat's history, the "
            f"minimum could fall from {minimum.gpus:,} GPUs to {with_reuse.gpus:,}.",
            STATE_REUSE,
            guess=f"unknown prefix reuse, which could cut the minimum from {minimum.gpus:,} GPUs "
            f"to {with_reuse.gpus:,}",
        )


def plan_notices(
    plan: CapacityPlan, question: Question, space: Space, trace: Trace, recommended: Trial
) -> list[Notice]:
    return [
        *space.untried,
        *_uncovered(plan),
        *_no_prefill_spare(plan),
        *_prices(question, space),
        *_shortened(plan, question),
        *_trace_too_short(plan, trace, recommended),
        *_host_memory(plan, question),
    ]


def _uncovered(plan: CapacityPlan) -> Iterator[Notice]:
    margins = plan["margins"]
    if not math.isclose(margins["slowdown"], margins["band"], abs_tol=1e-9):
        yield Notice(
            Code.BAND_NOT_COVERED,
            f"No candidate meets the SLO if steps are {margins['band']:.0%} slower, the slow end "
            "of the error band. The recommendation covers only "
            f"{margins['slowdown']:.0%}.",
            "Loosen the SLO, or narrow the band with `servecast calibrate`.",
        )


def _no_prefill_spare(plan: CapacityPlan) -> Iterator[Notice]:
    if plan["margins"]["spare"] and plan["recommended"]["prefill_replicas"]:
        yield Notice(
            Code.NO_PREFILL_SPARE,
            "--spare covers the decode pool only. Losing a prefill replica may miss the SLO.",
            "Add spare prefill replicas to the count.",
        )


def _prices(question: Question, space: Space) -> Iterator[Notice]:
    remedy = "Give your own with --price GPU=DOLLARS."
    if left_out := question.unpriced_gpus():
        text = f"GPUs without a price were left out of the search: {', '.join(left_out)}."
        yield Notice(Code.NOT_SEARCHED, text, f"{remedy} --minimize gpus needs none.", "prices")
    if not any(len(question.choices().get(name, ())) > 1 for name in ("gpu", "prefill_gpu")):
        return
    gpus = [gpu for gpu in space.gpus() if gpu]
    unpriced = [gpu.name for gpu in gpus if not question.price_of(gpu)[0]]
    if unpriced and len(gpus) > 1 and not question.minimize:
        text = (
            "GPU types were ranked by the number of GPUs, not by cost, since there is no price for "
            f"{', '.join(unpriced)}. The fewest may cost the most."
        )
        yield Notice(Code.NOT_SEARCHED, text, remedy, "costs")
    elif not unpriced and any(question.price_of(gpu)[1] for gpu in gpus):
        text = "GPU types were compared at example prices."
        yield Notice(Code.EXAMPLE_PRICES, text, "Give your own with --price.")


def _shortened(plan: CapacityPlan, question: Question) -> Iterator[Notice]:
    for fleet, sets in ((plan["recommended"], "plan sets"), (plan["minimum"], "minimum has")):
        if (
            (length := fleet["settings"].get("max_model_len"))
            and length != question.given().get("max_model_len")
            and "max_model_len" not in question.choices()
        ):
            layout = parallelism(split_of(fleet))
            yield Notice(
                Code.MODEL_LEN_SHORTENED,
                f"At {layout} the KV cache cannot hold the model's full length, so the "
                f"{sets} --max-model-len {length}. Longer requests will be refused.",
                "If clients may send them, give a higher --tp.",
                f"{layout} {length}",
            )


def _trace_too_short(plan: CapacityPlan, trace: Trace, fleet: Trial) -> Iterator[Notice]:
    """More traffic plays the trace faster, until it is only a burst."""
    grown = GROWTH[-1] * (1 + plan["margins"]["headroom"])
    if clients := fleet.deployment.concurrency:
        if len(trace) < FEWEST_EACH * clients * max(grown, plan["holds_to_load"]):
            text = (
                f"Over {len(trace) // FEWEST_EACH:,} clients get fewer than {FEWEST_EACH} of the "
                "trace's requests each, so figures for more than that describe a burst."
            )
            yield Notice(Code.GROWTH_OPTIMISTIC, text, "Use a longer trace, or --copies.")
        return
    if trace.sessions and trace.sessions.later_turns:  # these are multiplied instead
        return
    most = trace.span_s / backlog.longest_s(trace, fleet.deployment, fleet.design.cost.step)
    if 0 < most < max(grown, plan["holds_to_load"]):
        pace = f"Played over {most:.2g}× as fast" if most > 1 else "Even at its own pace"
        yield Notice(
            Code.GROWTH_OPTIMISTIC,
            f"{pace}, the trace is shorter than its slowest requests, so figures for more traffic "
            "than that are optimistic.",
            "Use a longer trace, or --copies.",
        )


def _host_memory(plan: CapacityPlan, question: Question) -> Iterator[Notice]:
    caching, least = plan.get("caching"), plan["minimum"]
    if not (caching and caching["host_gib_per_node"]):
        if question.host_memory:
            text = (
                "--host-memory has no effect. Offloading is searched only where the trace says "
                "which prompts start alike, and --kv-offloading-size is not given."
            )
            yield Notice(Code.NO_EFFECT, text, subject="--host-memory")
        return
    chosen = next(each for each in caching["options"] if each["recommended"])
    if chosen["kv_offloading_size"]:
        gib = f"{chosen['host_gib_per_node']:,.0f} GiB"
        use = f"The fleet keeps KV in {gib} of each full node's host memory"
        guess = f"{gib} of free host memory in each node"
    elif size := least.get("kv_offloading_size"):
        use = f"Only the minimum keeps KV in host memory, {size:,.0f} GiB for each rank"
        guess = "free host memory, for the minimum and its range only"
    else:
        return
    if question.host_memory is None:
        remedy = "Give what you have with --host-memory GIB, or 0 for none."
        yield Notice(
            Code.HOST_MEMORY, f"{use}, which is assumed to be free.", remedy, "assumed", guess
        )
