"""A profile: step costs with their provenance, stored as plain JSON."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

from planner.catalog.builtin import MODELS
from planner.catalog.digest import digest
from planner.catalog.model import KvCacheDtype, Model, Quantization
from planner.cost.kernels import KernelCosts
from planner.cost.step import StepCost
from planner.errors import InputError, check_range
from planner.files import decode, read_json

FORMAT = 1
SAME_ERROR = 0.01  # two profiles whose mean errors are within this are equally good


@dataclass(frozen=True)
class Coverage:
    """The largest steps that were measured. A replay reports the time it spent beyond them."""

    tokens: int
    sequences: int
    kv_tokens: int


def model_label(model: Model) -> str:
    """A name that fixes the architecture, which that of a config's folder does not."""
    known = MODELS.get(model.name)
    if known and digest(known) == digest(model):
        return model.name
    return f"{model.name}@{digest(model)}"


@dataclass(frozen=True)
class Target:
    """The one deployment whose whole steps a profile describes."""

    model: str  # from `model_label`, or any name where the architecture is unknown
    tp: int = 1
    quantization: Quantization = "none"
    kv_cache_dtype: KvCacheDtype = "auto"
    enable_expert_parallel: bool = False
    data_parallel_size: int = 1

    def nameless(self) -> Self:
        """Equal for models of one architecture, whatever they are called."""
        known = MODELS.get(self.model)
        model = digest(known) if known else self.model.rpartition("@")[2]
        # Stored profiles may call NVFP4 "mxfp4".
        quantization = "mxfp4" if self.quantization == "nvfp4" else self.quantization
        return replace(self, model=model, quantization=quantization)

    def __str__(self) -> str:
        experts = ", expert parallel" if self.enable_expert_parallel else ""
        ranks = f" and DP {self.data_parallel_size}" if self.data_parallel_size > 1 else ""
        return (
            f"{self.model} at TP {self.tp}{ranks} "
            f"(quantization {self.quantization}, KV cache {self.kv_cache_dtype}{experts})"
        )


@dataclass(frozen=True)
class Withheld:
    """Why plans do not choose a stored profile by themselves."""

    reason: str  # sentences
    final: bool = False  # whether asking cannot make it the default either


@dataclass(frozen=True)
class Profile:
    """Holds either `kernels`, from which any model's steps are composed, or one `step` cost."""

    name: str
    source: Literal["measured", "composed", "datasheet", "step-cost"]
    gpu: str
    engine: str  # whose kernels were timed, with the version
    band: float  # step cost is expected within this fraction of the prediction
    coverage: Coverage | None = None
    held_out_error: dict[str, float] = field(default_factory=dict)  # mean absolute, as fractions
    provenance: tuple[str, ...] = ()  # sentences: whose data, which command
    caveats: tuple[str, ...] = ()  # sentences that every result repeats
    target: Target | None = None
    step: StepCost | None = None
    kernels: KernelCosts | None = None
    scheduler: str = ""  # the engine that it prices; any, if it names none
    withheld: Withheld | None = None
    # The price of top-p in `step`, where that is known and so can be changed for another.
    top_p: Literal["none", "kernel"] | None = None

    def __post_init__(self) -> None:
        check_range("band", self.band, 0, 10)
        for name, error in self.held_out_error.items():
            check_range(f"held_out_error {name}", error, 0)
        if (self.step is None) == (self.kernels is None):
            raise InputError("A profile holds either `step` or `kernels`.")

    def to_json(self) -> str:
        members = {"format": FORMAT, **asdict(self)}.items()
        lines = [f"{json.dumps(k)}: {json.dumps(v)}" for k, v in members if v is not None]
        return "{\n" + ",\n".join(lines) + "\n}\n"

    @classmethod
    def from_json(cls, text: str | bytes, origin: str = "The profile") -> Self:
        return read_json(cls, text, origin, newest_format=FORMAT)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls.from_json(decode(path.read_bytes()), str(path))
        except OSError as error:
            raise InputError(f"Cannot read profile {path}: {error.strerror}.") from error


def as_default(profile: Profile) -> Profile:
    """For when a user asks for a withheld profile all the same."""
    if (withheld := profile.withheld) and withheld.final:
        name = profile.name
        raise InputError(
            f"{name} cannot be the default. {withheld.reason} --profile {name} uses it."
        )
    return replace(profile, withheld=None)


@dataclass(frozen=True)
class Cost:
    """The step cost of one deployment, and where it came from."""

    step: StepCost
    profile: Profile
    band: float  # the profile's, widened where its evidence for this deployment is thin
    caveats: tuple[str, ...] = ()
    prefill: "Cost | None" = None  # of a separate prefill pool, where that differs
    tables: frozenset[str] = frozenset()  # those of the profile's kernel tables that it rests on

    @classmethod
    def given(cls, step: StepCost) -> Self:
        """A cost that the user wrote down. Nothing is known of its error."""
        return cls(step, Profile("--step-cost", "step-cost", "", "", 0.0, step=step), 0.0)

    def held_out_error(self) -> dict[str, float]:
        """The profile's, less that of kernel tables that no pool uses."""
        pools = [each for each in (self, self.prefill) if each and each.profile == self.profile]
        used = {key for pool in pools for key in pool.tables}
        errors = self.profile.held_out_error.items()
        return {key: error for key, error in errors if key in used or not self.profile.kernels}

    def scaled(self, factor: float) -> Self:
        prefill = self.prefill.scaled(factor) if self.prefill else None
        return replace(self, step=self.step.scaled(factor), prefill=prefill)
