"""What a plan is asked, in the words of the command line."""

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from planner.catalog.gpus import GPUS, Gpu, find_gpu, gpu_key
from planner.deployment import MAX_REPLICAS, Autoscale, flag, parse_value, plain_kind
from planner.deployment.slo import Objective, parse_slo
from planner.engines import ENGINES
from planner.engines.aliases import translate
from planner.engines.current import parts_of
from planner.engines.settings import ACCEPTED, SETTINGS, canonical, read_setting
from planner.errors import InputError, check_range, unknown
from planner.sizing.drafts import DRAFTS, acceptance_lengths, with_drafts

# US dollars per GPU-hour. Round figures that make a first report readable, not quotes.
EXAMPLE_PRICES = {"h100": 3.0, "h200": 4.0, "b200": 6.0, "a100": 1.8, "l40s": 1.2}
MEASURES = ("gpus", "cost")
SPLIT = "prefill_replicas"
AUTOSCALE = "autoscale"
_LOOP = ("closed_loop", "concurrency")  # these say what the traffic is
_GPU_SETTINGS = ("gpu", "prefill_gpu")


@dataclass(frozen=True)
class Question:
    """Each field but `settings` is the flag of the same name."""

    settings: Mapping[str, Any] = field(default_factory=dict)  # of `Deployment`; held fixed
    slo: Sequence[str] = ()
    slo_window: str | None = None
    search: Sequence[str] = ()  # such as "router" or "gpu=h100,h200"
    price: Sequence[str] = ()  # such as "2.5" or "h100=2.5"
    minimize: str | None = None
    headroom: str | float = 0  # such as "20%" or 0.2
    spare: int = 0
    current: str | None = None  # such as "replicas=6,tp=1"
    host_memory: float | None = None  # GiB in each node that may hold KV
    reserved_price: Sequence[str] = ()  # as `price`, which is then the price on demand
    deployable: bool = False  # whether to choose only among routers that manifests run as replayed

    def __post_init__(self) -> None:
        if not self.objectives():
            raise InputError("Give an objective to size for, such as --slo ttft.p99=500ms.")
        if self.minimize not in (None, *MEASURES):
            raise unknown("--minimize", str(self.minimize), MEASURES)
        check_range("--replicas", self.given().get("replicas"), 1, MAX_REPLICAS)
        check_range("--spare", self.spare, 0, 1000)
        check_range("--host-memory", self.host_memory, 0, 10**5)
        if self.spare and "replicas" in self.given():
            raise InputError("--spare adds replicas, and --replicas fixes them. Give only one.")
        if self.spare and self.autoscales():
            raise InputError("An autoscaler keeps no --spare replicas. Give --headroom instead.")
        if self.prices(reserved=True) and not self.autoscales():
            raise InputError("--reserved-price is for an autoscaled fleet. Add --search autoscale.")
        if (rule := self.rule()) and not self.searches_rules():
            Autoscale.parse(rule)
        self.load(), self.choices(), self.prices(), self.acceptances(), self.today()

    def given(self) -> dict[str, Any]:
        """Of a fleet of fixed size."""
        found = {name: value for name, value in self.settings.items() if value is not None}
        return translate({name: value for name, value in found.items() if name != AUTOSCALE})

    def rule(self) -> str | None:
        """The scaling rule, or for a search as much of it as is given."""
        return self.settings.get(AUTOSCALE)

    def searches_rules(self) -> bool:
        return any(canonical(text) == AUTOSCALE for text in self.search)

    def autoscales(self) -> bool:
        return self.searches_rules() or self.rule() is not None

    def objectives(self) -> list[Objective]:
        return parse_slo(self.slo, self.slo_window)

    def load(self) -> float:
        """The multiple of the trace's traffic that the recommended fleet must carry."""
        return 1 + read_share(self.headroom, "--headroom")

    def choices(self) -> dict[str, list[Any]]:
        """The values to try for each setting that `--search` names; none, for the usual splits."""
        found: dict[str, list[Any]] = {}
        for text in self.search:
            key, _, listed = text.partition("=")
            name = SPLIT if key.strip() == "split" else _setting(key, "--search")
            if name in ("model", "replicas", *_LOOP):
                raise InputError(f"--search cannot vary {name}. Give {flag(name)} instead.")
            if name == AUTOSCALE and "=" in text:
                raise InputError("--search autoscale takes no values. Give them with --autoscale.")
            if name == AUTOSCALE:  # it is searched last, for the design that was chosen
                continue
            if name == DRAFTS:
                listed = ",".join(word.partition(":")[0] for word in listed.split(","))
            elif name in _GPU_SETTINGS and not listed:
                listed = ",".join(gpu for gpu in GPUS if gpu not in self.unpriced_gpus())
            name, values = _alternatives(self.given(), name, listed)
            also = [self.given()[name]] if name in self.given() and values else []
            found[name] = list(dict.fromkeys(found.get(name, []) + also + values))
        return found

    def unpriced_gpus(self) -> list[str]:
        """The built-in ones that a search of every GPU leaves out, as it compares their costs."""
        every = any(canonical(text.removesuffix("=")) in _GPU_SETTINGS for text in self.search)
        if not every or self.minimize == "gpus":
            return []
        return [name for name, gpu in GPUS.items() if not self.price_of(gpu)[0]]

    def acceptances(self) -> dict[int, float]:
        """The acceptance length of each number of drafts that is given or searched."""
        listed = [text.partition("=") for text in self.search]
        words = [w for key, _, each in listed if canonical(key) == DRAFTS for w in each.split(",")]
        return acceptance_lengths(self.given(), self.choices(), words)

    def prices(self, reserved: bool = False) -> dict[str, float]:
        """The user's prices by GPU. One that names no GPU is under the empty name."""
        found, where = {}, "--reserved-price" if reserved else "--price"
        texts = self.reserved_price if reserved else self.price
        for text in (part for listed in texts for part in str(listed).split(",")):
            name, _, price = text.rpartition("=")
            found[name and gpu_key(name)] = number = _number(price, where)
            check_range(where, number, 1e-6, 10**6)
        return found

    def price_of(self, gpu: Gpu | None) -> tuple[float | None, bool]:
        """The price of a GPU-hour, and whether it is only an example."""
        prices, name = self.prices(), gpu.name if gpu else ""
        own = prices.get(name, prices.get(""))
        return (own, False) if own else (EXAMPLE_PRICES.get(name), name in EXAMPLE_PRICES)

    def reserved(self, gpu: Gpu | None) -> float | None:
        prices = self.prices(reserved=True)
        return prices.get(gpu.name if gpu else "", prices.get(""))

    def today(self) -> dict[str, Any] | None:
        """The settings of the deployment that runs now."""
        if self.current is None:
            return None
        given, stated = self.given(), {}
        for part in parts_of(self.current):
            key, equals, text = part.partition("=") if "=" in part else ("", "", part)
            if not (equals or text.strip().isdigit()):
                raise InputError(f"Cannot read {part!r} in --current. Write replicas=6,tp=1.")
            name = _setting(key or "replicas", "--current")
            if name in _LOOP:
                raise InputError(f"{flag(name)} is of the traffic. Give it outside --current.")
            stated[name] = _read(name, text)
        if DRAFTS in stated:
            given = with_drafts(given, stated[DRAFTS], self.acceptances())
        found = given | translate(_engine(given) | stated)
        if "gpu" in self.choices() and "gpu" not in found:
            raise InputError("--current needs today's GPU, as in --current replicas=6,gpu=h100.")
        return found

    def words(self) -> list[str]:
        asked = {item.name: getattr(self, item.name) for item in fields(self)[1:]}
        stated = {name: value for name, value in asked.items() if value or name == "host_memory"}
        return as_flags(self.given() | {AUTOSCALE: self.rule()} | stated)


@dataclass(frozen=True)
class Origin:
    """Where the trace and step costs came from, so that a plan can say how to repeat it."""

    words: Sequence[str] = ("TRACE",)  # the arguments that name, read and shape them
    files: Sequence[str] = ()

    def command(self, name: str, words: Sequence[str]) -> str:
        return shlex.join(["servecast", name, *self.words, *words])

    def with_flag(self, name: str, value: str) -> "Origin":
        words = list(self.words)
        at = words.index(name) if name in words else len(words)
        words[at : at + 2] = name, value
        return Origin(words, self.files)


def read_share(value: str | float, name: str) -> float:
    text = str(value).strip()
    share = _number(text.removesuffix("%"), name) / (100 if "%" in text else 1)
    if not 0 <= share <= (10 if "%" in text else 1):
        raise InputError(f"{name} is {text}. Write 20% or 0.2, and at most 1000%.")
    return share


def as_flags(options: Mapping[str, Any]) -> list[str]:
    words = []
    for name, values in options.items():
        for value in values if isinstance(values, list | tuple) else [values]:
            if isinstance(value, bool):
                words.append(flag(name if value else f"no_{name}"))
            elif value is not None:
                words += [flag(name), f"{value:.15g}" if isinstance(value, float) else str(value)]
    return words


def _setting(key: str, where: str) -> str:
    if (name := canonical(key)) not in ACCEPTED:
        raise unknown(f"setting in {where}:", key, (flag(name)[2:] for name in SETTINGS))
    return name


def _read(name: str, word: str) -> Any:
    value = read_setting(name, word)
    if name in _GPU_SETTINGS:
        find_gpu(value)
    return value


def _engine(given: Mapping[str, Any]) -> dict[str, Any]:
    """What tells whose an alias is."""
    return {"scheduler": given["scheduler"]} if "scheduler" in given else {}


def _alternatives(given: Mapping[str, Any], name: str, listed: str) -> tuple[str, list[Any]]:
    """Our name for a setting to search, and its values."""
    values = [_read(name, word) for word in listed.split(",")] if listed else list(_every(name))
    if name in SETTINGS:
        return name, values
    translated = [translate(_engine(given) | {name: value}) for value in values]
    ours, *others = {key for each in translated for key in each} - {"scheduler"}
    if others:
        raise InputError(f"Those values of {flag(name)} are of two settings. Search one at a time.")
    return ours, [each[ours] for each in translated]


def _every(name: str) -> Sequence[Any]:
    if name == SPLIT:
        return ()
    if name == "scheduler":
        return [engine.name for engine in ENGINES.values() if engine.has_server]
    if plain_kind(ACCEPTED[name].annotation) is bool:
        return True, False
    if not ACCEPTED[name].choices:
        raise InputError(f"List the values to try, as in --search {flag(name)[2:]}=A,B.")
    return ACCEPTED[name].choices


def _number(text: str, where: str) -> float:
    number: float = parse_value(where, float, text)
    if not math.isfinite(number):
        raise InputError(f"{where} takes a finite number, not {text!r}.")
    return number
