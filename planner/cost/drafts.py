"""What speculative decoding adds to a step: the passes of the model that drafts."""

from dataclasses import replace

import numpy as np

from planner.cost.step import StepCost


def with_drafts(step: StepCost, drafter: StepCost, drafts: int, max_num_seqs: int) -> StepCost:
    """The first pass reads all of a step's tokens, and each later one a token of each request."""
    tokens, later = np.array(step.curve_tokens, float), drafts - 1
    requests = np.clip(tokens / (1 + drafts), 1, max_num_seqs)
    curve = step.curve_ms + drafter.curve(tokens) + later * drafter.curve(requests)
    shared = step.shared(tokens) + drafter.shared(tokens) + later * drafter.shared(requests)
    return replace(
        step,
        curve_ms=tuple(curve.tolist()),
        shared_ms=tuple(shared.tolist()) if shared.any() else (),
        # It is charged for each token verified, and a request has one more of those than drafts.
        sequence_ms=step.sequence_ms + drafter.sequence_ms * drafts / (1 + drafts),
        kv_token_ms=step.kv_token_ms + drafts * drafter.kv_token_ms,
        window_kv_token_ms=step.window_kv_token_ms + drafts * drafter.window_kv_token_ms,
        pair_ms=step.pair_ms + drafter.pair_ms,
        window_pair_ms=step.window_pair_ms + drafter.window_pair_ms,
        prefill_ms=step.prefill_ms + drafter.prefill_ms,
    )
