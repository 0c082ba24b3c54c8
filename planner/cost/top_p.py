"""What top-p adds to sampling. These figures are published kernel times, and are never fitted.

vllm-project/vllm pull request 40376 times top-p over 131,072 logits. A sort takes 6.15 ms for 512
sequences. FlashInfer's kernel takes 0.139 ms for 128 and 0.372 ms for 512. Pull request 51507 has
0.10 ms for the sort of one sequence. Times become passes at an H100's bandwidth.
"""

from dataclasses import replace
from typing import NamedTuple

from planner.catalog.gpus import Gpu
from planner.cost.roofline import bytes_per_ms
from planner.cost.step import StepCost


class TopP(NamedTuple):
    launch_ms: float
    passes: float  # over each sequence's float32 logits

    def sequence_ms(self, vocab: int, gpu: Gpu) -> float:
        return self.passes * 4 * vocab / bytes_per_ms(gpu)


NONE = TopP(0, 0)
SORT = TopP(0.10, 77)
KERNEL = TopP(0.061, 3.9)
SORTING_VLLM = "0.16.0"  # the last release that sorts


def exchanged(step: StepCost, held: TopP, wanted: TopP, vocab: int, gpu: Gpu) -> StepCost:
    more = TopP(wanted.launch_ms - held.launch_ms, wanted.passes - held.passes)
    return replace(
        step,
        curve_ms=tuple(max(0, ms + more.launch_ms) for ms in step.curve_ms),
        sequence_ms=max(0, step.sequence_ms + more.sequence_ms(vocab, gpu)),
    )
