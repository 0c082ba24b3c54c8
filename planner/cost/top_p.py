"""What top-p adds to sampling. These figures are published kernel times, and are never fitted.

vllm-project/vllm pull request 40376 times top-p over 131,072 logits. A sort takes 6.15 ms for 512
sequences. FlashInfer's kernel takes 0.139 ms for 128 and 0.372 ms for 512. Pull request 51507 has
0.10 ms for the sort of one sequence. Times become passes at an H100's bandwidth.
"""

from typing import NamedTuple


class TopP(NamedTuple):
    launch_ms: float
    passes: float  # over each sequence's float32 logits


SORT = TopP(0.10, 77)
KERNEL = TopP(0.061, 3.9)
SORTING_VLLM = "0.16.0"  # the last release that sorts
