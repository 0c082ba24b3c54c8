"""A warning as data. It becomes a sentence only where a result is written out."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum, auto


class Code(IntEnum):
    """What a warning is about, from the most to the least likely to change a decision."""

    # The fleet fails.
    RECOMMENDED_MISSES = auto()
    WOULD_NOT_START = auto()
    REJECTED = auto()
    BACKLOG_GROWS = auto()
    NO_SCALING_RULE = auto()
    # The answer rests on a guess.
    LOG_DIFFERS = auto()  # from a replay of the fleet that served it
    LOG_OUT_OF_REACH = auto()  # whatever the size of that fleet
    REUSE_UNKNOWN = auto()
    REUSE_INFERRED = auto()
    GPU_UNCHECKED = auto()
    THIN_CACHE = auto()
    SYNTHETIC = auto()
    SYNTHESIZED = auto()  # from metrics or usage buckets
    # It has less margin, or covers less, than it seems to.
    LOG_SLOWER = auto()  # than a replay of a fleet that need not be the one that served it
    CLIENTS_SLOWED = auto()
    BAND_NOT_COVERED = auto()
    NO_PREFILL_SPARE = auto()
    TRUNCATED = auto()
    MODEL_LEN_SHORTENED = auto()
    HOST_MEMORY = auto()
    OFFLOADING_STANDS_IN = auto()
    SAMPLE_DECIDES = auto()  # another sample of the traffic may need more
    LOOP = auto()  # whether clients wait for their answers
    TRACE = auto()  # from the reader of the log
    NO_SAMPLES = auto()
    NOT_SEARCHED = auto()
    AUTOSCALING = auto()
    # Something stands in for what is not known.
    EXTRAPOLATED = auto()
    MODEL_APPROXIMATED = auto()
    STEP_COST = auto()  # from the profile
    OUTPUT_LIMIT_UNKNOWN = auto()
    HYBRID_CACHE_STANDS_IN = auto()
    IDEAL_ROUTER = auto()
    ROUTER_CHOOSES_RANKS = auto()
    UNRECORDED = auto()
    VLLM_COSTS_STAND_IN = auto()
    EXAMPLE_PRICES = auto()
    # Advice.
    NO_EFFECT = auto()
    BURST = auto()
    FEW_SAMPLES = auto()
    GROWTH_OPTIMISTIC = auto()
    GROUPS_LEFT_OUT = auto()


# A warning that is left out where another already says it.
IMPLIED_BY = {
    Code.LOG_OUT_OF_REACH: {Code.LOG_DIFFERS},
    Code.LOG_SLOWER: {Code.LOG_DIFFERS, Code.LOG_OUT_OF_REACH},
    Code.GROWTH_OPTIMISTIC: {Code.BURST},
}


@dataclass(frozen=True)
class Notice:
    code: Code
    text: str
    remedy: str = ""
    subject: str = ""  # tells apart the warnings of one code, such as a flag or an objective
    guess: str = ""  # a few words for the top of the result, if the answer rests on this

    def __str__(self) -> str:
        return f"{self.text} {self.remedy}" if self.remedy else self.text


def passed_on(code: Code, texts: Iterable[str]) -> list[Notice]:
    """Sentences that a trace, a model or a profile holds."""
    return [Notice(code, text, subject=text) for text in texts]


def sentences(notices: Iterable[Notice]) -> list[str]:
    return [str(notice) for notice in _ranked(notices)]


def guesses(notices: Iterable[Notice]) -> list[str]:
    return [notice.guess for notice in _ranked(notices) if notice.guess]


def _ranked(notices: Iterable[Notice]) -> list[Notice]:
    """A warning about two fleets differs only in its figures, so the first stands for both."""
    firsts: dict[tuple[Code, str], Notice] = {}
    for notice in notices:
        firsts.setdefault((notice.code, notice.subject), notice)
    codes = {code for code, _ in firsts}
    kept = (
        notice for notice in firsts.values() if codes.isdisjoint(IMPLIED_BY.get(notice.code, ()))
    )
    return sorted(kept, key=lambda notice: notice.code)
