"""The architecture of a model, as far as it decides memory and step time."""

from dataclasses import dataclass
from typing import Literal

# "none" is 16-bit. int4 and mxfp4 compress weights only; fp8 and int8 also compute in 8 bits.
Quantization = Literal["none", "fp8", "int8", "int4", "mxfp4"]
KvCacheDtype = Literal["auto", "fp8"]
# What a quantized checkpoint may leave at 16 bits, besides embeddings, routers and the output head.
Part = Literal["attention", "mlp", "shared", "experts"]


@dataclass(frozen=True)
class Experts:
    """Mixture-of-experts layers. They follow `dense_layers` ordinary ones."""

    count: int
    top_k: int
    intermediate: int
    shared_intermediate: int = 0  # summed width of the experts that every token visits
    dense_layers: int = 0


@dataclass(frozen=True)
class Latent:
    """Multi-head latent attention (MLA)."""

    q_rank: int | None
    kv_rank: int
    rope_dim: int
    nope_dim: int
    v_dim: int


@dataclass(frozen=True)
class Window:
    """Sliding-window attention, in `layers` of the model's layers."""

    tokens: int
    layers: int
    kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class Model:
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
    experts: Experts | None = None
    latent: Latent | None = None
    window: Window | None = None
    quantization: Quantization = "none"
    kv_cache_dtype: KvCacheDtype = "auto"
    source: str = ""  # what `vllm serve` is given: a Hugging Face id or a folder
    approximations: tuple[str, ...] = ()  # sentences that every result repeats
    gated: bool = True  # MLPs have gate, up and down matrices, not only up and down
    vision_params: int = 0  # an image encoder's 16-bit weights, idle under text traffic
    unquantized: tuple[Part, ...] = ()
    top_p: bool = True  # its generation config has vLLM sample with top-p, which sorts the logits
    scale_group: int = 0  # input features that share a quantization scale; 0 if all, or unknown

    @property
    def moe_layers(self) -> int:
        return self.layers - self.experts.dense_layers if self.experts else 0

    def quantization_of(self, part: Part) -> Quantization:
        return "none" if part in self.unquantized else self.quantization
