"""The controls. Each is a flag of the command line, and a parameter of the URL."""

import zoneinfo
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any, get_args, get_type_hints

from app import offered
from planner.catalog.model import KvCacheDtype, Quantization
from planner.catalog.models import is_built_in
from planner.cli.deployment_options import CostOptions
from planner.cli.plan import SizingOptions
from planner.cli.slo_options import SloOptions
from planner.cli.trace_options import TraceOptions
from planner.deployment import flag, parse_value, plain_kind
from planner.engines.settings import SETTINGS
from planner.errors import check_range, unknown
from planner.sizing.question import MEASURES
from planner.trace.options import DateOrder, DecimalMark, ReadOptions, TimeUnit

NONE = "none"  # as a model or GPU: the step costs need none
LARGEST = 2**53 - 1  # that a browser can hold
MAX_ACTIVE = 100_000
MAX_COPIES = 100
DRAWING = ("active_sessions", "duration", "ramp", "max_pause")  # from a file's sessions
READING = (*(item.name for item in fields(ReadOptions) if item.name != "seed"), "jitter")
STRETCH = ("window", "busiest")
OF_THE_FILE = (*READING, *STRETCH, *DRAWING)  # put away when another file is chosen
SHAPING = ("prompt_scale", "output_scale", "copies", "shared_prefix", "prefix_hit_rate")
SEARCHED = ("replicas", "tp", "max_num_seqs", "max_num_batched_tokens")  # unless they are held
SIZING = ("spare", "minimize", "host_memory", "deployable")  # these change no replay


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
        listed = not self.choices or value in self.choices()
        if self.choices and not listed and not (self.name == "model" and is_built_in(value)):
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
        for group in (TraceOptions, CostOptions, SloOptions, SizingOptions)
        for name, hint in get_type_hints(group, include_extras=True).items()
    }
    for name in (*OF_THE_FILE, *SHAPING, "rate_scale", "step_cost", "slo_window", *SIZING):
        kind, option = get_args(hints[name])
        yield _setting(name, kind, option.help)
    for name, declared in SETTINGS.items():
        setting = _setting(name, declared.annotation, declared.help, declared.choices)
        yield replace(setting, within=declared.within or setting.within)


def _setting(name: str, hint: Any, text: str, choices: Sequence[Any] = ()) -> Control:
    kind = plain_kind(hint)
    listed = (True, False) if kind is bool else choices
    words = (_SPELLED.get(word, word) for word in name.split("_"))
    label = " ".join(words)
    return Control(
        name, label[0].upper() + label[1:], text, kind, (lambda: listed) if listed else None
    )


@cache
def _zones() -> list[str]:
    return sorted(zoneinfo.available_timezones())


_SPELLED = {word.lower(): word for word in ("GPU", "KV", "TP", "SLO", "HF", "EOS", "ISL", "GB")}
_SPELLED |= {"ms": "(ms)", "s": "(s)"}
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
    "deployable": lambda: [True],
    "minimize": lambda: MEASURES,
}
_LABELS = {
    "data_parallel_size": "DP ranks",
    "pipeline_parallel_size": "Pipeline stages",
    "enable_expert_parallel": "Expert parallelism",
    "prefill_data_parallel_size": "Prefill DP",
    "prefill_pipeline_parallel_size": "Prefill stages",
    "prefill_enable_expert_parallel": "Prefill expert parallelism",
    "num_speculative_tokens": "Drafts",
    "speculative_method": "Drafter",
    "autoscale": "Scaling rule",
    "max_num_seqs": "Max sequences",
    "max_num_batched_tokens": "Token budget",
    "max_model_len": "Max length",
    "enable_prefix_caching": "Prefix caching",
    "kv_offloading_size": "Offload size (GiB)",
    "swap_gb_s": "Host link (GB/s)",
    "kv_link_gb_s": "KV link (GB/s)",
    "rate_scale": "Traffic multiple",
    "rate": "Poisson rate",
    "run": "Benchmark run",
    "decimal": "Decimal mark",
    "spare": "Spare replicas",
    "deployable": "Only routers that manifests run",
    "host_memory": "Host memory a node (GiB)",
}
_HELP = {
    "model": "`servecast dashboard --model` adds any other.",
    "gpu": "`servecast dashboard --gpu` adds one from its datasheet.",
    "tp": "Tensor parallelism: the GPUs that share each layer.",
    "rate_scale": "Play the trace so many times faster, or multiply its sessions.",
}
_WITHIN = {"active_sessions": (1, MAX_ACTIVE), "copies": (1, MAX_COPIES), "spare": (0, 1000)}
ALL = {
    each.name: replace(
        each,
        label=_LABELS.get(each.name, each.label),
        help=_HELP.get(each.name, each.help),
        choices=_CHOICES.get(each.name, each.choices),
        within=_WITHIN.get(each.name, each.within),
    )
    for each in _declared()
}
# With the controls that hold more than one plain value.
LABELS = {name: control.label for name, control in ALL.items()} | {
    "trace": "Trace",
    "profile": "Profile",
    "slo": "Other objectives",
    "price": "Price",
    "reserved_price": "Reserved price",
    "headroom": "Headroom (%)",
    "search": "Also search",
    "current": "Today's fleet",
}
