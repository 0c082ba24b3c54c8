"""The time of one layer's routed experts, on the GPU that routing burdens most."""

from statistics import NormalDist

import numpy as np

from planner.catalog.ops import MoeOp
from planner.cost import kernels
from planner.cost.kernels import KernelTable
from planner.cost.step import Floats

# The variance of an expert's popularity, over the square of its mean. With it the busiest GPU's
# excess is about that of TensorRT-LLM's wide-EP tables, with and without their load balancer.
SKEW = 1.0


def experts_ms(
    table: KernelTable, moe: MoeOp, tokens: Floats, variety: float, sorts_all: bool = False
) -> Floats:
    """`variety` is how many independent choices of experts a step's tokens make, for each.

    With `sorts_all` a GPU sorts and sums every token, and not only its own experts'.
    """
    knots = np.array(table.knots, float)
    choosers = 1 + variety * (knots - 1)
    share, local = kernels.touched_share(choosers, moe.experts, moe.top_k), moe.local_experts
    touched, routed = share * local, knots * moe.top_k * local / moe.experts
    # The step waits for the busiest GPU: so many standard deviations above the mean.
    excess = NormalDist().inv_cdf((moe.ep - 0.375) / (moe.ep + 0.25))
    touched = np.minimum(touched + excess * np.sqrt(touched * (1 - share)), local)
    routed = routed + excess * np.sqrt(routed + SKEW * routed**2 / local)
    width = moe.intermediate if moe.gated else moe.intermediate * 2 / 3  # tables are of gated ones
    handled = knots * moe.top_k if sorts_all else routed
    return table.ms(tokens, kernels.expert_work(touched, routed, handled, width, moe.hidden))
