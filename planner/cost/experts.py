"""The time of one layer's routed experts, on the GPU that routing burdens most."""

from statistics import NormalDist

import numpy as np

from planner.catalog.ops import MoeOp
from planner.cost import kernels
from planner.cost.kernels import KernelTable
from planner.cost.step import Floats


def experts_ms(
    table: KernelTable, moe: MoeOp, tokens: Floats, variety: float, skew: float
) -> Floats:
    """`variety` is how many independent choices of experts a step's tokens make, for each token.

    `skew` is the variance of an expert's popularity, over the square of its mean.
    """
    knots = np.array(table.knots, float)
    choosers = 1 + variety * (knots - 1)
    share, local = kernels.touched_share(choosers, moe.experts, moe.top_k), moe.local_experts
    touched, routed = share * local, knots * moe.top_k * local / moe.experts
    # The step waits for the busiest GPU: so many standard deviations above the mean.
    excess = NormalDist().inv_cdf((moe.ep - 0.375) / (moe.ep + 0.25))
    touched = np.minimum(touched + excess * np.sqrt(touched * (1 - share)), local)
    routed = routed + excess * np.sqrt(routed + skew * routed**2 / local)
    width = moe.intermediate if moe.gated else moe.intermediate * 2 / 3  # tables are of gated ones
    return table.ms(tokens, kernels.expert_work(touched, routed, width, moe.hidden))
