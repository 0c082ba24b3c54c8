"""A plain transformer in one flat record: the form of the built-in table and of older runs."""

from dataclasses import dataclass

from planner.catalog.mixers import Attention, LatentAttention, Mixer
from planner.catalog.mlps import DenseMlp, Experts, FeedForward, SharedExperts
from planner.catalog.model import Model, Nominal, grouped
from planner.catalog.precision import NVFP4, KvCacheDtype, Precision, Quantization


@dataclass(frozen=True)
class FlatExperts:
    """Mixture-of-experts layers. They follow `dense_layers` ordinary ones."""

    count: int
    top_k: int
    intermediate: int
    shared_intermediate: int = 0
    dense_layers: int = 0


@dataclass(frozen=True)
class Window:
    """Sliding-window attention, in `layers` of the model's layers."""

    tokens: int
    layers: int
    kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class FlatLatent:
    q_rank: int | None
    kv_rank: int
    rope_dim: int
    nope_dim: int
    v_dim: int


@dataclass(frozen=True)
class FlatModel:
    name: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    vocab: int
    max_positions: int
    tied_embeddings: bool = False
    experts: FlatExperts | None = None
    latent: FlatLatent | None = None
    window: Window | None = None
    quantization: Quantization = "none"
    kv_cache_dtype: KvCacheDtype = "auto"
    source: str = ""
    approximations: tuple[str, ...] = ()
    gated: bool = True
    vision_params: int = 0
    unquantized: tuple[str, ...] = ()
    top_p: bool = True
    scale_group: int = 0
    mtp_layers: int = 0

    def model(self) -> Model:
        model = Model(
            self.name,
            grouped((self._mixer(layer), self._mlp(layer)) for layer in range(self.layers)),
            self.hidden,
            self.vocab,
            self.max_positions,
            Nominal(self.heads, self.kv_heads, self.head_dim, self.intermediate),
            tied_embeddings=self.tied_embeddings,
            kv_cache_dtype=self.kv_cache_dtype,
            source=self.source,
            approximations=self.approximations,
            vision_params=self.vision_params,
            top_p=self.top_p,
        )
        precision = Precision(self.quantization, self.scale_group)
        if precision == Precision("mxfp4", NVFP4.scale_group):  # as older runs wrote NVFP4
            precision = NVFP4
        return model.with_mtp(self.mtp_layers).quantized(precision, self.unquantized)

    def _mixer(self, layer: int) -> Mixer:
        if self.latent:
            return LatentAttention(self.heads, **vars(self.latent))
        if (window := self.window) and not self._ends_a_period(layer, self.layers - window.layers):
            return Attention(self.heads, window.kv_heads, window.head_dim, window.tokens)
        return Attention(self.heads, self.kv_heads, self.head_dim)

    def _ends_a_period(self, layer: int, periods: int) -> bool:
        """Full-attention layers are evenly spaced among windowed ones."""
        if periods < 1:
            return False
        period = max(1, self.layers // periods)
        return layer < period * periods and (layer + 1) % period == 0

    def _mlp(self, layer: int) -> FeedForward:
        moe = self.experts
        if not moe or layer < moe.dense_layers:
            return DenseMlp(self.intermediate, self.gated)
        width = moe.shared_intermediate
        shared = SharedExperts(width, self.gated) if width else None
        return Experts(moe.count, moe.top_k, moe.intermediate, shared, self.gated)
