"""The step cost of a deployment, from kernel times or from the measured cost of plain decoding."""

from dataclasses import replace

from planner.catalog.drafter import drafter
from planner.cost import evidence, top_p
from planner.cost.bundled import Overheads, bundled_profile, serving
from planner.cost.composer import Composer
from planner.cost.drafts import with_drafts
from planner.cost.pipeline import pipelined
from planner.cost.profile import Cost, Profile
from planner.cost.roofline import Rank
from planner.cost.step import StepCost
from planner.cost.tables import Tables
from planner.deployment import Deployment
from planner.engines import sorts_for_top_p
from planner.errors import InputError

EAGER_PREFILLS = ("sglang", "trtllm")  # in the measured runs, none of theirs replays a graph
FREE_DRAFTS = "Drafts are taken to be free to make, as their cost needs both --model and --gpu."


def composed_cost(
    profile: Profile, deployment: Deployment, overheads: Overheads | None = None
) -> Cost:
    model, gpu = deployment.model, deployment.gpu
    if not (model and gpu):
        raise InputError(f"Profile {profile.name} holds kernel times. Give --model and --gpu too.")
    assert profile.kernels
    tables = Tables(profile.kernels.tables, gpu)
    overheads = overheads or serving().overheads_of(deployment.scheduler)
    compiled = deployment.scheduler not in EAGER_PREFILLS
    rank = Rank(model, gpu, deployment.split)
    step = Composer(rank, tables, overheads).step_cost(
        _sampler(deployment), deployment.num_speculative_tokens, compiled
    )
    band = evidence.composed_band(profile, deployment)
    cost = Cost(step, profile, band, profile.caveats, tables=frozenset(tables.used))
    if deployment.scheduler == "vllm" and evidence.band_name(deployment) != "vllm":
        cost = replace(cost, caveats=(*cost.caveats, evidence.VLLM_FLEET))
    if thin := "; ".join(evidence.thin_evidence(rank, tables.estimated)):
        cost = evidence.doubted(cost, f"Step costs are less sure than usual: {thin}.")
    return as_deployed(cost, deployment, overheads)


def _sampler(deployment: Deployment) -> top_p.TopP:
    return top_p.SORT if sorts_for_top_p(deployment) else top_p.KERNEL


def as_sampled(profile: Profile, deployment: Deployment) -> StepCost:
    """A profile's whole steps, with the top-p that this deployment's clients and engine use."""
    model, gpu = deployment.model, deployment.gpu
    assert profile.step
    if not (profile.top_p and model and gpu):
        return profile.step
    held = top_p.KERNEL if profile.top_p == "kernel" else top_p.NONE
    wanted = _sampler(deployment) if model.top_p else top_p.NONE
    return top_p.exchanged(profile.step, held, wanted, model.vocab, gpu)


def as_deployed(cost: Cost, deployment: Deployment, overheads: Overheads | None = None) -> Cost:
    """From the cost of plain decoding in one stage to that with drafts and stages."""
    step, model, gpu = cost.step, deployment.model, deployment.gpu
    if deployment.pipeline_parallel_size > 1:
        cost = evidence.doubted(cost, evidence.PIPELINE)
        if model:
            step = pipelined(step, model, gpu, deployment.split)
    if method := deployment.draft_method:
        cost = evidence.doubted(cost, evidence.SPECULATION)
        if drafting := _drafting(cost.profile, deployment, overheads):
            draft, drafts = drafting.step_cost(top_p.KERNEL), deployment.num_speculative_tokens
            cost = replace(cost, tables=cost.tables | drafting.tables.used)
            step = with_drafts(step, draft, drafts, deployment.max_num_seqs)
        elif method != "ngram":
            cost = replace(cost, caveats=(*cost.caveats, FREE_DRAFTS))
    return replace(cost, step=step)


def _drafting(profile: Profile, pool: Deployment, overheads: Overheads | None) -> Composer | None:
    if not (pool.model and pool.gpu and pool.draft_method):
        return None
    if not (model := drafter(pool.model, pool.draft_method)):
        return None
    kernels = profile.kernels or bundled_profile(pool.gpu, pool.scheduler).kernels
    assert kernels
    rank, tables = Rank(model, pool.gpu, pool.split), Tables(kernels.tables, pool.gpu)
    overheads = overheads or serving().overheads_of(pool.scheduler)
    return Composer(rank, tables, overheads)
