"""What the clients ask for and put up with, where a trace does not say."""

from dataclasses import dataclass

from planner.deployment.setting import MAX_SECONDS, setting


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
