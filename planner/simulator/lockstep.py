"""A step that a replica's data-parallel ranks take together, an idle one on an empty batch."""

from planner.simulator.jit import kernel, outlined
from planner.simulator.meter import NO_LOAD, Timing
from planner.simulator.rank import Rank


@outlined
def launch_together(ranks: list[Rank]) -> tuple[Timing, bool]:
    """Return the step's timing, which is the slowest rank's, and whether any planned anything."""
    executor = ranks[0].executor
    meter, start = executor.meter, max(executor.now, executor.stage_free[0])
    load, victims, swapping = NO_LOAD, 0, 0
    _schedule(ranks)
    for rank in ranks:
        if not rank.coasts:
            rank.fill()
            victims += rank.scheduler.victims.size
        if rank.waits:
            start = max(start, executor.batches[0].end)
        load = meter.joined(load, rank.work)
    duration = meter.lasts(load) if load.tokens else 0
    for rank in ranks:
        if not rank.coasts:
            swapping = max(swapping, rank.executor.swapping(duration))
    timing = Timing(executor.steps, start, swapping + duration, swapping)
    for rank in ranks:
        if not rank.coasts:
            rank.launch(timing)
    return timing, load.tokens > 0 or victims > 0


@kernel
def _schedule(ranks: list[Rank]) -> None:
    settings, prefills = ranks[0].settings, False
    for rank in ranks:
        if settings.fast_forward and not settings.explain:  # which splits every step by request
            rank.plan_coasting()
        if rank.coasts:
            continue
        if settings.prefills_apart:
            rank.scheduler.begin_step()
            prefills = rank.policy.sglang.schedule_prefills() or prefills
        else:
            rank.policy.schedule(rank.executor.now)
    if not settings.prefills_apart:
        return
    for rank in ranks:
        if rank.coasts and prefills:  # it sits this step out
            rank.catch_up()
            rank.scheduler.begin_step()
        elif not (rank.coasts or prefills):
            rank.policy.sglang.schedule_decodes()


@outlined
def deliver_together(ranks: list[Rank], latest: Timing, due: int) -> bool:
    """End each rank's oldest batch. False if all were empty."""
    delivered = False
    for rank in ranks:
        if rank.coast(latest, due) if rank.coasts else rank.executor.deliver():
            delivered = True
    return delivered


@outlined
def explain_step(ranks: list[Rank], timing: Timing) -> None:
    """Charge the step that was just launched, by one rank or more, to its requests."""
    first = ranks[0].executor
    meter, newest, prefills, decodes = first.meter, first.outstanding - 1, NO_LOAD, NO_LOAD
    for rank in ranks:
        prefill, decode = rank.executor.ledger.split(rank.executor.batches[newest])
        prefills, decodes = meter.joined(prefills, prefill), meter.joined(decodes, decode)
    prefill_time = meter.lasts(prefills) if prefills.tokens else 0
    for rank in ranks:
        ledger, batch = rank.executor.ledger, rank.executor.batches[newest]
        ledger.charge_step(batch, timing, prefill_time, decodes)
        ledger.elapse(first.stage_free[0], rank.scheduler.kv.pool.used())
