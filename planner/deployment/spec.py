"""A deployment: a main pool, an optional prefill pool, and what sends them requests."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, Literal

from planner.catalog.gpus import Gpu
from planner.deployment.autoscale import Autoscale
from planner.deployment.clients import Clients
from planner.deployment.pool import KV_SIZES, NEEDS_A_MODEL, Pool
from planner.deployment.setting import MAX_COUNT, MAX_REPLICAS, MAX_SECONDS, flag, setting

PROMPT_ROUTERS = ("approximate-prefix", "weighted-prefix")  # remember the prompts that they sent
RANK_ROUTERS = ("prefix-aware", "session-affinity", *PROMPT_ROUTERS)  # choose a DP rank too
ROUTERS = ("round-robin", "least-loaded", "random", "power-of-two", *RANK_ROUTERS)
_APPROXIMATE = {"router": "approximate-prefix"}
# The prefill pool may have its own of these, named with `prefill_`.
_OVERRIDES = (
    "gpu",
    "tp",
    "pipeline_parallel_size",
    "data_parallel_size",
    "enable_expert_parallel",
    "expert_parallel_size",
)
_OF_THE_PREFILL_POOL = (*(f"prefill_{name}" for name in _OVERRIDES), "kv_link_gb_s")


@dataclass(frozen=True)
class Deployment(Clients, Pool):
    """It is its own main pool. Build one with `planner.engines.deploy`, which knows the engines."""

    router: str = setting("round-robin", "How requests are dealt to replicas.", choices=ROUTERS)
    router_cache_threshold: float = setting(
        0.3,
        "approximate-prefix follows a match of over this share of the prompt.",
        within=(0, 1),
        needs=_APPROXIMATE,
    )
    router_balance_abs_threshold: int = setting(
        64,
        "It goes by load while the busiest replica is over so many requests ahead of the idlest.",
        within=(0, MAX_COUNT),
        needs=_APPROXIMATE,
    )
    router_balance_rel_threshold: float = setting(
        1.5,
        "The busiest must also have over so many times the idlest's requests.",
        within=(1, 1e6),
        needs=_APPROXIMATE,
    )
    router_max_tree_size: int = setting(
        2**26,
        "Characters of prompts that it remembers for each replica, at four to a token.",
        within=(1, MAX_COUNT),
        needs=_APPROXIMATE,
    )
    seed: int = setting(0, "For routers that draw at random.", within=(0, 2**32 - 1))
    fail_replica_at_s: float | None = setting(
        None, "Lose one replica this long after the first arrival.", within=(0, MAX_SECONDS)
    )
    autoscale: Autoscale | None = setting(
        None,
        "Kubernetes' HPA rule, as in min=1,max=8,metric=requests,target=32,startup=180s; "
        "--replicas is then the size at the start.",
    )
    prefill_replicas: int = setting(
        0, "A separate pool for prefill; --replicas then only decode.", within=(0, MAX_REPLICAS)
    )
    prefill_tp: int | None = setting(None, "That pool's TP; by default --tp.", within=(1, 64))
    prefill_pipeline_parallel_size: int | None = setting(
        None,
        "That pool's stages; by default --pipeline-parallel-size.",
        "prefill_pp",
        within=(1, 64),
    )
    prefill_data_parallel_size: int | None = setting(
        None, "That pool's ranks; by default --data-parallel-size.", "prefill_dp", within=(1, 256)
    )
    prefill_enable_expert_parallel: bool | None = setting(
        None, "Whether that pool deals whole experts; by default as the main one."
    )
    prefill_expert_parallel_size: int | None = setting(
        None,
        "That pool's groups of experts; by default --expert-parallel-size.",
        within=(1, 16_384),
    )
    prefill_gpu: Gpu | None = setting(None, "That pool's GPU; by default --gpu.")
    kv_link_gb_s: float = setting(
        50.0, "Bandwidth out of each prefill replica.", within=(1e-3, 1e6)
    )

    def _conflicts(self) -> Iterator[str]:
        yield from super()._conflicts()
        if self.closed_loop and self.concurrency:
            yield (
                "--closed-loop follows sessions, and --concurrency ignores them. Leave one out. "
                "`servecast trace generate` can keep a number of sessions active."
            )
        if not self.prefill_pool:  # building it checks it
            return
        if not self.model:
            yield f"--prefill-replicas {NEEDS_A_MODEL}"
        if self.parallel_samples > 1:
            yield "--parallel-samples does not go with --prefill-replicas. Leave one out."

    @property
    def role(self) -> Literal["prefill", "decode"] | None:
        """None for a pool that does both."""
        return "decode" if self.prefill_replicas else None

    @property
    def gpus(self) -> int:
        prefill = self.prefill_pool
        return self.replicas * self.gpus_per_replica + (prefill.gpus if prefill else 0)

    @property
    def nodes(self) -> int:
        """Two pools share nodes if they have the same GPU."""
        if not (prefill := self.prefill_pool):
            return math.ceil(self.node_share)
        if prefill.gpu == self.gpu:
            return math.ceil(self.node_share + prefill.node_share)
        return math.ceil(self.node_share) + prefill.nodes

    @property
    def prefill_pool(self) -> "Deployment | None":
        """The prefill pool as a deployment of its own, if there is one."""
        if not self.prefill_replicas:
            return None
        own: dict[str, Any] = {
            name: value
            for name in _OVERRIDES
            if (value := getattr(self, f"prefill_{name}")) not in (None, getattr(self, name))
        }
        if self.expert_parallel_size and self.prefill_enable_expert_parallel is not None:
            own.setdefault("expert_parallel_size", self.prefill_expert_parallel_size)
        if own:  # a stated KV size is the decode pool's, and says nothing of other hardware
            own |= dict.fromkeys(KV_SIZES)
        own |= {"replicas": self.prefill_replicas, "prefill_replicas": 0}
        own |= dict.fromkeys(("fail_replica_at_s", "autoscale"))
        return _PrefillPool(**vars(self) | own)

    def without_effect(self) -> list[str]:
        """Flags that were given, and that the other settings leave with nothing to do."""
        return [
            flag(item.name)
            for item in fields(self)
            if getattr(self, item.name) != item.default
            and (
                any(getattr(self, name) != value for name, value in item.metadata["needs"].items())
                or (item.name in _OF_THE_PREFILL_POOL and not self.prefill_replicas)
                or (item.name == "swap_gb_s" and not self.uses_host_memory)
                or (item.name == "speculative_method" and not self.draft_method)
                or (item.name == "speculative_model" and self.draft_method in (None, "ngram"))
            )
        ]


class _PrefillPool(Deployment):
    @property
    def role(self) -> Literal["prefill"]:
        return "prefill"
