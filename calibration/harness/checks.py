"""Each fast path must match a plain one on the device before it is used."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from calibration.harness import attention, ops, timing
from calibration.harness.batch import PackedBatch, packed
from calibration.harness.device import Device
from calibration.harness.model import Builder, Linear, Transformer
from calibration.harness.shapes import BatchShape, Requests
from planner.catalog.mlps import DenseMlp
from planner.catalog.ops import Gemm
from planner.catalog.precision import Precision
from planner.cost.work import LARGEST_GRAPH, padded
from planner.errors import InputError

TOLERANCE = 0.03  # 16-bit rounding gives under 0.01; a wrong mask or index gives about 1

# The kernel takes another route for each: mixed lengths, one long decode, and many short ones.
ATTENTION_SHAPES = (
    BatchShape(
        (
            *(Requests(1, 1, context) for context in (1, 300, 37)),
            *(Requests(1, *chunk) for chunk in ((5, 0), (130, 200), (2, 3))),
        )
    ),
    BatchShape((Requests(1, 1, 2100),)),
    BatchShape((Requests(70, 1, 9),)),
)


@dataclass(frozen=True)
class Check:
    name: str
    used: str
    error: float | None = None  # the worst token's, relative, of the path used
    fallback: str | None = None  # a sentence on which fast path failed, and why

    def __str__(self) -> str:
        error = "" if self.error is None else f", within {self.error:.1e} of the reference"
        return f"{self.name.capitalize()}: {self.used}{error}."


def choose_kernels(build: Builder, device: Device, tokens: int) -> list[Check]:
    """Put into `build.kernels` every fast path that passes. `tokens` is the largest batch."""
    kernels, model = build.kernels, build.layout.model
    check = Check("attention", "SDPA by request")
    if device.cuda:
        check = _tried(check, "FlashAttention 2", _attention_error(build, attention.flash))
    if device.cuda and not check.fallback:
        kernels.attend = attention.flash
    else:  # only now, so that a fault in a fallback that is not needed cannot stop the run
        plain = _required(check.name, check.used, _attention_error(build, kernels.attend))
        check = replace(plain, fallback=check.fallback)
    checks = [check]
    if model.quantization == "fp8":
        checks.append(_required("fp8", "scaled_mm", lambda: _fp8_error(build)))
    checks.append(Check("element-wise", "unfused operations"))
    if device.cuda:

        def fuse() -> float:
            kernels.elementwise = kernels.elementwise.fused()
            return _elementwise_error(build, tokens)

        checks[-1] = _tried(checks[-1], "torch.compile", fuse)
        if checks[-1].fallback:
            kernels.elementwise = ops.Elementwise()
    if model.experts:
        loop = Check("experts", "a loop over experts")
        checks.append(_tried(loop, "grouped_mm", lambda: _experts_error(build)))
        if not checks[-1].fallback:
            kernels.grouped = ops.grouped_mm
    return checks


def choose_clock(model: Transformer, device: Device) -> tuple[timing.Clock, Check]:
    if not device.cuda:
        return device.clock, Check("timing", "the wall clock")
    eager = Check("timing", "CUDA events around eager launches")
    check = _tried(eager, "CUDA graphs", lambda: _replay_error(model))
    return device.clock if check.fallback else timing.graph_clock, check


def _attempt(error_of: Callable[[], float]) -> tuple[float | None, str | None]:
    """The error, or why there is no passing one."""
    try:
        error = error_of()
    except Exception as failure:  # compilers and kernels raise all kinds
        return None, f"{type(failure).__name__}: {first_line(failure)}"
    return (error, None) if error <= TOLERANCE else (None, f"off by {error:.0%}")


def _tried(plain: Check, fast: str, error_of: Callable[[], float]) -> Check:
    error, problem = _attempt(error_of)
    if not problem:
        return Check(plain.name, fast, error)
    sentence = f"{fast} failed its self-check ({problem}), so the steps used {plain.used}"
    return replace(plain, fallback=f"{sentence}, and are slower than an engine's.")


def _required(name: str, used: str, error_of: Callable[[], float]) -> Check:
    error, problem = _attempt(error_of)
    if problem:
        raise InputError(
            f"The {name} self-check failed ({problem}), and there is nothing to fall back on. "
            "Check that this device and this build of PyTorch support it."
        )
    return Check(name, used, error)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200].rstrip(".")


def _error(got: Tensor, wanted: Tensor) -> float:
    got, wanted = got.float().flatten(1), wanted.float().flatten(1)
    errors = (got - wanted).norm(dim=1) / wanted.norm(dim=1)
    return float(errors.nan_to_num(torch.inf, posinf=torch.inf).max())


def _attention_error(build: Builder, attend: attention.Attend) -> Callable[[], float]:
    def worst() -> float:
        errors = []
        for op in dict.fromkeys(kind.attention for kind in build.layout.layers):
            for shape in ATTENTION_SHAPES:
                slots = shape.kv_tokens() + shape.tokens
                pool = build.random(slots + 100, 2, op.kv_heads, op.head_dim)
                q = build.random(shape.tokens, op.heads, op.head_dim)
                batch = PackedBatch(packed(shape), shape.tokens, [op.window], build.device)
                for segment in batch.segments[op.window]:
                    inputs = q[segment.rows], pool, segment
                    errors.append(_error(attend(*inputs), attention.reference(*inputs)))
        return max(errors)

    return worst


def _elementwise_error(build: Builder, most_tokens: int) -> float:
    model, errors = build.layout.model, []
    kind = next(iter(build.layout.layers))
    op, gated = kind.attention, kind.mlp.gated
    width = DenseMlp(kind.mlp.intermediate, gated).up_width(build.layout.shard)
    # The largest batch goes first, since kernels are tuned for the size they first meet.
    for tokens in (most_tokens, 3, 1):
        x, residual = (build.random(tokens, model.hidden) for _ in range(2))
        qkv = build.random(tokens, op.heads + 2 * op.kv_heads, op.head_dim)
        cases: dict[str, tuple[object, ...]] = {
            "add_norm": (x, residual, build.norm()),
            "rope": (qkv, build.random(tokens, op.head_dim), op.heads),
            "activate": (build.random(tokens, width), gated),
        }
        if model.quantization == "fp8":
            cases["to_fp8"] = (x,)
        if moe := model.experts:
            rows = torch.randperm(tokens * moe.top_k, device=build.device).view(tokens, -1)
            outputs = build.random(rows.numel(), model.hidden)
            cases["combine"] = (outputs, rows, build.random(tokens, moe.top_k))
        for name, arguments in cases.items():
            got = getattr(build.kernels.elementwise, name)(*arguments)
            wanted = getattr(ops, name)(*arguments)
            pairs = zip(got, wanted, strict=True) if isinstance(got, tuple) else [(got, wanted)]
            errors += [_error(*pair) for pair in pairs]
    return max(errors)


def _experts_error(build: Builder) -> float:
    model = build.layout.model
    assert model.experts
    ends = torch.tensor([0, 1, 1, 40, 173], dtype=torch.int32, device=build.device)
    width, errors = model.experts.intermediate // build.layout.tp, []
    for n, k in ((width, model.hidden), (model.hidden, width)):
        inputs = build.random(173, k), build.matrix(len(ends), n, k), ends
        errors.append(_error(ops.grouped_mm(*inputs), ops.expert_loop(*inputs)))
    return max(errors)


def _fp8_error(build: Builder) -> float:
    hidden = build.layout.model.hidden
    layer = Linear(build, Gemm("check", hidden, hidden, Precision("fp8")))
    x = build.random(5, hidden)
    wanted = ops.to_fp8(x).float() @ layer.weight.float().T * hidden**-0.5
    return _error(layer(x), wanted)


def _replay_error(model: Transformer) -> float:
    """A replay on new tokens must give the logits of an eager step on them."""
    shape = BatchShape((Requests(2, 1, 5), Requests(1, 7, 3)))
    batch = model.batch(packed(shape), padded(shape.tokens, LARGEST_GRAPH))
    ids = torch.randint(len(model.head), (batch.rows,), device=model.build.device)
    logits = torch.empty_like(model.logits(ids, batch))

    def job() -> None:
        model.sample(logits.copy_(model.logits(ids, batch)))

    # A capture that fails midway can spoil the process, so first look for waits on the host.
    torch.cuda.set_sync_debug_mode("error")
    try:
        job()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with timing.graph_clock(job) as stopwatch:
        ids.random_(len(model.head))
        stopwatch(1)
    return _error(logits, model.logits(ids, batch))
