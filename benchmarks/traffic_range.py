"""How often the range for the traffic holds the minimum of another sample.

python -m benchmarks.traffic_range DATA

Each sample is sized, and its range is checked against the minimum of every other sample of its
kind. The range's constants were chosen on other generators, lengths, limits and seeds than these,
though the Azure hour was looked at too. It prints the table of docs/range.md, and exits with
status 1 if coverage is under 85% overall or steady traffic gets a wide range.
"""

import itertools
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import RandomState

from planner.cost.select import Costs
from planner.simulator.jit import Array
from planner.sizing.design import design_of
from planner.sizing.question import Question
from planner.sizing.search import Search
from planner.sizing.traffic import traffic_range
from planner.sizing.trial import Conditions, Evaluator, Trial
from planner.trace.curve import read_curve
from planner.trace.read import read_trace
from planner.trace.shape import scale_rate, window
from planner.trace.trace import NS, Trace

FLEET = {"model": "llama-3.1-8b", "gpu": "h100", "tp": 1, "max_num_batched_tokens": 2048}
SLO = ["ttft.p99=800ms", "tpot.p99=100ms"]
SPAN_S, RATE, SAMPLES, FIRST_SEED = 90, 50, 60, 2000
DAY_S, SHORT_DAY_S = 86_400, 1800  # a day is played in half an hour
SERVICES = ("m-large", "m-mid", "m-small")
LEAST_COVERED, WIDEST_STEADY = 0.85, 0.2
HOURS = {
    "Azure": ("azure2023_conv.csv", (5, 10, 20, 40), ("500ms", "2s"), "50ms"),
    "Mooncake": ("mooncake_conversation.jsonl", (1, 2, 4), ("10s", "20s"), "100ms"),
}


def poisson(random: RandomState, span_s: float, share: float = 1) -> Array:
    return random.uniform(0, span_s, random.poisson(share * RATE * span_s))


def one_peak(random: RandomState, span_s: float) -> Array:
    """A rate that rises evenly to three times its start, and falls again."""
    hill = random.triangular(0, span_s / 2, span_s, random.poisson(RATE * span_s / 2))
    return np.append(poisson(random, span_s, 0.5), hill)


def clumps(random: RandomState, span_s: float) -> Array:
    """Gaps with a coefficient of variation of 3."""
    times = np.cumsum(random.gamma(1 / 9, 9 / RATE, round(2 * RATE * span_s)))
    return times[times < span_s]


def cascades(random: RandomState, span_s: float) -> Array:
    """A Hawkes process: each request sets off 0.9 more, within a tenth of a second on average."""
    waves = [poisson(random, span_s, 0.1)]
    while len(parents := waves[-1].repeat(random.poisson(0.9, len(waves[-1])))):
        waves.append(parents + random.exponential(0.1, len(parents)))
    return np.concatenate(waves) % span_s


def batch_jobs(random: RandomState, span_s: float) -> Array:
    """Steady traffic, and a job every six seconds that sends a log-normal number in three."""
    sizes = random.lognormal(4, 0.9, random.poisson(span_s / 6)).astype(int)
    jobs = random.uniform(0, span_s, len(sizes)).repeat(sizes) + random.uniform(0, 3, sizes.sum())
    return np.append(poisson(random, span_s, 0.7), jobs % span_s)


KINDS: dict[str, Callable[[RandomState, float], Array]] = {
    "Poisson": poisson,
    "One peak": one_peak,
    "Clumps": clumps,
    "Cascades": cascades,
    "Batch jobs": batch_jobs,
}


class Sized(NamedTuple):
    minimum: int
    recommended: int
    low: int
    high: int
    warned: bool
    cpu_s: float


class Coverage(NamedTuple):
    pairs: int
    minimums: str
    covered: float
    above: float
    width: float  # the median, as a share of the minimum
    misses: int  # pairs in which the other sample needs more than was recommended
    warned: int  # of those
    cpu_s: float


def search_for(trace: Trace, question: Question, costs: Costs) -> Search:
    evaluator = Evaluator(trace, question.objectives())
    designs = [design_of(question.given(), question, costs)]
    return Search(evaluator, designs, lambda trials: map(evaluator.run, trials))


def size(trace: Trace, slo: Sequence[str], costs: Costs, slo_window: str | None = None) -> Sized:
    search = search_for(trace, Question(FLEET, slo, slo_window=slo_window), costs)
    least = search.fewest(Trial(search.designs[0], 8))
    assert least
    robust = search.fewest(replace(least, conditions=Conditions(band_position=1))) or least
    began = time.process_time()
    found = traffic_range(search, least, robust, [least.gpus, robust.gpus], None)
    (low, high), sampling = found["gpus_range_traffic"], found["sampling"]
    warned = not (sampling["recommended_covers"] and sampling["bounded"])
    return Sized(least.gpus, robust.gpus, low, high, warned, time.process_time() - began)


def coverage(pairs: Sequence[tuple[Sized, ...]]) -> Coverage:
    minimums = [plan.minimum for plan, _ in pairs]
    missed = [plan for plan, other in pairs if other.minimum > plan.recommended]
    return Coverage(
        len(pairs),
        f"{min(minimums)} to {max(minimums)}",
        float(np.mean([plan.low <= other.minimum <= plan.high for plan, other in pairs])),
        float(np.mean([other.minimum > plan.high for plan, other in pairs])),
        float(np.median([(plan.high - plan.low) / plan.minimum for plan, _ in pairs])),
        len(missed),
        sum(plan.warned for plan in missed),
        float(np.mean([plan.cpu_s for plan, _ in pairs])),
    )


def generated(
    kind: str, samples: int = SAMPLES, longer: int = 1, slo_window: str | None = None
) -> Coverage:
    sized, costs = [], Costs()
    for seed in range(FIRST_SEED, FIRST_SEED + samples):
        random = RandomState(seed)
        trace = requests_at(KINDS[kind](random, longer * SPAN_S), random)
        sized.append(size(trace, SLO, costs, slo_window))
    return coverage(list(itertools.permutations(sized, 2)))


def days(data: Path, service: str) -> list[Sized]:
    """Two weeks of a production service. Only its rates are real."""
    curve = read_curve(data / "load-curves" / "servegen_10min.csv", service)
    sized, costs, random = [], Costs(), RandomState(FIRST_SEED)
    for start_s in range(0, round(curve.duration_s), DAY_S):
        day = curve.part(start_s, DAY_S)
        count = random.poisson(RATE * SHORT_DAY_S * day.mean_rate / curve.mean_rate)
        times = day.times_at(random.uniform(size=count)) * SHORT_DAY_S / DAY_S
        sized.append(size(requests_at(times, random), SLO, costs))
    print(service, *(f"{d.minimum} ({d.low} to {d.high})" for d in sized), file=sys.stderr)
    return sized


def requests_at(times: Array, random: RandomState) -> Trace:
    prompt = random.randint(500, 7000, len(times), np.int32)
    output = random.geometric(1 / 40, len(times)).astype(np.int32)
    return Trace((np.sort(times) * NS).astype(np.int64), prompt, output)


def halves(data: Path, hour: str) -> Coverage:
    """Each half against the other, at several loads and limits."""
    name, scales, limits, tpot = HOURS[hour]
    trace, costs = read_trace(data / "traces" / name), Costs()
    pairs: list[tuple[Sized, ...]] = []
    middle = trace.span_s / 2
    both = window(trace, 0, middle), window(trace, middle, trace.span_s + 1)
    for scale, limit in itertools.product(scales, limits):
        slo = [f"ttft.p99={limit}", f"tpot.p99={tpot}"]
        sized = [size(scale_rate(half, scale), slo, costs) for half in both]
        each = (f"{half.minimum} ({half.low} to {half.high})" for half in sized)
        print(f"{hour} × {scale}, TTFT {limit}: {' and '.join(each)}", file=sys.stderr)
        pairs += itertools.permutations(sized)
    return coverage(pairs)


def main(data: Path) -> int:
    rows = {kind: generated(kind) for kind in KINDS}
    rows["Cascades, 4 times as long"] = generated("Cascades", SAMPLES // 3, longer=4)
    rows |= {
        f"{kind}, in windows": generated(kind, slo_window="10s") for kind in ("Poisson", "Cascades")
    }
    rows |= {f"Halves of {hour}": halves(data, hour) for hour in HOURS}
    weeks = [days(data, service) for service in SERVICES]
    rows["A day, and the next"] = coverage([p for w in weeks for p in itertools.pairwise(w)])
    rows["Any two days"] = coverage([p for w in weeks for p in itertools.permutations(w, 2)])
    print("| Traffic | Pairs | Minimum | In range | Above it | Width | Misses warned of | CPU-s |")
    print("|---" + "|--:" * 7 + "|")
    for name, row in rows.items():
        print(
            f"| {name} | {row.pairs:,} | {row.minimums} | {row.covered:.0%} | {row.above:.0%} "
            f"| {row.width:.0%} | {row.warned:,} of {row.misses:,} | {row.cpu_s:.2f} |"
        )
    overall = np.mean([row.covered for row in rows.values()])
    print(f"\nIn range: {overall:.0%} over the rows, in {time.process_time():.0f} CPU-s")
    return int(overall < LEAST_COVERED or rows["Poisson"].width > WIDEST_STEADY)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
