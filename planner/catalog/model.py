"""The architecture of a model, as far as it decides memory and step time."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Self

from planner.catalog.mixers import Mixer
from planner.catalog.mlps import Experts, FeedForward
from planner.catalog.precision import SIXTEEN_BIT, KvCacheDtype, Precision, Quantization
from planner.catalog.sublayer import Sublayer

__all__ = ["KvCacheDtype", "LayerGroup", "Model", "Nominal", "Quantization", "grouped"]

Halves = tuple[Mixer | None, FeedForward | None]


@dataclass(frozen=True)
class LayerGroup:
    """Layers that are alike. Some models' layers have only one of the two halves."""

    layers: tuple[int, ...]  # their places in the model, from 0
    mixer: Mixer | None
    mlp: FeedForward | None

    @property
    def count(self) -> int:
        return len(self.layers)

    @property
    def sublayers(self) -> list[Sublayer]:
        return [half for half in (self.mixer, self.mlp) if half]

    def quantized(self, precision_of: Callable[[Sublayer, str], Precision]) -> Halves:
        return (
            self.mixer.quantized(precision_of) if self.mixer else None,
            self.mlp.quantized(precision_of) if self.mlp else None,
        )


def grouped(layers: Iterable[Halves]) -> tuple[LayerGroup, ...]:
    """From each layer's two halves, first layer first."""
    places = defaultdict(list)
    for place, halves in enumerate(layers):
        places[halves].append(place)
    return tuple(LayerGroup(tuple(found), *halves) for halves, found in places.items())


@dataclass(frozen=True)
class Nominal:
    """Sizes that a config states even if no layer has them. They only identify the model."""

    heads: int = 0
    kv_heads: int = 0
    head_dim: int = 0
    intermediate: int = 0


@dataclass(frozen=True)
class Model:
    name: str
    groups: tuple[LayerGroup, ...]
    hidden: int
    vocab: int
    max_positions: int
    nominal: Nominal = Nominal()
    tied_embeddings: bool = False
    quantization: Quantization = "none"  # the checkpoint's narrowest; each part has its own
    kv_cache_dtype: KvCacheDtype = "auto"
    source: str = ""  # what `vllm serve` is given: a Hugging Face id or a folder
    approximations: tuple[str, ...] = ()  # sentences that every result repeats
    vision_params: int = 0  # an image encoder's 16-bit weights, idle under text traffic
    top_p: bool = True  # its generation config has vLLM sample with top-p
    mtp: LayerGroup | None = None  # multi-token prediction layers, loaded only to draft tokens

    @property
    def mtp_layers(self) -> int:
        return self.mtp.count if self.mtp else 0

    def __hash__(self) -> int:
        """Of a few fields, as models are the keys of caches that a search asks very often."""
        return hash((self.name, self.hidden, self.vocab, self.quantization, self.kv_cache_dtype))

    @property
    def layers(self) -> int:
        return sum(group.count for group in self.groups)

    @property
    def sublayers(self) -> int:
        return sum(group.count * len(group.sublayers) for group in self.groups)

    @property
    def parts(self) -> list[Sublayer]:
        """Whatever has a precision of its own."""
        return [part for group in self.groups for half in group.sublayers for part in half.parts()]

    @property
    def experts(self) -> Experts | None:
        return next((g.mlp for g in self.groups if isinstance(g.mlp, Experts)), None)

    @property
    def moe_layers(self) -> int:
        return sum(group.count for group in self.groups if isinstance(group.mlp, Experts))

    @property
    def unquantized(self) -> set[str]:
        """The parts that a quantized checkpoint leaves at 16 bits in half their layers or more."""
        if self.quantization == "none":
            return set()
        left: dict[str, list[bool]] = defaultdict(list)
        for group in self.groups:
            for part in (part for half in group.sublayers for part in half.parts()):
                left[part.PART] += [part.precision.quantization == "none"] * group.count
        return {part for part, layers in left.items() if fmean(layers) >= 0.5}

    def quantized(self, precision: Precision, unquantized: Collection[str] = ()) -> Self:
        """With one precision in every part that is not named."""

        def precision_of(part: Sublayer, _matrix: str) -> Precision:
            return SIXTEEN_BIT if part.PART in unquantized else precision

        groups = tuple(LayerGroup(g.layers, *g.quantized(precision_of)) for g in self.groups)
        mtp = LayerGroup(self.mtp.layers, *self.mtp.quantized(precision_of)) if self.mtp else None
        return replace(self, groups=groups, mtp=mtp, quantization=precision.quantization)

    def with_precisions(self, precision_of: Callable[[int, Sublayer, str], Precision]) -> Self:
        """By layer, part and matrix. Embeddings, routers and the output head stay at 16 bits."""
        layers = {
            layer: group.quantized(partial(precision_of, layer))
            for group in self.groups
            for layer in group.layers
        }
        if mtp := self.mtp:
            mtp = LayerGroup(mtp.layers, *mtp.quantized(partial(precision_of, mtp.layers[0])))
        return replace(self, groups=grouped(layers[layer] for layer in sorted(layers)), mtp=mtp)

    def with_mtp(self, count: int, mlp: FeedForward | None = None) -> Self:
        """With so many layers for drafting, like its last attention and by default its last MLP."""
        in_order = sorted(self.groups, key=lambda group: -group.layers[-1])
        mixer = next(g.mixer for g in in_order if g.mixer and g.mixer.PART == "attention")
        mlp = mlp or next((group.mlp for group in in_order if group.mlp), None)
        places = tuple(range(self.layers, self.layers + count))
        return replace(self, mtp=LayerGroup(places, mixer.for_drafting(), mlp) if count else None)
