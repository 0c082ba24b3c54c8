"""A what-if's settings. Each is a flag of the command line, and a parameter of the URL."""

import zoneinfo
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any, get_args, get_type_hints

from app import offered
from planner.catalog.model import KvCacheDtype, Quantization
from planner.cli.deployment_options import CostOptions
from planner.cli.slo_options import SloOptions
from planner.cli.trace_options import TraceOptions
from planner.deployment import flag, parse_value, plain_kind
from planner.deployment.slo import Objective
from planner.engines.aliases import ALIASES, translate
from planner.engines.settings import SETTINGS, canonical, read_setting
from planner.errors import InputError, check_range, unknown
from planner.trace.options import DateOrder, DecimalMark, ReadOptions, TimeUnit

Settings = dict[str, Any]  # holds only those that are set

NONE = "none"  # as a model or GPU: the step costs need none
LARGEST = 2**53 - 1  # that a browser can hold
MAX_ACTIVE = 100_000
DRAWING = ("active_sessions", "duration", "ramp", "max_pause")  # from a file's sessions
# These belong to one file, and are put away when another is chosen.
OF_THE_FILE = (
    *(item.name for item in fields(ReadOptions) if item.name != "seed"),
    *("jitter", "window", "busiest"),
    *DRAWING,
)
SHAPING = ("rate_scale", "prompt_scale", "output_scale", "shared_prefix", "prefix_hit_rate")


@dataclass(frozen=True)
class Control:
    name: str
    label: str
    help: str
    kind: type = str
    choices: Callable[[], Sequence[Any]] | None = None
    within: tuple[float, float] = (0, LARGEST)

    def read(self, text: str) -> Any:
        """The value that a link gives."""
        value = parse_value(flag(self.name), self.kind, text)
        if self.choices and value not in self.choices():
            raise unknown(flag(self.name), text, map(as_text, self.choices()))
        if self.kind in (int, float):
            check_range(flag(self.name), value, *self.within)
        return value


def parameter(name: str) -> str:
    return name.replace("_", "-")


def as_text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _declared() -> Iterable[Control]:
    """As the command line declares them."""
    hints = {
        name: hint
        for group in (TraceOptions, CostOptions, SloOptions)
        for name, hint in get_type_hints(group, include_extras=True).items()
    }
    for name in (*OF_THE_FILE, *SHAPING, "profile", "step_cost", "slo_window"):
        kind, option = get_args(hints[name])
        yield _setting(name, kind, option.help)
    for name, declared in SETTINGS.items():
        setting = _setting(name, declared.annotation, declared.help, declared.choices)
        yield replace(setting, within=declared.within or setting.within)


def _setting(name: str, hint: Any, text: str, choices: Sequence[Any] = ()) -> Control:
    kind = plain_kind(hint)
    listed = (True, False) if kind is bool else choices
    return Control(name, flag(name), text, kind, (lambda: listed) if listed else None)


@cache
def _zones() -> list[str]:
    return sorted(zoneinfo.available_timezones())


# Whatever could name a file or an address must have choices here.
_CHOICES: dict[str, Callable[[], Sequence[Any]]] = {
    "model": lambda: [*offered.models(), NONE],
    "gpu": lambda: [*offered.gpus(), NONE],
    "prefill_gpu": offered.gpus,
    "time_zone": _zones,
    "quantization": lambda: [*get_args(Quantization), "awq", "gptq"],
    "kv_cache_dtype": lambda: get_args(KvCacheDtype),
    "time_unit": lambda: get_args(TimeUnit),
    "date_order": lambda: get_args(DateOrder),
    "decimal": lambda: get_args(DecimalMark),
    "jitter": lambda: [True],
}
_WORDING: dict[str, dict[str, Any]] = {
    "model": {"label": "Model", "help": "`servecast dashboard --model` adds any other."},
    "gpu": {"label": "GPU", "help": "`servecast dashboard --gpu` adds one from its datasheet."},
    "replicas": {"label": "Replicas"},
    "tp": {"label": "TP", "help": "Tensor parallelism: the GPUs that share each layer."},
    "data_parallel_size": {"label": "DP ranks"},
    "pipeline_parallel_size": {"label": "Pipeline stages"},
    "enable_expert_parallel": {"label": "Expert parallelism"},
    "prefill_replicas": {"label": "Prefill replicas"},
    "prefill_tp": {"label": "Prefill TP"},
    "prefill_data_parallel_size": {"label": "Prefill DP"},
    "prefill_pipeline_parallel_size": {"label": "Prefill stages"},
    "prefill_enable_expert_parallel": {"label": "Prefill expert parallelism"},
    "num_speculative_tokens": {"label": "Drafts"},
    "acceptance_length": {"label": "Acceptance length"},
    "speculative_method": {"label": "Drafter"},
    "autoscale": {"label": "Scaling rule"},
    "scheduler": {"label": "Scheduler"},
    "router": {"label": "Router"},
    "max_num_seqs": {"label": "Max sequences"},
    "max_num_batched_tokens": {"label": "Token budget"},
    "rate_scale": {
        "label": "Traffic multiple",
        "help": "Play the trace so many times faster, or multiply its sessions.",
    },
    "active_sessions": {"label": "Active sessions", "within": (1, MAX_ACTIVE)},
    "closed_loop": {"label": "Closed loop"},
    "concurrency": {"label": "Concurrency"},
    "kv_offloading_size": {"label": "Offload size (GiB)"},
    "profile": {"help": "Where step costs come from. By default the newest saved one that fits."},
}
ALL = {
    s.name: replace(s, choices=_CHOICES.get(s.name, s.choices), **_WORDING.get(s.name, {}))
    for s in (
        *_declared(),
        Control("trace", "Trace", "The Traces page takes uploads."),
        Control("price", "--price", "What you pay per GPU-hour, in dollars.", float),
    )
}


def to_query(settings: Settings) -> dict[str, list[str]]:
    return {
        parameter(name): list(map(as_text, value if isinstance(value, list) else [value]))
        for name, value in settings.items()
        if value != []
    }


def from_query(query: Mapping[str, Sequence[str]]) -> tuple[Settings, list[str]]:
    """The settings that could be read, over the defaults; and what was wrong with the others."""
    settings: Settings = {}
    problems = []
    aliased = {}
    for key, texts in query.items():
        name = canonical(key)
        try:
            if name == "slo":
                settings[name] = list(dict.fromkeys(str(Objective.parse(text)) for text in texts))
            elif name in ALL:
                settings[name] = ALL[name].read(texts[-1])
            elif name in ALIASES:
                aliased[name] = read_setting(name, texts[-1])
            else:
                raise InputError(f"There is no setting {key!r}.")
        except InputError as error:
            problems.append(str(error))
    try:
        for name, value in translate(settings | aliased).items():
            if name not in settings:
                settings[name] = ALL[name].read(as_text(value))
    except InputError as error:
        problems.append(str(error))
    return offered.defaults() | settings, problems


def pick(settings: Mapping[str, Any], names: Iterable[str]) -> Settings:
    return {name: settings[name] for name in names if name in settings}


def deployment(settings: Settings) -> Settings:
    picked = pick(settings, SETTINGS)
    return {k: v for k, v in picked.items() if not (v == NONE and k in ("model", "gpu"))}


def changes(now: Settings, before: Settings) -> list[str]:
    return [
        f"{parameter(name)} {' → '.join(as_text(s.get(name, 'unset')) for s in (before, now))}"
        for name in now | before
        if name != "slo" and now.get(name) != before.get(name)
    ]
