"""What is said of a server, or of a profile, that has no CUDA graphs."""

from collections.abc import Iterable

ASSUMES_GRAPHS = (
    "which is not modelled. Step costs assume CUDA graphs, so its decode steps are slower than "
    "shown. Calibrate the endpoint, with --from-vllm."
)
TIMED_EAGERLY = (
    "Steps were timed without CUDA graphs, as under --enforce-eager. An engine that has them "
    "decodes faster than shown."
)


def beside_eager_steps(warnings: Iterable[str]) -> tuple[str, ...]:
    """Those that still hold when the steps were timed without graphs too."""
    return tuple(text for text in warnings if not text.endswith(ASSUMES_GRAPHS))
