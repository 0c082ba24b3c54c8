"""The question that a visitor is asking. Every page, link and command is drawn from one `State`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from app import offered
from app.settings import DRAWING, NONE, READING, SEARCHED, SHAPING, as_text
from planner.catalog.gpus import GPUS, find_gpu
from planner.engines.settings import SETTINGS
from planner.sizing.question import Question

Flags = Mapping[str, Any]  # by the names of controls; it holds only those that are set

DIGITS = 16  # of a digest, in a link
BARE_FLEET: Flags = {"model": NONE, "gpu": NONE, "replicas": 1, "tp": 1}
_GROUP_OF = {
    **dict.fromkeys(SETTINGS, "fleet"),
    **dict.fromkeys((*READING, *DRAWING), "reading"),
    **dict.fromkeys(SHAPING, "shaping"),
}


@dataclass(frozen=True)
class Ref:
    """A trace or a profile. It is found by its content; the name is for people."""

    name: str
    digest: str = ""  # links of release 1 have none, and go by the name

    def matches(self, name: str, digest: str) -> bool:
        return self.digest == digest[:DIGITS] if self.digest else self.name == name


@dataclass(frozen=True)
class State:
    """A field that has the name of a flag means what the flag does."""

    trace: Ref
    fleet: Flags  # that What-if replays
    reading: Flags = field(default_factory=dict)
    window: str | None = None
    busiest: str | None = None
    rate_scale: float = 1.0
    shaping: Flags = field(default_factory=dict)
    slo: tuple[str, ...] = ("ttft.p99=500ms", "tpot.p99=50ms")
    slo_window: str | None = None
    profile: Ref | None = None
    step_cost: str | None = None
    price: Mapping[str, float] = field(default_factory=dict)  # by `price_name`
    reserved_price: Mapping[str, float] = field(default_factory=dict)
    headroom: float = 0.0  # in percent
    spare: int = 0
    other_gpus: tuple[str, ...] = ()
    search: tuple[str, ...] = ()  # but for the GPUs
    held: Flags = field(default_factory=dict)  # where a search departs from `fleet`; None frees
    minimize: str | None = None
    host_memory: float | None = None
    deployable: bool | None = None
    current: str | None = None

    @classmethod
    def first(cls) -> Self:
        """What a new visitor sees, and what a link starts from."""
        fleet = {"model": offered.first_model(), "gpu": offered.gpus()[0], "replicas": 3, "tp": 1}
        return cls(Ref(next(iter(offered.traces()))), fleet)

    def get(self, name: str) -> Any:
        group = _GROUP_OF.get(name)
        return getattr(self, group).get(name) if group else getattr(self, name)

    def pick(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: value for name in names if (value := self.get(name)) is not None}

    def changed(self, flags: Flags) -> Self:
        """None, or no text, returns a setting to its default."""
        values: dict[str, Any] = {}
        for name, value in flags.items():
            unset = value in (None, "")
            if group := _GROUP_OF.get(name):
                kept = values.get(group, getattr(self, group)) | {name: value}
                values[group] = {k: v for k, v in kept.items() if not (unset and k == name)}
            else:
                values[name] = _DEFAULTS[name] if unset else value
        return replace(self, **values)

    def chosen(self, name: str, value: Any) -> Self:
        """After a visitor moved a control, which then applies to the search too."""
        held = {k: v for k, v in self.held.items() if k != name or k in SEARCHED}
        return replace(self.changed({name: value}), held=held)

    def holding(self, name: str, value: Any) -> Self:
        """With one of `SEARCHED` fixed for the search, or freed by None."""
        held = {**self.held, name: value}
        return replace(self, held={k: v for k, v in held.items() if (k, v) != (name, None)})

    def as_searched(self) -> Self:
        return self.changed(dict.fromkeys(SEARCHED) | dict(self.held))

    def trying(self, fleet: Flags, slo_window: str | None) -> Self:
        """With a fleet that the search found, and the same search as before."""
        searched = self.as_searched()
        tried = replace(self, fleet={**BARE_FLEET, **fleet}, slo_window=slo_window)
        held = {
            name: searched.get(name)
            for name in ("slo_window", *SETTINGS)
            if searched.get(name) != (None if name in SEARCHED else tried.get(name))
        }
        return replace(tried, held=held)

    def gpus(self) -> list[str]:
        """Those whose prices the question needs."""
        named = (self.fleet["gpu"], self.fleet.get("prefill_gpu"), *self.other_gpus)
        listed = (text.partition("=") for text in self.search)
        searched = [
            gpu
            for name, _, values in listed
            if name in ("gpu", "prefill-gpu")
            for gpu in (values.split(",") if values else GPUS)
        ]
        return list(dict.fromkeys(filter(None, (*named, *searched))))

    def deployment(self) -> dict[str, Any]:
        """In one order, however they came to be set."""
        given = self.pick(SETTINGS).items()
        return {k: v for k, v in given if not (v == NONE and k in ("model", "gpu"))}

    def what_if(self) -> Question:
        own = replace(self, other_gpus=(), search=(), current=None)
        return Question(
            self.deployment(),
            self.slo,
            self.slo_window,
            price=own._prices(self.price),
            reserved_price=own._prices(self.reserved_price) if "autoscale" in self.fleet else [],
        )

    def question(self) -> Question:
        """Of the search."""
        asked = self.as_searched()
        gpus = [f"gpu={','.join(asked.other_gpus)}"] if asked.other_gpus else []
        scales = "autoscale" in asked.search or "autoscale" in asked.fleet
        return Question(
            asked.deployment(),
            asked.slo,
            asked.slo_window,
            search=[*asked.search, *gpus],
            price=asked._prices(asked.price),
            minimize=asked.minimize,
            headroom=f"{as_text(asked.headroom)}%" if asked.headroom else 0,
            spare=asked.spare,
            current=asked.current,
            host_memory=asked.host_memory,
            deployable=bool(asked.deployable),
            reserved_price=asked._prices(asked.reserved_price) if scales else [],
        )

    def _prices(self, prices: Mapping[str, float]) -> list[str]:
        today = [part[4:] for part in (self.current or "").split(",") if part.startswith("gpu=")]
        names = dict.fromkeys(map(price_name, (*self.gpus(), *today)))
        return price_words({name: prices[name] for name in names if name in prices})


_DEFAULTS = {item.name: item.default for item in fields(State)}


def price_name(gpu: str) -> str:
    """A datasheet's GPU is priced by its own name, not by its file's."""
    return "" if gpu == NONE else find_gpu(gpu).name


def price_words(prices: Mapping[str, float]) -> list[str]:
    return [f"{name}={as_text(price)}".removeprefix("=") for name, price in prices.items()]
