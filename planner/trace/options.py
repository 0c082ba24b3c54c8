"""What a user can say about reading and shaping a log. It imports nothing heavy."""

from dataclasses import dataclass
from typing import Literal

from planner.deployment import duration_ms
from planner.errors import InputError, check_range

TimeUnit = Literal["s", "ms", "us", "ns"]
DateOrder = Literal["dmy", "mdy", "ymd"]
DecimalMark = Literal["point", "comma"]

MAX_SECONDS = 10**9
MAX_PAUSE_S = 300.0  # in sessions that are drawn, unless the user says otherwise


@dataclass(frozen=True)
class ReadOptions:
    """Each field is the flag of the same name."""

    columns: str | None = None  # such as "arrival=ts,prompt_tokens=in,output_tokens=out"
    time_unit: TimeUnit | None = None
    time_zone: str | None = None
    date_order: DateOrder | None = None
    decimal: DecimalMark | None = None
    tokens_per_hash: int | None = None
    run: int | None = None
    only_model: str | None = None
    only_tenant: str | None = None
    rate: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        check_range("--tokens-per-hash", self.tokens_per_hash, 1, 10**8)
        check_range("--run", self.run, 0)
        check_range("--rate", self.rate, 1e-6, 10**9)
        check_range("--seed", self.seed, 0, 2**32 - 1)


@dataclass(frozen=True)
class Shape:
    """Each field is the flag of the same name. They apply in this order."""

    jitter: bool = False
    window: str | None = None  # such as "10m:20m"
    busiest: str | None = None  # such as "10m"
    prompt_scale: float = 1.0
    output_scale: float = 1.0
    copies: int = 1
    rate_scale: float = 1.0
    shared_prefix: int | None = None
    prefix_hit_rate: float | None = None
    active_sessions: int | None = None
    duration: str | None = None  # these three are of `active_sessions`
    ramp: str | None = None
    max_pause: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        check_range("--prompt-scale", self.prompt_scale, 0.001, 1000)
        check_range("--output-scale", self.output_scale, 0.001, 1000)
        check_range("--copies", self.copies, 1, 10_000)
        check_range("--shared-prefix", self.shared_prefix, 0, 10**8)
        check_range("--prefix-hit-rate", self.prefix_hit_rate, 0, 1)
        check_range("--seed", self.seed, 0, 2**32 - 1)
        if self.shared_prefix and self.prefix_hit_rate:
            raise InputError("Give either --shared-prefix or --prefix-hit-rate, not both.")
        if self.active_sessions is None and (self.duration or self.ramp or self.max_pause):
            raise InputError("--duration, --ramp and --max-pause need --active-sessions N.")


def parse_duration(text: str, flag: str) -> float:
    """Seconds in `90s`, `10m` or `1h30m`. Only zero may go without a unit."""
    seconds = duration_ms(text, flag) / 1000
    check_range(f"{flag} in seconds", seconds, 0, MAX_SECONDS)
    return seconds
