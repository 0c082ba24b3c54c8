"""Where drafts pay."""

from typing import Literal, TypedDict


class Decoding(TypedDict):
    tpot_ms: float | None  # the mean
    batch_size: float


class SpeculationPoint(TypedDict):
    load: float
    requests_per_s: float
    drafts: Decoding
    plain: Decoding


class Speculation(TypedDict):
    """The recommended fleet with drafts and without.

    Drafts pay where they lower mean TPOT, up to any load from which only plain decoding holds.
    """

    num_speculative_tokens: int
    acceptance_length: float
    method: str
    pays: Literal["throughout", "never", "in part"]  # over the loads of `curve`
    starts_paying: SpeculationPoint | None  # if it does not pay under the lightest load
    stops_paying: SpeculationPoint | None  # from which on it does not
    holds_to_load: dict[str, float | None]  # with `drafts`, and `plain`; as in `Headroom`
    gpus: dict[str, int | None]  # the same two, at the recommended layout, limits and margins
    curve: list[SpeculationPoint]
