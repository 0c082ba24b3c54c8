"""The designs that a search chooses among."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import count, islice
from typing import Any

from planner.catalog.gpus import Gpu
from planner.catalog.model import Model
from planner.cost.select import Costs
from planner.deployment import Deployment, flag
from planner.engines import deploy, resolve_names
from planner.errors import InputError
from planner.metrics.guesses import MEMORY_ERROR_GIB, THIN_CACHE_GIB, thin_cache_gib
from planner.metrics.notices import Code, Notice
from planner.sizing import layouts
from planner.sizing.design import Design, pool_gpus, prices_of
from planner.sizing.drafts import DRAFTS, with_drafts
from planner.sizing.layouts import LAYOUT, Settings
from planner.sizing.limits import LIMITS, combinations, family_of, holds_longest
from planner.sizing.question import SPLIT, Question
from planner.sizing.results.fleets import parallelism
from planner.trace.trace import Trace

MAX_DESIGNS = 100_000
PIPELINES_TRIED = 2  # the shortest that fits may leave little room for KV
STATED_POOL = ("kv_cache_tokens", "num_gpu_blocks_override", "kv_cache_memory_bytes")


@dataclass
class Space:
    designs: list[Design] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # why whole families cannot run
    untried: list[Notice] = field(default_factory=list)  # what the user could expect to be tried

    def gpus(self) -> list[Gpu | None]:
        families = {design.family: design.deployment for design in self.designs}
        return list(dict.fromkeys(gpu for each in families.values() for gpu in pool_gpus(each)))


def build_space(trace: Trace, question: Question, costs: Costs) -> Space:
    """Every design that would start, and could hold the trace's longest request if any can."""
    given = question.given()
    model = resolve_names(given).get("model")
    choices = {name: [value] for name, value in given.items()} | question.choices()
    limits = {name: choices.pop(name, values) for name, values in LIMITS.items()}
    any_layout = "tp" not in choices or any(len(choices.get(name, ())) > 1 for name in LAYOUT)
    builder = _Builder(trace, question, costs, model, limits, any_layout)
    proposed = len(layouts.tensor_parallel(model, given, builder.spreads_experts))
    if proposed * math.prod(len(each) or 1 for each in (choices | limits).values()) > MAX_DESIGNS:
        raise InputError(f"That is over {MAX_DESIGNS:,} designs. List fewer values in --search.")
    if choices.get(SPLIT) == [] and not model:
        raise InputError("--search split needs the size of a token's KV. Give --model.")
    if model and not model.experts and len(choices.get("data_parallel_size", ())) > 1:
        raise InputError(
            f"{model.name} has no experts, so its data-parallel ranks are replicas, which are "
            "always searched. Leave --data-parallel-size out of --search."
        )
    if usual_pools := choices.get(SPLIT) == []:
        del choices[SPLIT]
    lengths = question.acceptances()
    for settings in combinations(choices):
        drafts = settings.get(DRAFTS)
        own_length = drafts == 0 or drafts in lengths
        builder.add_variant(
            with_drafts(settings, drafts or 0, lengths) if own_length else settings, usual_pools
        )
    return builder.space()


@dataclass
class _Builder:
    trace: Trace
    question: Question
    costs: Costs
    model: Model | None
    limits: Mapping[str, Any]
    any_layout: bool
    designs: list[Design] = field(default_factory=list)
    too_small: list[Design] = field(default_factory=list)
    refused: list[tuple[Mapping[str, Any], str]] = field(default_factory=list)
    thin: list[Design] = field(
        default_factory=list
    )  # left out for a KV cache that may not be there
    numbers: Iterator[int] = field(default_factory=count)  # for families and variants

    @property
    def spreads_experts(self) -> bool:
        """Whole-step costs and a stated KV pool are of one layout, and say nothing of another."""
        whole_steps = self.costs.step or (self.costs.profile and self.costs.profile.step)
        stated = any(name in self.question.given() for name in STATED_POOL)
        return bool(self.model and self.model.experts) and not (whole_steps or stated)

    def add_variant(self, fixed: Settings, usual_pools: bool) -> None:
        """The families of one choice of the settings that the user gave or listed."""
        start = len(self.designs)
        self._add_layouts(fixed)
        firsts = self._leave_out_thin(start, fixed)
        listed = fixed.get(SPLIT) and SPLIT in self.question.choices()
        if not (firsts and (usual_pools or listed)):
            return
        prefills = layouts.for_prefill(self.trace, firsts) if self.spreads_experts else []
        variant = next(self.numbers) if usual_pools else firsts[0].variant
        for first in firsts:
            own = {name: first.settings[name] for name in LAYOUT if name in first.settings}
            for prefill in [{}, *prefills] if usual_pools else prefills:
                settings = prefill | fixed | own
                for size in self._pool_sizes(settings, first, apart=bool(prefill)):
                    self._add(settings | {SPLIT: size}, variant)
        self._leave_out_thin(start, fixed)

    def _leave_out_thin(self, start: int, fixed: Settings) -> list[Design]:
        """Of the designs from `start` on, unless all are. Returns each family's first."""
        designs, given = self.designs[start:], layouts.gpus_given(fixed)
        thin = dict.fromkeys(design for design in designs if _thin_pools(design, given))
        if len(thin) < len(designs):
            self.designs[start:] = [design for design in designs if design not in thin]
            self.thin += thin
        firsts = {design.family: design for design in reversed(self.designs[start:])}
        return list(reversed(firsts.values()))

    def _add_layouts(self, fixed: Settings) -> None:
        variant = next(self.numbers)

        def added(proposed: Iterable[Settings]) -> Iterator[Design]:
            return filter(None, (self._add(settings, variant) for settings in proposed))

        in_a_node = layouts.tensor_parallel(self.model, fixed, self.spreads_experts)
        too_small, refused = len(self.too_small), len(self.refused)
        found = list(added(in_a_node))
        if self.spreads_experts:  # of many layouts that do not start, the widest says enough
            del self.refused[refused:-1]
        fits = bool(found) or (len(self.too_small) > too_small and not self.spreads_experts)
        refused = len(self.refused)
        if self.model and not fits:
            for growing in layouts.across_nodes(in_a_node, fixed):
                found += islice(added(growing), PIPELINES_TRIED)
            del self.refused[refused:]  # those within a node say it better
        if self.model and self.spreads_experts:
            ranked = layouts.data_parallel(self.model, fixed)
            found += added(settings for settings in ranked if settings not in in_a_node)
            # Beside a given TP, the ranks are the search's own idea.
            del self.refused[refused : None if "tp" in fixed and self.refused[:refused] else -1]

    def _pool_sizes(self, settings: Settings, decoder: Design, apart: bool) -> list[int]:
        """There are none if a layout of its own, `apart`, turns out to be the decoder's."""
        try:
            deployment = deploy(settings | {"model": self.model, SPLIT: 1})
            cost = self.costs.of(deployment)
        except InputError:
            return []
        pool = deployment.prefill_pool or deployment
        if apart and pool.split == decoder.deployment.split:
            return []
        if size := settings.get(SPLIT):
            return [size]
        return layouts.prefill_pool_sizes(self.trace, pool, cost.prefill or cost)

    def _add(self, settings: Settings, variant: int) -> Design | None:
        """Add a family, and return its first design if it has any."""
        try:
            designs = family_of(
                self.trace, settings, self.model, self.limits, self.costs, self.any_layout
            )
        except InputError as error:
            self.refused.append((settings, str(error)))
            return None
        prices, family = prices_of(self.question, designs[0].deployment), next(self.numbers)
        designs = [replace(d, prices=prices, family=family, variant=variant) for d in designs]
        length_given = "max_model_len" in settings
        large_enough = [d for d in designs if holds_longest(self.trace, d.deployment, length_given)]
        self.designs += large_enough
        if not large_enough:
            self.too_small += designs
        return next(iter(large_enough), None)

    def space(self) -> Space:
        space, refused = Space(self.designs or self.too_small), self.refused
        if self.designs:
            refused = refused + [(d.settings, _too_small(d.deployment)) for d in self.too_small]
        if not space.designs:
            raise InputError(refused[-1][1])
        space.left_out = list(dict.fromkeys(why for _, why in refused))
        families = {design.family for design in space.designs}
        if whole := [design for design in self.thin if design.family not in families]:
            space.untried.append(notice := _too_thin(whole, ""))
            space.left_out.append(str(notice))
        if partly := [design for design in self.thin if design.family in families]:
            space.left_out.append(str(_too_thin(partly, "the larger limits at ")))
        for name, values in self.question.choices().items():
            tried = {design.settings.get(name) for design in space.designs}
            for value in (value for value in values if value not in tried):
                reasons = [why for settings, why in refused if settings.get(name) == value]
                why = reasons[-1] if reasons else "It does not run with the other settings."
                choice = f"{flag(name)} {value}"
                text = f"{choice} was left out of the search. {why}"
                space.untried.append(Notice(Code.NOT_SEARCHED, text, subject=choice))
        return space


def _thin_pools(design: Design, gpus_given: Container[int] = ()) -> list[Deployment]:
    return [p for p in design.pools if p.split.gpus not in gpus_given and thin_cache_gib(p)]


def _too_thin(designs: Iterable[Design], part: str) -> Notice:
    names = dict.fromkeys(
        parallelism(pool.split) + (f" on {pool.gpu.label}" if pool.gpu else "")
        for design in designs
        for pool in _thin_pools(design)
    )
    text = (
        f"The search left out {part}{' and '.join(names)}, where the weights leave under "
        f"{THIN_CACHE_GIB:.1f} GiB of each GPU for the KV cache. That estimate can be "
        f"{MEMORY_ERROR_GIB} GiB too high, so a server might not start."
    )
    remedy = "To try that anyway, give the layout's --tp, --dp or --pp."
    return Notice(Code.NOT_SEARCHED, text, remedy, "thin cache")


def _too_small(deployment: Deployment) -> str:
    gpu = f" on {deployment.gpu.label}" if deployment.gpu else ""
    return (
        f"{deployment.scheduler} at {parallelism(deployment.split)}{gpu} cannot take the trace's "
        "longest request. Give --max-model-len to cut such requests short."
    )
