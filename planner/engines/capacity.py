"""How much a replica can hold, and whether its engine would start at all."""

from bisect import bisect_right
from dataclasses import dataclass

from planner.catalog.memory import kv_memory, window_saving
from planner.deployment import Deployment

# Memory follows vLLM's start-up. Other schedulers' limits count only up to the largest that vLLM
# sets by default, since theirs may be unbounded.
MOST_PROFILED_TOKENS, MOST_PROFILED_SEQS = 16_384, 1024


@dataclass(frozen=True)
class Capacity:
    blocks: int | None  # per replica, the null block included; None if memory is unlimited
    tokens: int | None  # as vLLM logs it
    longest: int | None  # the longest request that fits alone
    refusals: tuple[str, ...]  # why the engine would not start


def capacity(deployment: Deployment) -> Capacity:
    blocks = _kv_blocks(deployment)
    tokens = None if blocks is None else blocks * deployment.block_size
    length, budget = deployment.length_limit, deployment.max_num_batched_tokens
    refusals, vllm = [], deployment.scheduler == "vllm"
    longest = tokens and _longest(deployment, tokens)
    if longest is not None and length and longest < length:
        refusals.append(f"its KV cache holds {longest:,} tokens, under --max-model-len {length:,}")
    if vllm and length and budget < length and not deployment.enable_chunked_prefill:
        refusals.append(
            f"without chunked prefill --max-num-batched-tokens must reach {length:,}, the longest "
            "request allowed"
        )
    if vllm and budget < deployment.max_num_seqs:
        refusals.append("--max-num-batched-tokens is under --max-num-seqs")
    if deployment.model and length and length > deployment.model.max_positions:
        positions = deployment.model.max_positions
        refusals.append(f"--max-model-len is over the model's {positions:,} positions")
    if pool := deployment.prefill_pool:
        others = [why for why in capacity(pool).refusals if why not in refusals]
        refusals += [f"in the prefill pool {why}" for why in others]
    return Capacity(blocks, tokens, longest, tuple(refusals))


def _longest(deployment: Deployment, tokens: int) -> int:
    """Sliding-window layers hold only their window and the chunk being computed."""
    model = deployment.model
    if not (model and model.window) or deployment.num_gpu_blocks_override:
        return tokens
    kept = model.window.tokens + deployment.max_num_batched_tokens

    def needs(length: int) -> float:
        return length / window_saving(model, deployment.tp, length, kept)

    return bisect_right(range(1, max(tokens, model.max_positions) + 1), float(tokens), key=needs)


def _kv_blocks(deployment: Deployment) -> int | None:
    if deployment.num_gpu_blocks_override:
        return deployment.num_gpu_blocks_override
    if deployment.kv_cache_tokens:
        return deployment.kv_cache_tokens // deployment.block_size
    if not (deployment.model and deployment.gpu):
        return None
    tokens, seqs = deployment.max_num_batched_tokens, deployment.max_num_seqs
    if deployment.scheduler != "vllm":
        tokens, seqs = min(tokens, MOST_PROFILED_TOKENS), min(seqs, MOST_PROFILED_SEQS)
    memory = kv_memory(
        deployment.model,
        deployment.gpu,
        deployment.tp,
        gpu_memory_utilization=deployment.gpu_memory_utilization,
        max_num_batched_tokens=tokens,
        max_num_seqs=seqs,
        expert_parallel=deployment.enable_expert_parallel,
    )
    return memory.tokens // deployment.block_size
