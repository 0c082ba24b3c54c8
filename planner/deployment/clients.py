"""What the clients ask for and put up with, where a trace does not say."""

from dataclasses import dataclass, replace
from typing import Self

from planner.deployment.setting import MAX_COUNT, MAX_SECONDS, setting


@dataclass(frozen=True)
class Clients:
    max_tokens: int | None = setting(
        None, "The clients' output limit, where the trace has none.", within=(1, 10**8)
    )
    ignore_eos: bool = setting(
        False, "The clients fix every output's length, as benchmarks do, and the engine knows it."
    )
    parallel_samples: int = setting(1, "Samples or beams for each prompt.", "n", within=(1, 1024))
    timeout_s: float | None = setting(
        None, "Clients give up this long after sending.", within=(1e-6, MAX_SECONDS)
    )
    closed_loop: bool = setting(
        False, "Send each turn of a session think_s after its previous turn ends."
    )
    concurrency: int | None = setting(
        None,
        "So many clients take the requests in order, each sending its next when its last ends.",
        within=(1, MAX_COUNT),
    )

    def in_open_loop(self) -> Self:
        return replace(self, closed_loop=False, concurrency=None)
