"""What differs between two what-ifs: what was set, and every default that moved with it."""

from dataclasses import dataclass, field, fields
from typing import Any

from app import profiles
from app.scenario import WhatIf
from app.settings import ALL, LABELS, SIZING, as_text
from planner.deployment import NO_BUDGET, Deployment
from planner.engines.settings import SETTINGS
from planner.sizing.design import pool_gpus


@dataclass(frozen=True)
class _Named:
    name: str = field(compare=False)
    digest: str

    def __str__(self) -> str:
        return self.name


def changes(now: WhatIf, before: WhatIf) -> list[str]:
    new, old = _facts(now), _facts(before)
    set_by_hand = {name for name in ALL if now.state.get(name) != before.state.get(name)}
    found = []
    for name in new | old:
        if new.get(name) != old.get(name):
            both = " → ".join(_shown(each.get(name)) for each in (old, new))
            default = " (by default)" if name in SETTINGS and name not in set_by_hand else ""
            found.append(f"{LABELS[name]} {both}{default}")
    return found


def _facts(what_if: WhatIf) -> dict[str, Any]:
    state, deployment = what_if.state, what_if.deployment
    facts = state.pick(name for name in ALL if name not in SIZING)
    for item in fields(Deployment):
        if isinstance(value := getattr(deployment, item.name), int | float | str):
            facts[item.name] = value
    if model := deployment.model:
        facts |= {"quantization": model.quantization, "kv_cache_dtype": model.kv_cache_dtype}
        facts["max_model_len"] = deployment.length_limit
    prices = dict.fromkeys(what_if.question.price_of(gpu)[0] for gpu in pool_gpus(deployment))
    reserved = dict.fromkeys(filter(None, map(what_if.question.reserved, pool_gpus(deployment))))
    return facts | {
        "reserved_price": " and ".join(f"${price:g}" for price in reserved) or None,
        "trace": _Named(state.trace.name, what_if.traffic.source.digest),
        "profile": _Named(what_if.cost.profile.name, profiles.digest(what_if.cost.profile)),
        "price": " and ".join(f"${price:g}" if price else "none" for price in prices),
    }


def _shown(value: Any) -> str:
    return "unset" if value is None else "unlimited" if value == NO_BUDGET else as_text(value)
