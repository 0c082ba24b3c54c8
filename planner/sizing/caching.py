"""The router and the host memory that a fleet needs, where prompts share prefixes.

They would multiply the designs by up to 25, so they are searched apart. A few likely designs choose
the setup under which all are tried, and each fleet that is found is then tried under every setup.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from planner.deployment import MAX_REPLICAS
from planner.engines import capacity
from planner.engines.gateways import difference, gateway_for
from planner.engines.host_pool import host_pool
from planner.errors import InputError
from planner.metrics.notices import Code, Notice
from planner.sizing.design import Design
from planner.sizing.promises import broken_promise, each_and_all, with_spares
from planner.sizing.question import Question
from planner.sizing.results.agents import CacheOption, CacheSearch
from planner.sizing.search import EPSILON, Search
from planner.sizing.trial import Conditions, Trial
from planner.sizing.tuning import plainest
from planner.trace.lru import HitCurve
from planner.trace.trace import Trace

OFFLOAD = "kv_offloading_size"
HOST_GIB_PER_GPU = 128  # by default: half of what a DGX H100 has
HOST_SHARES = (0.125, 0.25, 0.5, 1.0)
SHARED = 0.15  # of prompt tokens; fewer hits than that are not worth routing for
MORE_HITS = 0.02  # of prompt tokens, that a larger cache must be able to add
CLEARLY = 1.2  # times the traffic, for which a fleet of the same size is given more
FARTHEST = 10  # times the recommended replicas, beyond which a setup is not sized
GROWN = 2  # times the traffic that is planned for, which a cache is judged by


class Setup(NamedTuple):
    """The simpler sorts first."""

    host_share: float = 0.0  # of the host memory that may be used
    router: int = 0  # in `Setups.routers`


@dataclass(frozen=True)
class Setups:
    question: Question
    routers: Sequence[str | None] = (None,)  # None leaves it as it is
    curve: HitCurve | None = None  # None if host memory is not searched
    untried: Sequence[Notice] = ()
    _made: dict[tuple[Design, Setup], Design | None] = field(default_factory=dict)
    _plain: dict[Design, Design] = field(default_factory=dict)

    @classmethod
    def of(cls, trace: Trace, question: Question, designs: Sequence[Design]) -> "Setups":
        """Prefixes that are only assumed are one text, which every replica soon holds."""
        cached = any(design.deployment.enable_prefix_caching for design in designs)
        known = cached and trace.prefix_reuse in ("known", "session growth")
        curve = HitCurve.of(trace) if known else None
        if not curve or curve.hit_rate(curve.enough_tokens) < SHARED:
            return cls(question)
        decided = {*question.given(), *question.choices()}
        sticky = ["session-affinity"] if trace.sessions and trace.sessions.later_turns else []
        usual = ["least-loaded", *sticky, "approximate-prefix", "weighted-prefix"]
        routers = [] if "router" in decided else usual
        unfit = _undeployable(routers, designs) if question.deployable else []
        text = f"Routers that manifests cannot run as replayed were left out: {', '.join(unfit)}."
        remedy = "One may need fewer GPUs. To see, plan without --manifests and --deployable."
        return cls(
            question,
            [None, *(router for router in routers if router not in unfit)],
            None if OFFLOAD in decided or question.host_memory == 0 else curve,
            [Notice(Code.NOT_SEARCHED, text, remedy, "routers")] if unfit else [],
        )

    def all(self) -> list[Setup]:
        shares = (0.0, *HOST_SHARES) if self.curve else (0.0,)
        return [Setup(share, router) for share in shares for router in range(len(self.routers))]

    def host_gib_per_node(self, design: Design) -> float:
        return self.question.host_memory or HOST_GIB_PER_GPU * design.pools[-1].gpus_per_node

    def applied(self, design: Design, setup: Setup) -> Design | None:
        """None if that much host memory cannot be used, or could add no hits."""
        design = self._plain.get(design, design)
        if (design, setup) not in self._made:
            router = self.routers[setup.router]
            made: Design | None = design.changed(router=router) if router else design
            if made and setup.host_share:
                made = self._offloading(made, setup.host_share)
            if made:
                self._plain[made] = design
            self._made[design, setup] = made
        return self._made[design, setup]

    def _offloading(self, design: Design, share: float) -> Design | None:
        assert self.curve
        pool = design.pools[-1]  # that prefills
        gpus = pool.split.gpus // pool.split.dp
        gib = int(share * self.host_gib_per_node(design) * gpus / pool.gpus_per_node)
        try:
            design = design.changed(**{OFFLOAD: float(gib)})
            host, room = host_pool(design.pools[-1]), capacity(design.pools[-1])
        except InputError:
            return None
        # The host holds copies of the GPU's blocks, so a smaller cache adds nothing.
        if (
            not (host and room.tokens and room.blocks)
            or host.blocks <= room.blocks
            or room.refusals
        ):
            return None
        busy = int(room.tokens / GROWN / self.question.load())
        gain = self.curve.hit_rate(self.curve.enough_tokens) - self.curve.hit_rate(busy)
        return design if gain >= MORE_HITS else None

    def under(self, designs: Iterable[Design], setup: Setup) -> list[Design]:
        """Without host memory, where a design can use none."""
        tried = (setup, setup._replace(host_share=0.0))
        return [next(filter(None, (self.applied(d, each) for each in tried))) for d in designs]

    def of_design(self, design: Design) -> dict[Setup, Design]:
        made = ((setup, self.applied(design, setup)) for setup in self.all())
        return {setup: design for setup, design in made if design}

    def cheapest(
        self, search: Search, conditions: Conditions, hint: Trial | None = None
    ) -> Trial | None:
        """As `Search.cheapest`, under the simplest setup that allows so cheap a fleet."""
        if len(self.all()) == 1:
            return search.cheapest(conditions, hint)
        setup, hint = self._promising(search, conditions, hint)
        while found := self._within(search, setup).cheapest(conditions, hint):
            hint = self.least(search, found)
            if search.expense(hint) == search.expense(found):
                return hint
            setup = self._setup_of(hint.design)
        return None

    def like(self, search: Search, fleet: Trial) -> Search:
        """The search under that fleet's setup."""
        return self._within(search, self._setup_of(fleet.design))

    def fullest(self, search: Search) -> Search:
        return self._within(search, self.all()[-1])

    def _within(self, search: Search, setup: Setup) -> Search:
        return replace(search, designs=self.under(search.designs, setup))

    def _setup_of(self, design: Design) -> Setup:
        return next(setup for setup, each in self.of_design(design).items() if each is design)

    def _promising(
        self, search: Search, conditions: Conditions, hint: Trial | None
    ) -> tuple[Setup, Trial | None]:
        """Of the fullest setups and the plain one, the first in which likely designs need least.

        A tie goes to the fuller, since one large replica does as well behind any router.
        """
        most = self.all()[-1].host_share
        fullest = [setup for setup in self.all() if setup.host_share == most]
        caching = [s for s in fullest if self.routers[s.router] not in (None, "least-loaded")]
        setups = [*(caching or fullest), Setup()]
        chosen = setups[0]
        best = search.fewest(replace(hint, conditions=conditions)) if hint else None
        for setup in setups:
            likely = replace(search, designs=self.under(search.likely_designs(), setup), lookback=1)
            better = None
            if best:
                budget = search.expense(best) - EPSILON
                better = likely.first_passing(likely.within(likely.designs, conditions, budget))
            if (better or not best) and (found := likely.cheapest(conditions, better)):
                chosen, best = setup, found
        return chosen, best

    def least(self, search: Search, fleet: Trial) -> Trial:
        """The fleet's design with the fewest replicas under any setup, and the simplest such."""
        designs = list(self.of_design(fleet.design).values())
        if len(designs) == 1:
            return fleet
        while better := search.first_passing(
            search.within(designs, fleet.conditions, search.expense(fleet) - EPSILON)
        ):
            fleet = search.fewest(better) or better
        trials = (replace(fleet, design=design) for design in designs)
        return next((trial for trial in trials if search.outcome(trial).met), fleet)

    def plainest(self, search: Search, fleet: Trial) -> Trial:
        """As cheap, with the fewest limits changed, and then under the simplest setup."""
        return self.least(search, plainest(self.like(search, fleet), fleet))

    def to_run(self, search: Search, least: Trial) -> Trial:
        """Under the simplest setup that keeps the plan's promises.

        A fuller one takes its place if it clearly carries more traffic.
        """
        trials = [replace(least, design=each) for each in self.of_design(least.design).values()]
        best = None
        for trial in trials if len(trials) > 1 else ():
            if (not best or _carries_more(search, trial, best)) and _keeps_promises(search, trial):
                best = trial
        return best or least

    def compared(self, search: Search, robust: Trial, spare: int) -> CacheSearch | None:
        """What the recommended design would take under each setup, at the same margins."""
        designs = self.of_design(robust.design)
        if len(self.all()) == 1:
            return None
        options: list[CacheOption] = []
        most = min(FARTHEST * robust.replicas, MAX_REPLICAS // robust.deployment.split.dp)
        promised = each_and_all(robust.conditions)
        guesses: dict[int, int] = {}  # the last size found with each router
        for setup, design in reversed(designs.items()):
            chosen, guess = design is robust.design, guesses.get(setup.router, robust.replicas)
            start = robust if chosen else Trial(design, guess, robust.conditions)
            possible = any(search.outcome(t).met for t in (start, replace(start, replicas=most)))
            found = search.fewest(start) if possible else None
            guesses[setup.router] = found.replicas if found else most
            bought = with_spares(search, found, spare, promised) if found else None
            pool, size = design.pools[-1], design.deployment.kv_offloading_size or 0.0
            option: CacheOption = {
                "router": design.deployment.router,
                "kv_offloading_size": size,
                "host_gib_per_node": size * pool.split.dp * pool.gpus_per_node / pool.split.gpus,
                "gpus": bought.gpus if bought else None,
                "prefix_hit_rate": search.outcome(found).hit_rate if found else None,
                "recommended": chosen,
            }
            options.insert(0, option)
        limit = self.host_gib_per_node(robust.design) if self.curve else None
        return {
            "host_gib_per_node": limit,
            "most_gpus": robust.design.gpus(most),
            "options": options,
        }


def _undeployable(routers: Sequence[str], designs: Sequence[Design]) -> list[str]:
    kinds = {(design.deployment.scheduler, len(design.pools) > 1) for design in designs}
    return [each for each in routers if any(difference(gateway_for(*k), each) for k in kinds)]


def _keeps_promises(search: Search, fleet: Trial) -> bool:
    if not search.outcome(fleet).met:
        return False
    bought = replace(fleet, replicas=fleet.replicas + search.spare)
    return not broken_promise(search, bought, search.spare, each_and_all(fleet.conditions))


def _carries_more(search: Search, fleet: Trial, other: Trial) -> bool:
    """One replica needs no router until traffic grows, so routers are compared on two."""
    if fleet.design.deployment.router != other.design.deployment.router:
        fleet, other = (replace(each, replicas=max(each.replicas, 2)) for each in (fleet, other))
    holds = search.load_limits(other)[0] or 0
    return search.outcome(fleet.loaded(max(round(CLEARLY * holds, 2), 1))).met
