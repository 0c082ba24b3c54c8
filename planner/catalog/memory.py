"""How vLLM divides a GPU's memory, and how many tokens of KV cache are left."""

from collections.abc import Callable
from dataclasses import dataclass

from planner.catalog import shard
from planner.catalog.cache import cache_layout
from planner.catalog.gpus import Gpu
from planner.catalog.model import Model
from planner.catalog.precision import Precision
from planner.catalog.split import Split
from planner.catalog.sublayer import Scratch, Shard
from planner.errors import InputError, check_range

GIB = 2**30

# Memory outside PyTorch, from vLLM 0.19 start-up logs on H100.
_CUDA_GIB = 0.25
_NCCL_GIB = 1.85
_CUBLAS_BYTES = 32 * 2**20
_MOST_SUGGESTED_STAGES = 8
_ANY_BLOCK_SIZE = 16  # what a token takes does not depend on it
_TOP_K_ROWS = 132  # the top-k kernel keeps a row of logits for each streaming multiprocessor


@dataclass(frozen=True)
class KvMemory:
    """One GPU's memory, in the pipeline stage that has room for the fewest blocks."""

    weights_gib: float
    activation_gib: float
    other_gib: float
    kv_gib: float
    tokens: int  # of which every GPU of the replica caches its share
    kv_bytes: int  # the pool on the GPU whose blocks are largest: blocks are this over their size


def weights_gib(model: Model, split: Split) -> float:
    """What loading the model takes on the fullest GPU."""
    rank, stages = Shard.of(model.hidden, split), shard.stages(model, split.pp)
    return max(_stage_weights(model, rank, stage) for stage in stages) / GIB


def _stage_weights(model: Model, rank: Shard, stage: range) -> float:
    halves = shard.sublayers(model, stage)
    total = sum(count * half.weight_bytes(rank) for half, count in halves.items())
    # The embeddings go with the first layer, and the output head with the last.
    tables = len([layer for layer in (0, model.layers - 1) if layer in stage])
    if model.tied_embeddings:
        tables = min(tables, 1)
    total += tables * shard.head(model, rank.tp).weight_bytes
    rope_table = model.max_positions * max(half.rotary_dim() for half in halves)
    return total + 2 * rope_table + 2 * model.vision_params / rank.tp


def _stage_activations(model: Model, rank: Shard, stage: range, tokens: int, seqs: int) -> int:
    """The peak of vLLM's profiling run: a full batch through the layers, then the sampler."""
    seqs, sampler = min(seqs, tokens), 0
    if model.layers - 1 in stage:
        # On every GPU: 16-bit logits, then logits, probabilities and random noise in 32 bits.
        sampler = model.vocab * (14 * seqs + 4 * min(seqs, _TOP_K_ROWS))
        sampler += 2 * model.hidden * (tokens + seqs)
    needs = [half.scratch(rank, tokens) for half in shard.sublayers(model, stage)]
    most = Scratch(*map(max, zip(*needs, strict=True)))
    copies = 2 * tokens * 6 * model.hidden  # of the hidden state, as the logs imply
    layer = copies + most.projections + most.attention + most.experts
    return max(sampler, layer) + most.kept + _CUBLAS_BYTES


def kv_bytes_per_token(model: Model, tp: int, pp: int = 1) -> int:
    """KV bytes on the fullest GPU, counting windowed layers in full, as vLLM 0.19's log does."""
    return cache_layout(model, tp, _ANY_BLOCK_SIZE, pp).token_bytes


def kv_memory(
    model: Model,
    gpu: Gpu,
    split: Split,
    *,
    gpu_memory_utilization: float,
    max_num_batched_tokens: int,
    max_num_seqs: int,
) -> KvMemory:
    """Divide memory as vLLM does at start-up, and refuse a model that leaves no KV cache."""
    shard.check_split(model, split)
    tp, pp, expert_parallel = split.tp, split.pp, split.ep > 1
    check_range("--gpu-memory-utilization", gpu_memory_utilization, 0, 1)
    check_range("--max-num-batched-tokens", max_num_batched_tokens, 1, 2**31)
    check_range("--max-num-seqs", max_num_seqs, 1, 2**31)
    budget = gpu.memory_gib * gpu_memory_utilization
    limits = max_num_batched_tokens, max_num_seqs

    def divide(model: Model, tp: int, pp: int) -> KvMemory:
        rank = Shard(
            model.hidden, tp, split.dp, max(1, split.ep * tp // split.tp) if expert_parallel else 1
        )
        layout, other = cache_layout(model, tp, _ANY_BLOCK_SIZE, pp), _CUDA_GIB
        if tp * split.dp > 1:
            other += _NCCL_GIB
        found = []
        for stage, size in zip(shard.stages(model, pp), layout.stage_block_bytes, strict=True):
            weights = _stage_weights(model, rank, stage) / GIB
            activation = _stage_activations(model, rank, stage, *limits) / GIB
            left = budget - weights - activation - other
            pool = int(left * GIB) * layout.block_bytes // max(1, size)  # some cache nothing
            tokens = pool // layout.token_bytes
            found.append(KvMemory(weights, activation, other, left, tokens, pool))
        return min(found, key=lambda memory: memory.kv_bytes)

    memory = divide(model, tp, pp)
    if memory.tokens > 0:
        return memory
    remedies = _what_fits(model, shard.valid_tps(model, expert_parallel), tp, pp, divide)
    if memory.weights_gib + memory.other_gib < budget:
        remedies.append("a lower --max-num-seqs and --max-num-batched-tokens")
    if budget - memory.kv_gib < 0.95 * gpu.memory_gib:
        remedies.append("a higher --gpu-memory-utilization")
    layout = f"TP {tp} in {pp} stages" if pp > 1 else f"TP {tp}"
    raise InputError(
        f"{model.name} does not fit on {gpu.label} at {layout}: each GPU needs "
        f"{memory.weights_gib:,.1f} GiB for weights and "
        f"{memory.activation_gib + memory.other_gib:,.1f} GiB to work in, and may use "
        f"{budget:,.1f} GiB. Try {', or '.join(remedies) or 'a GPU with more memory'}."
    )


def _what_fits(
    model: Model, tps: list[int], tp: int, pp: int, divide: Callable[[Model, int, int], KvMemory]
) -> list[str]:
    """The smallest TP that leaves room for a 4k-token request, at each precision that helps.

    Where no TP is enough for the model as it is, also the fewest pipeline stages that are.
    """

    def fits(model: Model, tp: int, pp: int) -> bool:
        return divide(model, tp, pp).tokens >= 4096

    choices = {"": model}
    if model.quantization == "none":
        choices[" with --quantization fp8"] = model.quantized(Precision("fp8"))
    if model.quantization in ("none", "fp8", "int8"):
        choices[" with 4-bit weights"] = model.quantized(Precision("int4"), model.unquantized)
    found: dict[int, str] = {}
    for label, choice in choices.items():
        if fitting := [n for n in tps if n >= tp and fits(choice, n, pp)]:
            found.setdefault(fitting[0], f"TP {fitting[0]}{label}")
    remedies, widest = list(found.values()), max(tp, *tps)
    if not fits(model, widest, pp):
        deeper = range(pp + 1, min(_MOST_SUGGESTED_STAGES, model.layers) + 1)
        if stages := next((n for n in deeper if fits(model, widest, n)), None):
            remedies.append(f"TP {widest} with --pipeline-parallel-size {stages}")
    return remedies
