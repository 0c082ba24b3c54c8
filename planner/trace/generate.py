"""Seeded synthetic workloads, for teams without a log."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import RandomState  # unlike Generator, its streams never change
from numpy.typing import NDArray

from planner.errors import InputError, check_range, unknown
from planner.trace.curve import LoadCurve
from planner.trace.trace import (
    NS,
    Ints,
    Prefixes,
    Sessions,
    Trace,
    check_hashes,
    dense,
    offsets_of,
    ranges,
)
from planner.trace.turns import added_up

TOKENS_PER_HASH = 128
MAX_GENERATED = 5_000_000
MAX_USERS = 100_000
BURSTY_CV = 3.0  # of the gaps between arrivals; Poisson has 1
DAILY_SWING = 0.6  # the peak is this much above the mean rate, and the night as much below
DAY_S = 86_400
POOL_TURNS = 20_000  # in the made-up sessions that traffic is drawn from
CONTEXT_TOKENS = 100_000  # of history, after which a session starts afresh
ANSWER_TOKENS_PER_S = 50  # sets the times of later turns, which a closed loop replaces


@dataclass(frozen=True)
class Preset:
    """A conversation opens with a system prompt, and each turn resends all that came before."""

    system_tokens: int
    system_prompts: int  # how many different ones there are
    new_tokens: int  # mean added by a turn
    output_tokens: int  # mean
    spread: float  # sigma of the log-normal lengths
    turns: float  # mean
    think_s: float  # from one turn to the next


PRESETS = {
    "chat": Preset(256, 4, 330, 200, 0.8, turns=2, think_s=20),
    "code": Preset(128, 1, 1900, 30, 0.9, turns=1, think_s=0),
    "rag": Preset(512, 2, 3500, 250, 0.4, turns=1.2, think_s=30),
    "agent": Preset(3072, 2, 700, 150, 0.9, turns=10, think_s=5),
}


def generate(
    preset: str = "chat",
    arrivals: str = "poisson",
    rate: float = 10,
    duration_s: float = 600,
    seed: int = 0,
    curve: LoadCurve | None = None,
) -> Trace:
    """With a `curve` of that duration, the rate follows its shape."""
    if preset not in PRESETS:
        raise unknown("preset", preset, PRESETS)
    check_range("--rate", rate, 1e-6, 10**9)
    check_range("--duration in seconds", duration_s, 0.001, 10**9)
    check_range("--seed", seed, 0, 2**32 - 1)
    count = round(rate * duration_s)
    if not 1 <= count <= MAX_GENERATED:
        raise InputError(
            f"That makes {count:,} requests. Set --rate and --duration for 1 to {MAX_GENERATED:,}."
        )
    random = RandomState(seed)
    times = _arrivals(random, arrivals, count, duration_s)
    micros = np.rint((curve.times_at(times / duration_s) if curve else times) * 1e6).astype(
        np.int64
    )
    prompt, output, prefixes = _conversations(random, PRESETS[preset], count, rate)
    return Trace(micros * (NS // 10**6), prompt, output, prefixes=prefixes, synthetic=True)


def _arrivals(random: RandomState, kind: str, count: int, duration_s: float) -> NDArray[np.float64]:
    shapes = {"poisson": 1.0, "bursty": BURSTY_CV**-2, "daily": 1.0}
    if kind not in shapes:
        raise unknown("kind of arrivals", kind, shapes)
    elapsed = np.cumsum(random.gamma(shapes[kind], size=count + 1))
    share = elapsed[:-1] / elapsed[-1]
    if kind != "daily":
        return np.asarray(share * duration_s)
    day = min(DAY_S, duration_s)  # a shorter trace holds one whole day, sped up
    times = np.linspace(0, duration_s, min(math.ceil(duration_s / day) * 1440, 10**7))
    load = times - DAILY_SWING * day / math.tau * np.sin(times / day * math.tau)
    return np.asarray(np.interp(share * load[-1], load, times))


def _conversations(
    random: RandomState, preset: Preset, count: int, rate: float
) -> tuple[NDArray[np.int32], NDArray[np.int32], Prefixes]:
    """Deal the arrivals to users in rounds, as many users as make each wait `think_s` on average.

    Users start some turns before the trace does, so that it opens in the middle of conversations.
    """
    users = min(max(1, round(rate * preset.think_s)), count, MAX_USERS)
    earlier = math.ceil(3 * (preset.turns - 1))
    rounds = earlier + math.ceil(count / users)
    size = users * rounds  # every user's turns, one user after another

    new, output = _lengths(random, preset, size)
    opens = random.random_sample(size) < 1 / preset.turns
    opens[::rounds] = True
    conversation = np.cumsum(opens) - 1
    said = np.cumsum(new + output) - new - output
    prompt = preset.system_tokens + said - said[opens][conversation] + new
    system = random.randint(preset.system_prompts, size=opens.sum())

    # In a fixed order, round-robin routing would send each user back to the same replica.
    order = random.random_sample((rounds - earlier, users)).argsort()
    rows = (order * rounds + np.arange(earlier, rounds)[:, None]).ravel()[:count]
    prompt, output, conversation = prompt[rows], output[rows], conversation[rows]
    prefixes = _prefixes(preset, prompt, conversation, system)
    return prompt.astype(np.int32), output.astype(np.int32), prefixes


def made_up_sessions(
    name: str, turns: float | None, think_s: float | None, common_prefix: int | None, seed: int
) -> Trace:
    """Sessions of a preset's kind, all starting at zero, for a `SessionPool` to draw from."""
    if name not in PRESETS:
        raise unknown("preset", name, PRESETS)
    preset = PRESETS[name]
    turns = preset.turns if turns is None else turns
    think_s = preset.think_s if think_s is None else think_s
    check_range("--turns", turns, 1.1, 1000)
    check_range("--think in seconds", think_s, 0, 10**5)
    check_range("--common-prefix", common_prefix, 0, 200_000)
    check_range("--seed", seed, 0, 2**32 - 1)
    if common_prefix is not None:
        preset = replace(preset, system_tokens=common_prefix, system_prompts=1)
    random, count = RandomState(seed), math.ceil(POOL_TURNS / turns)
    quantiles = (np.arange(count) + 0.5) / count  # of a geometric law, so that the mean is right
    each = np.ceil(np.log(quantiles) / math.log(1 - 1 / turns)).astype(np.int64)
    session, first = np.repeat(np.arange(count), each), np.repeat(offsets_of(each)[:-1], each)
    new, output = _lengths(random, preset, len(session))
    said = np.cumsum(new + output) - new - output
    later = np.arange(len(session)) > first
    opens = ~later | (np.diff((said - said[first]) // CONTEXT_TOKENS, prepend=0) > 0)
    conversation = np.cumsum(opens) - 1
    prompt = preset.system_tokens + said - said[opens][conversation] + new
    system = random.randint(preset.system_prompts, size=count)[session[opens]]
    think_ns = np.where(later, np.rint(random.exponential(think_s * 1000, len(session))) * 10**6, 0)
    previous = np.where(later, np.arange(len(session)) - 1, -1)
    gaps = np.where(later, output[previous] * (NS // ANSWER_TOKENS_PER_S) + think_ns, 0)
    arrival = added_up(previous, gaps.astype(np.int64))
    return Trace(
        arrival,
        prompt.astype(np.int32),
        output.astype(np.int32),
        prefixes=_prefixes(preset, prompt, conversation, system),
        synthetic=True,
        sessions=Sessions(session.astype(np.int32), previous, think_ns.astype(np.int64)),
    ).take(np.argsort(arrival, kind="stable"))


def _lengths(random: RandomState, preset: Preset, size: int) -> tuple[Ints, Ints]:
    """The tokens that each turn adds, and its output."""

    def lengths(mean: int) -> Ints:
        drawn = random.lognormal(math.log(mean) - preset.spread**2 / 2, preset.spread, size)
        return np.rint(drawn).clip(1, 16 * mean).astype(np.int64)

    return lengths(preset.new_tokens), lengths(preset.output_tokens)


def _prefixes(preset: Preset, prompt: Ints, conversation: Ints, system: Ints) -> Prefixes:
    """`system` is the system prompt of each conversation."""
    counts = prompt // TOKENS_PER_HASH
    check_hashes(int(counts.sum()), 12 * MAX_GENERATED)
    longest = np.zeros(len(system), np.int64)
    np.maximum.at(longest, conversation, counts)
    depth, owner = ranges(0, counts), np.repeat(conversation, counts)
    common = preset.system_tokens // TOKENS_PER_HASH
    private = preset.system_prompts * common + offsets_of(longest)
    ids = depth + np.where(depth < common, system[owner] * common, private[owner])
    return Prefixes(offsets_of(counts), dense(ids), TOKENS_PER_HASH)
