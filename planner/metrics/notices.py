"""A warning as data. It becomes a sentence only where a result is written out."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto


class Code(Enum):
    """What a warning is about."""

    TRACE = auto()  # from the reader of the log
    MODEL_APPROXIMATED = auto()
    STEP_COST = auto()  # from the profile
    EXTRAPOLATED = auto()
    REJECTED = auto()
    TRUNCATED = auto()
    WOULD_NOT_START = auto()
    NO_EFFECT = auto()
    VLLM_COSTS_STAND_IN = auto()
    OUTPUT_LIMIT_UNKNOWN = auto()
    HYBRID_CACHE_STANDS_IN = auto()
    GROUPS_LEFT_OUT = auto()
    BACKLOG_GROWS = auto()
    BURST = auto()
    FEW_SAMPLES = auto()
    NO_SAMPLES = auto()
    NOT_SEARCHED = auto()
    BAND_NOT_COVERED = auto()
    RECOMMENDED_MISSES = auto()
    EXAMPLE_PRICES = auto()
    MODEL_LEN_SHORTENED = auto()
    GROWTH_OPTIMISTIC = auto()
    PREFIXES_MISSED = auto()


@dataclass(frozen=True)
class Notice:
    code: Code
    text: str
    remedy: str = ""
    subject: str = ""  # tells apart the warnings of one code, such as a flag or an objective

    def __str__(self) -> str:
        return f"{self.text} {self.remedy}" if self.remedy else self.text


def passed_on(code: Code, texts: Iterable[str]) -> list[Notice]:
    """Sentences that a trace, a model or a profile holds."""
    return [Notice(code, text, subject=text) for text in texts]


def sentences(notices: Iterable[Notice]) -> list[str]:
    """A warning about two fleets differs only in its figures, so the first stands for both."""
    firsts: dict[tuple[Code, str], Notice] = {}
    for notice in notices:
        firsts.setdefault((notice.code, notice.subject), notice)
    return [str(notice) for notice in firsts.values()]
