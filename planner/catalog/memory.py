"""What a model takes of a GPU's memory, and how many tokens of KV cache are left."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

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
NCCL_GIB = 1.85
_CUBLAS_BYTES = 32 * 2**20
_SUGGESTED_STAGES = range(2, 9)
_SUGGESTED_RANKS = (2, 4, 8, 16, 32, 64)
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


def with_drafter(model: Model, drafter: Model | None) -> Model:
    """The drafter's layer as the model's last: it has weights, scratch and a cache like any."""
    if not drafter:
        return model
    added = (replace(group, layers=(model.layers,)) for group in drafter.groups)
    return replace(model, groups=(*model.groups, *added))


def weights_gib(model: Model, split: Split, drafter: Model | None = None) -> float:
    """What loading the model takes on the fullest GPU."""
    rank, model = Shard.of(model.hidden, split), with_drafter(model, drafter)
    stages = shard.stages(model, split.pp)
    return max(_stage_weights(model, rank, stage, drafter) for stage in stages) / GIB


def _stage_weights(model: Model, rank: Shard, stage: range, drafter: Model | None) -> float:
    halves = shard.sublayers(model, stage)
    total = sum(count * half.weight_bytes(rank) for half, count in halves.items())
    # The embeddings go with the first layer, and the output head with the last.
    tables = len([layer for layer in (0, model.layers - 1) if layer in stage])
    if model.tied_embeddings:
        tables = min(tables, 1)
    total += tables * shard.head(model, rank.tp).weight_bytes
    if drafter and drafter.vocab != model.vocab and model.layers - 1 in stage:
        total += shard.head(drafter, rank.tp).weight_bytes  # otherwise it shares the model's
    rope_table = model.max_positions * max(half.rotary_dim() for half in halves)
    return total + 2 * rope_table + 2 * model.vision_params / rank.tp


def _stage_activations(model: Model, rank: Shard, stage: range, tokens: int, seqs: int) -> int:
    """The peak of vLLM's profiling run: a full batch through the layers, then the sampler."""
    seqs, sampler = min(seqs, tokens), 0
    if model.layers - 1 in stage:
        # On every GPU: 16-bit logits, then logits, probabilities and random noise in 32 bits.
        sampler = model.vocab * (14 * seqs + 4 * min(seqs, _TOP_K_ROWS))
        sampler += 2 * model.hidden * (tokens + seqs)
    # Whole experts get their share of all the ranks' tokens, and sliced ones get every token.
    routed = tokens * max(1, rank.dp // rank.ep)
    needs = [
        half.scratch(rank, routed if half.PART == "experts" else tokens)
        for half in shard.sublayers(model, stage)
    ]
    most = Scratch(*map(max, zip(*needs, strict=True)))
    # Buffers for every rank's hidden states, on their way to the experts and back.
    exchanged = 2 * 2 * tokens * rank.dp * model.hidden if rank.dp > 1 else 0
    copies = 2 * tokens * 6 * model.hidden  # of the hidden state, as the logs imply
    layer = copies + most.projections + most.attention + most.experts
    return max(sampler, layer) + most.kept + exchanged + _CUBLAS_BYTES


def kv_bytes_per_token(model: Model, tp: int) -> int:
    """KV bytes on the fullest GPU, counting windowed layers in full, as vLLM 0.19's log does."""
    return cache_layout(model, tp, _ANY_BLOCK_SIZE).token_bytes


def kv_memory(
    model: Model,
    gpu: Gpu,
    split: Split,
    *,
    gpu_memory_utilization: float,
    max_num_batched_tokens: int,
    max_num_seqs: int,
    drafter: Model | None = None,
    held_back: Callable[[Split, float], float] = lambda split, profiled: profiled,
    flag: str = "--gpu-memory-utilization",
) -> KvMemory:
    """Divide memory as vLLM does at start-up, and refuse a model that leaves no KV cache.

    Another engine says what it holds back, given the GiB that a profiling step takes beside the
    weights, and which `flag` of its own leaves more.
    """
    shard.check_split(model, split)
    check_range("--gpu-memory-utilization", gpu_memory_utilization, 0, 1)
    check_range("--max-num-batched-tokens", max_num_batched_tokens, 1, 2**31)
    check_range("--max-num-seqs", max_num_seqs, 1, 2**31)
    budget = gpu.memory_gib * gpu_memory_utilization
    limits = max_num_batched_tokens, max_num_seqs

    def divide(model: Model, split: Split) -> KvMemory:
        rank, model = Shard.of(model.hidden, split), with_drafter(model, drafter)
        layout = cache_layout(model, split.tp, _ANY_BLOCK_SIZE, split.pp)
        outside = _CUDA_GIB + (NCCL_GIB if split.expert_gpus > 1 else 0)
        stages, found = shard.stages(model, split.pp), []
        for stage, size in zip(stages, layout.stage_block_bytes, strict=True):
            weights = _stage_weights(model, rank, stage, drafter) / GIB
            activation = _stage_activations(model, rank, stage, *limits) / GIB
            working = held_back(split, activation + outside)
            left = budget - weights - working
            pool = int(left * GIB) * layout.block_bytes // max(1, size)  # some cache nothing
            tokens = pool // layout.token_bytes
            found.append(KvMemory(weights, activation, working - activation, left, tokens, pool))
        return min(found, key=lambda memory: memory.kv_bytes)

    memory = divide(model, split)
    if memory.tokens > 0:
        return memory
    remedies = _what_fits(model, gpu, split, divide)
    working = memory.activation_gib + memory.other_gib
    if memory.weights_gib + held_back(split, memory.other_gib) < budget:
        remedies.append("a lower --max-num-seqs and --max-num-batched-tokens")
    profiled = min(working, memory.activation_gib + _CUDA_GIB + NCCL_GIB)
    if flag and memory.weights_gib + profiled < 0.95 * gpu.memory_gib:
        remedies.append(f"a higher {flag}")
    ranks = f" and DP {split.dp}" if split.dp > 1 else ""
    stages = f" in {split.pp} stages" if split.pp > 1 else ""
    raise InputError(
        f"{model.name} does not fit on {gpu.label} at TP {split.tp}{ranks}{stages}: each GPU needs "
        f"{memory.weights_gib:,.1f} GiB for weights and {working:,.1f} GiB to work in, and may use "
        f"{budget:,.1f} GiB. Try {', or '.join(remedies) or 'a GPU with more memory'}."
    )


def _what_fits(
    model: Model, gpu: Gpu, split: Split, divide: Callable[[Model, Split], KvMemory]
) -> list[str]:
    """The smallest TP that leaves room for a 4k-token request, at each precision that helps.

    Where no TP is enough for the model as it is, also the fewest stages and ranks that are.
    """

    def first(model: Model, splits: Iterable[Split]) -> Split | None:
        valid = (each for each in splits if not shard.split_problem(model, each))
        return next((each for each in valid if divide(model, each).tokens >= 4096), None)

    def nodes(split: Split) -> str:
        count = -(-split.gpus // gpu.gpus_per_node)
        return f" on {count} nodes" if count > 1 else ""

    def at(tp: int) -> Split:
        return replace(split, tp=tp, ep=tp * split.dp if split.ep > 1 else 1)

    choices = {"": model}
    if model.quantization == "none":
        choices[" with --quantization fp8"] = model.quantized(Precision("fp8"))
    if model.quantization in ("none", "fp8", "int8"):
        choices[" with 4-bit weights"] = model.quantized(Precision("int4"), model.unquantized)
    tps = [split.tp, *(tp for tp in shard.valid_tps(model, split.ep > 1) if tp > split.tp)]
    found: dict[int, str] = {}
    for label, choice in choices.items():
        if wider := first(choice, map(at, tps)):
            found.setdefault(wider.tp, f"TP {wider.tp}{label}{nodes(wider)}")
    remedies, widest = list(found.values()), at(tps[-1])
    fits_by_tp = first(model, [widest])
    deeper = (replace(widest, pp=n) for n in _SUGGESTED_STAGES if split.pp < n <= model.layers)
    if not fits_by_tp and (piped := first(model, deeper)):
        remedies.append(f"TP {piped.tp} with --pipeline-parallel-size {piped.pp}{nodes(piped)}")
    ranks = (Split(1, dp, dp) for dp in _SUGGESTED_RANKS)
    if model.experts and (split.dp > 1 or not fits_by_tp) and (spread := first(model, ranks)):
        remedies.append(
            f"TP 1 with --data-parallel-size {spread.dp} --enable-expert-parallel{nodes(spread)}"
        )
    return remedies
