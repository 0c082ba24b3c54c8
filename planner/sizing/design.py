"""A design: everything about a fleet but its size."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from planner.catalog.gpus import Gpu
from planner.cost.profile import Cost
from planner.cost.select import Costs
from planner.deployment import Deployment
from planner.engines import deploy
from planner.sizing.question import Question

# `deploy` turns a dense model's ranks into replicas, so a design has these as it left them.
_FOLDED = ("data_parallel_size", "prefill_data_parallel_size", "prefill_replicas")

# The searched limits that are not at the engine's default, or at the listed value nearest to it.
Moved = tuple[tuple[str, int], ...]


@dataclass(frozen=True, eq=False)
class Design:
    settings: Mapping[str, Any]  # the flags that give `deployment`
    deployment: Deployment
    cost: Cost
    prices: tuple[float | None, ...] = ()  # of a GPU-hour in the main pool and in a prefill pool
    family: int = -1  # designs of one family differ only in the scheduler's limits
    variant: int = -1  # those of one variant, also in the layouts that the search proposed
    moved: Moved = ()

    def at(self, replicas: int) -> Deployment:
        return replace(self.deployment, replicas=replicas)

    def changed(self, **settings: Any) -> "Design":
        """With settings that do not change the cost of a step."""
        deployment = replace(self.deployment, **settings)
        return replace(self, settings={**self.settings, **settings}, deployment=deployment)

    @cached_property
    def pools(self) -> list[Deployment]:
        return list(filter(None, (self.deployment, self.deployment.prefill_pool)))

    @cached_property
    def _prefill_gpus(self) -> int:
        return sum(pool.gpus for pool in self.pools[1:])

    @cached_property
    def _gpus_per_replica(self) -> int:
        return self.deployment.gpus_per_replica

    def gpus(self, replicas: int) -> int:
        return self._prefill_gpus + replicas * self._gpus_per_replica

    def hourly(self, replicas: float) -> float | None:
        main, prefill = self.prices
        if not (main and prefill):
            return None
        return round(main * replicas * self._gpus_per_replica + prefill * self._prefill_gpus, 9)

    @cached_property
    def complexity(self) -> tuple[bool, ...]:
        """What makes its layout harder to run than plain TP, the worst first."""
        return max(
            (pool.nodes_per_replica > 1, pool.split.pp > 1, pool.split.dp > 1, pool.split.ep > 1)
            for pool in self.pools
        )

    @property
    def limits(self) -> tuple[int, int]:
        return self.deployment.max_num_seqs, self.deployment.max_num_batched_tokens

    @cached_property
    def ladder(self) -> Hashable:
        """The same for designs that differ only in their sequence limits."""
        limited = ("max_num_seqs", "max_model_len")
        return tuple(item for item in self.settings.items() if item[0] not in limited)

    @cached_property
    def has_experts(self) -> bool:
        return bool(self.deployment.model and self.deployment.model.experts)

    def flags(self, replicas: int) -> dict[str, Any]:
        folded = {
            name: getattr(self.deployment, name) for name in _FOLDED if self.settings.get(name)
        }
        settings = {**self.settings, **folded, "replicas": replicas}
        return {name: value for name, value in settings.items() if value is not None}


def design_of(settings: Mapping[str, Any], question: Question, costs: Costs) -> Design:
    deployment = deploy(settings)
    return Design(settings, deployment, costs.of(deployment), prices_of(question, deployment))


def pool_gpus(deployment: Deployment) -> tuple[Gpu | None, Gpu | None]:
    """The GPU of the main pool, and of the pool that prefills."""
    return deployment.gpu, (deployment.prefill_pool or deployment).gpu


def prices_of(question: Question, deployment: Deployment) -> tuple[float | None, ...]:
    return tuple(question.price_of(gpu)[0] for gpu in pool_gpus(deployment))
