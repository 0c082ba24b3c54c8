"""Everything that sets one serving engine apart from the others, as one record."""

import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from planner.catalog.split import Split
from planner.deployment import Deployment, Pool, Release, release_of
from planner.deployment.engine_settings import VLLM_UTILIZATION
from planner.engines.own_pools import OwnPools

Policy = Literal["running-first", "decode-first", "sglang", "tgi", "whole-batch"]
Balancer = Literal["in-turn", "fewest-requests", "kv-pressure"]
Loading = Literal["aside", "by-layer", "before-step"]
Settings = Mapping[str, Any]


@dataclass(frozen=True)
class MemoryRule:
    """KV gets `kv_share` of what `utilization` of a GPU leaves after weights and `held_back`."""

    utilization: float = 1.0
    # GiB, from a layout and what a profiling step takes there beside the weights.
    held_back: Callable[[Split, float], float] = lambda split, profiled: profiled
    kv_share: float = 1.0
    flag: str = ""  # that leaves more room for weights
    is_stated: bool = False  # by the engine's own flag, so that --kv-cache-tokens only limits it


def vllm_rule(pool: Pool) -> MemoryRule:
    return MemoryRule(
        pool.gpu_memory_utilization or VLLM_UTILIZATION, flag="--gpu-memory-utilization"
    )


@dataclass(frozen=True)
class Launch:
    """How a server is started. A setting that is named nowhere has no flag in this engine."""

    command: str  # up to the model's name
    same_flags: tuple[str, ...] = ()  # settings that it spells as we do
    # What is not a flag and its value. A key is a setting, or a setting and one of its values.
    phrases: Mapping[Any, str] = field(default_factory=dict)
    since: Mapping[str, Release] = field(default_factory=dict)  # the first release with its flag
    # If it sizes its KV pool in a way of its own, the line states the size that was replayed, and
    # asks for a look at this figure in its log.
    logs_pool_as: str | None = None
    proxy: str | None = None  # what deals requests to a prefill pool and a decode pool
    amend: Callable[[Deployment, Settings], Settings] = lambda pool, stated: stated
    # What each node of a replica that spans nodes is told besides, given the first one's address.
    # None if one command starts them all.
    nodes: Callable[[Pool, str], Iterable[Settings]] | None = None
    write: Callable[[Deployment, list[str]], str] = lambda pool, words: shlex.join(words)
    remarks: Callable[[Deployment], Iterable[str]] = lambda pool: ()  # for its comment


@dataclass(frozen=True)
class Engine:
    name: str  # as --scheduler takes it
    label: str
    launch: Launch | Callable[[Pool], str]  # or the remark on a design that has no server

    # How it schedules.
    policy: Policy  # the simulator's
    unchunked_policy: Policy | None = None  # if it is another without chunked prefill
    balancer: Balancer = "fewest-requests"  # which data-parallel rank gets a request
    allocates_whole_prompt: bool = False  # when paged: on admission, not chunk by chunk
    reserves_for_max_tokens: bool = False  # even when paged
    waits_for_batch: bool = False  # for up to --batch-window-ms
    budget_covers_decodes: bool = True
    keeps_to_budget: bool = False  # no step ever has more tokens

    # How it sizes its KV pool, and what it asks of it.
    memory_rule: Callable[[Deployment], MemoryRule] = vllm_rule
    # How it divides so many bytes for a hybrid model, if not into one pool of blocks.
    own_pools: Callable[[Deployment, int], OwnPools | None] = lambda pool, size: None
    pool_holds_null_block: bool = True  # otherwise every block that it states can be used
    needs_room_for_longest: bool = True  # to start, the pool must hold --max-model-len
    needs_block_per_sequence: bool = False  # to start, with recurrent layers
    # With a cache in host memory: whether a request waits aside for its KV from there, or its
    # step computes each layer as that arrives, or its step waits for all of it.
    loading: Loading | None = None
    host_copies: Callable[[Pool], int] = lambda pool: pool.tp  # GPUs whose blocks are stored

    # What its predictions rest on.
    version: str | None = None  # whose rules, defaults and flags are followed unless one is given
    checked_against: str | None = None  # the release whose recorded steps it reproduces
    sorts_for_top_p: Callable[[Release], bool] = lambda release: False  # the whole vocabulary
    # Its limits may be unbounded, so they count towards memory only up to vLLM's largest defaults.
    most_profiled_tokens: int = 16_384
    most_profiled_seqs: int = 1024

    # Its defaults, where they are not those that the settings declare.
    defaults: Settings = field(default_factory=dict)
    # Those that were otherwise in another release.
    defaults_in: Callable[[Release, Settings], Settings] = lambda release, given: {}
    # Those that depend on the GPU, or on what else was given.
    defaults_for: Callable[[Settings], Settings] = lambda given: {}
    unchunked_budget_grows: bool = True  # by default, to the longest request allowed

    # Its own words. They are accepted as aliases, and written in launch lines.
    flags: Mapping[str, str] = field(default_factory=dict)  # a `--disable-` flag negates
    values: Mapping[str, str] = field(default_factory=dict)
    other_aliases: Mapping[str, str] = field(default_factory=dict)  # accepted, by setting
    own_words: Mapping[str, type] = field(default_factory=dict)  # that are no one setting
    # Replaces those, and names that mean more than one setting's value.
    interpret: Callable[[Settings], Settings] = lambda settings: settings

    # What it cannot do.
    disaggregates: bool = True  # takes over requests that another pool prefilled
    pipelines: bool = True
    shares_experts: bool = False  # among data-parallel ranks, or groups of a replica's GPUs
    reports_acceptance: str = ""  # where it does, in a sentence; empty if it does not speculate
    own_policies: tuple[str, ...] = ()  # values of --scheduling-policy that others lack
    conflicts: Callable[[Pool], Iterable[str]] = lambda pool: ()  # these are not replayed
    refusals: Callable[[Deployment], Iterable[str]] = lambda pool: ()  # why it would not start
    caveats: Callable[[Deployment], Iterable[str]] = lambda pool: ()  # every result repeats them

    @property
    def whole_batches(self) -> bool:
        """Whether a batch runs until its last request ends, with none joining."""
        return self.policy == "whole-batch"

    @property
    def speculates(self) -> bool:
        return bool(self.reports_acceptance)

    @property
    def own_memory_rule(self) -> bool:
        """Otherwise it is vLLM's, or vLLM's stands in."""
        return self.memory_rule is not vllm_rule

    @property
    def has_server(self) -> bool:
        return isinstance(self.launch, Launch)

    def release(self, version: str | None) -> Release:
        """That of --engine-version, or else the one that is followed."""
        return release_of(version or self.version or "") or (0, 0)

    def dated_defaults(self, given: Settings) -> Settings:
        release = self.release(given.get("engine_version"))
        return {**self.defaults, **self.defaults_in(release, given)}

    def step_tokens(self, pool: Deployment) -> int:
        """The budget to start it with. Ranks that only decode need no buffers for prompts."""
        budget = pool.max_num_batched_tokens
        needs_prompts = self.keeps_to_budget and not pool.enable_chunked_prefill
        if pool.role != "decode" or pool.split.dp == 1 or needs_prompts:
            return budget
        return min(budget, pool.max_num_seqs * (1 + pool.num_speculative_tokens))

    def policy_of(self, pool: Pool) -> Policy:
        if self.unchunked_policy and not pool.enable_chunked_prefill:
            return self.unchunked_policy
        return self.policy
