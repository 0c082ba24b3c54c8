"""How large the main pool was over a replay, and what an autoscaler's results rest on."""

from collections.abc import Iterator

import numpy as np

from planner.metrics.notices import Code, Notice
from planner.metrics.results import AutoscalerUse, ReplicaCount
from planner.replay import Replay
from planner.simulator.jit import Array
from planner.trace.trace import NS

AT_CEILING = 0.05  # of the time; more is worth a warning
SETTLING = 4  # a trace shorter than so many start-ups and cooldowns mostly shows its first size


def seconds_by_count(starts: Array, ends: Array, span: tuple[int, int]) -> Array:
    """For each n up to the highest, how long exactly n of these stretches were under way."""
    times = np.concatenate((span, starts, ends)).clip(*span)
    changes = np.repeat([0, 1, -1], (2, len(starts), len(ends)))
    order = np.lexsort((-changes, times))
    seconds = np.bincount(np.cumsum(changes[order])[:-1], np.diff(times[order]) / NS)
    return np.trim_zeros(seconds, "b")


def mean_counts(starts: Array, ends: Array, edges: Array) -> Array:
    """The mean number of these stretches under way between edges that start at 0."""

    def elapsed(times: Array) -> Array:
        times = np.sort(np.minimum(times, edges[-1]))
        passed = np.searchsorted(times, edges)
        return passed * edges - np.append(0, np.cumsum(times))[passed]

    return np.diff(elapsed(starts) - elapsed(ends)) / np.diff(edges)


def span_of(replay: Replay) -> tuple[int, int]:
    """From the first request being sent to the last token of one that was served."""
    start = int(replay.requests["arrival"].min())
    return start, max(
        start + 1, int(replay.requests["last_token"][replay.completed].max(initial=0))
    )


def paid_seconds(replay: Replay) -> Array:
    """For each n, how long exactly n replicas of an autoscaled pool were paid for."""
    assert replay.lives
    return seconds_by_count(replay.lives.asked, replay.lives.gone, span_of(replay))


def size_over_time(replay: Replay, points: int = 288) -> dict[str, list[float]]:
    """Means over equal stretches. `replicas` are paid for, and `serving` take requests."""
    assert replay.lives
    arrival, lives = replay.requests["arrival"], replay.lives
    origin = int(arrival.min())
    end = max(int(arrival.max()), int(replay.requests["last_token"].max()), origin + 1)
    edges = np.linspace(0, end - origin, points + 1)
    columns = {
        "time_s": edges[:-1] / NS,
        "arrivals_per_s": np.histogram(arrival - origin, edges)[0] / np.diff(edges) * NS,
        "replicas": mean_counts(lives.asked - origin, lives.gone - origin, edges),
        "serving": mean_counts(lives.ready - origin, lives.removed - origin, edges),
    }
    return {name: column.round(6).tolist() for name, column in columns.items()}


def replica_count(replay: Replay) -> ReplicaCount:
    if not replay.lives:
        return ReplicaCount(mean=replay.deployment.replicas, peak=replay.deployment.replicas)
    seconds = paid_seconds(replay)
    return ReplicaCount(mean=_mean(seconds), peak=len(seconds) - 1)


def mean_running(replay: Replay) -> float:
    """Replicas with a KV cache: those that serve or drain."""
    if not (lives := replay.lives):
        return replay.deployment.replicas
    return _mean(seconds_by_count(lives.ready, lives.gone, span_of(replay))) or 1.0


def autoscaler_use(replay: Replay) -> AutoscalerUse | None:
    lives, rule = replay.lives, replay.deployment.autoscale
    if not (lives and rule):
        return None
    span = start, end = span_of(replay)
    removed, asked_for = lives.removed < end, seconds_by_count(lives.asked, lives.removed, span)
    hours = replay.deployment.gpus_per_replica / NS / 3600

    def gpu_hours(since: Array, until: Array) -> float:
        return float((until.clip(*span) - since.clip(*span)).sum(dtype=float) * hours)

    return AutoscalerUse(
        rule=str(rule),
        started=int(((lives.asked > start) & (lives.asked < end)).sum()),
        removed=int(removed.sum()),
        starting_gpu_hours=gpu_hours(lives.asked, lives.ready),
        draining_gpu_hours=gpu_hours(lives.removed, lives.gone),
        longest_drain_s=int((lives.gone - lives.removed)[removed].max(initial=0)) / NS,
        time_at_max=float(asked_for[rule.max :].sum() / asked_for.sum()),
    )


def scaling_notices(replay: Replay, use: AutoscalerUse | None, peak: int) -> Iterator[Notice]:
    rule, first = replay.deployment.autoscale, replay.deployment.replicas
    if not (rule and use):
        return
    if not rule.min <= first <= rule.max:
        text = (
            f"The fleet starts with {first:,} of --replicas, outside the rule's {rule.min:,} to "
            f"{rule.max:,}, and is corrected at the autoscaler's first look."
        )
        yield Notice(Code.AUTOSCALING, text, "Leave --replicas out to start at min.", "start")
    elif peak > rule.max:
        text = f"New replicas started while others drained, so {peak:,} held GPUs at once."
        remedy = f"With GPUs for only {rule.max:,}, they would start later than replayed."
        yield Notice(Code.AUTOSCALING, text, remedy, "overlap")
    if use["time_at_max"] > AT_CEILING and rule.min < rule.max:
        text = f"The autoscaler was at its ceiling for {use['time_at_max']:.0%} of the time."
        yield Notice(Code.AUTOSCALING, text, "More traffic would need a higher max.", "ceiling")
    start, end = span_of(replay)
    if (end - start) / NS < SETTLING * (rule.startup_s + rule.cooldown_s):
        text = (
            f"The replay lasts only {(end - start) / NS:,.0f} s, so the autoscaler's results "
            "depend mostly on the size at which it starts."
        )
        yield Notice(Code.AUTOSCALING, text, "Replay a day, if you can.", "short")
    if replay.prefill:
        text = "--autoscale changes the decode pool only; the prefill pool keeps its size."
        yield Notice(Code.AUTOSCALING, text, subject="prefill")


def _mean(seconds: Array) -> float:
    return float(seconds @ np.arange(len(seconds)) / seconds.sum())
