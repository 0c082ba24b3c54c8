"""What one GPU holds under tensor parallelism (TP) and pipeline parallelism."""

from collections import Counter
from collections.abc import ItemsView
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import TypeVar

from planner.catalog.model import Model
from planner.catalog.ops import AttentionOp, Gemm, MoeOp, Op, SparseAttentionOp, round_up
from planner.catalog.sparse import CompressedAttention
from planner.catalog.split import Split
from planner.catalog.sublayer import Shard, Sublayer, uneven
from planner.errors import InputError

TP_CHOICES = (1, 2, 4, 8)
_VOCAB_MULTIPLE = 64

AnyOp = TypeVar("AnyOp", bound=Op)


@lru_cache(maxsize=1024)
def sublayers(model: Model, stage: range | None = None) -> Counter[Sublayer]:
    """Each mixer and MLP, with the number of layers that have it in the model or in one stage."""
    found: Counter[Sublayer] = Counter()
    for group in model.groups:
        count = group.count if stage is None else len([i for i in group.layers if i in stage])
        found += Counter(dict.fromkeys(group.sublayers, count))
    return found


def ops(model: Model, kind: type[AnyOp], split: Split) -> Counter[AnyOp]:
    """The layers' operations of one kind on one GPU, and how often a step runs each."""
    return Counter({op: count for op, count in _ops(model, split) if isinstance(op, kind)})


@lru_cache(maxsize=1024)
def _ops(model: Model, split: Split) -> ItemsView[Op, int]:
    found: Counter[Op] = Counter()
    for half, count in sublayers(model).items():
        for op in half.all_ops(Shard.of(model.hidden, split)):
            found[op] += count
    return found.items()


def work_window(model: Model) -> int:
    """The context beyond which windowed and sparse attention read no more; 0 without either."""
    windows = [op.window for op in ops(model, AttentionOp, Split())]
    sparse = ops(model, SparseAttentionOp, Split())
    return max((*windows, *(max(op.top_k * op.ratio, op.window) for op in sparse)), default=0)


def head(model: Model, tp: int) -> Gemm:
    return Gemm("head", round_up(model.vocab, _VOCAB_MULTIPLE) // tp, model.hidden)


def stages(model: Model, pp: int) -> list[range]:
    """Each stage's layers. vLLM gives spare ones to the last stage but one, and those before it."""
    if not 1 <= pp <= model.layers:
        raise InputError(
            f"{model.name} has {model.layers} layers, so it cannot fill {pp} pipeline stages. "
            f"Give a --pipeline-parallel-size from 1 to {model.layers}."
        )
    each, spare = divmod(model.layers, pp)
    sizes = [each] * (pp - spare - 1) + [each + 1] * spare + [each]
    return [range(start, end) for start, end in pairwise(accumulate(sizes, initial=0))]


def check_split(model: Model, split: Split) -> None:
    """Refuse a layout that does not divide the model."""
    if problem := split_problem(model, split):
        working = ", ".join(map(str, valid_tps(model, split.ep > 1)))
        ranks = f" and DP {split.dp}" if split.dp > 1 else ""
        raise InputError(
            f"{model.name} cannot run at TP {split.tp}{ranks}: {problem}. Valid TP: {working}."
        )


def valid_tps(model: Model, expert_parallel: bool = False) -> list[int]:
    splits = (Split(tp, ep=tp if expert_parallel else 1) for tp in TP_CHOICES)
    return [split.tp for split in splits if not split_problem(model, split)]


@lru_cache(maxsize=1024)
def split_problem(model: Model, split: Split) -> str | None:
    if (tp := split.tp) < 1:
        return "TP must be at least 1"
    if layer := _cut_shared_cache(model, split.pp):
        return f"a pipeline stage would start at layer {layer}, which reads an earlier one's cache"
    if split.expert_gpus == 1:
        return None
    shard = Shard.of(model.hidden, split)
    halves = [half for group in model.groups for half in group.sublayers]
    problems = [half.tp_problem(shard) for half in halves]
    problems.append(uneven(head(model, 1).n, "padded vocabulary entries", tp))
    problems += [_cut_scale_group(op) for half in halves for op in half.ops(shard)]
    return next(filter(None, problems), None)


def _cut_shared_cache(model: Model, pp: int) -> int | None:
    borrowing = {
        layer
        for group in model.groups
        if isinstance(group.mixer, CompressedAttention) and group.mixer.shares_cache
        for layer in group.layers
    }
    starts = {stage.start for stage in stages(model, pp)} if borrowing else set()
    return min(borrowing & starts, default=None)


def _cut_scale_group(op: Op) -> str | None:
    """Matrices split along their input must keep each quantization group on one GPU."""
    if isinstance(op, Gemm) and op.row_parallel:
        name, features, group = op.name, op.k, op.precision.scale_group
    # vLLM pads experts in the other formats, and can subdivide int4 groups as far as 32.
    elif isinstance(op, MoeOp) and op.precision.quantization == "int4" and op.ep == 1:
        name, features, group = "expert", op.intermediate, min(32, op.precision.scale_group)
    else:
        return None
    if not group or features % group == 0:
        return None
    return (
        f"each GPU's {features:,} inputs of the {name} projection "
        f"are not whole quantization groups of {group}"
    )
