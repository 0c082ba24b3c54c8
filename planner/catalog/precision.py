"""The formats in which weights and the KV cache are held."""

from dataclasses import dataclass
from typing import Literal

# "none" is 16-bit. int4 and mxfp4 compress weights only; the others also compute in their width.
Quantization = Literal["none", "fp8", "int8", "int4", "mxfp4", "nvfp4"]
KvCacheDtype = Literal["auto", "fp8"]


@dataclass(frozen=True)
class Precision:
    quantization: Quantization = "none"
    scale_group: int = 0  # input features that share a quantization scale; 0 if all, or unknown
    weight_only: bool = False  # NVFP4 that multiplies 16-bit activations

    @property
    def kernel(self) -> Quantization:
        """The format whose kernels multiply it. Weight-only NVFP4 runs on Marlin, as int4 does."""
        return "int4" if self.weight_only else self.quantization


SIXTEEN_BIT = Precision()
NVFP4 = Precision("nvfp4", 16)


def bytes_per_weight(quantization: Quantization, scale_group: int = 0) -> float:
    """Four-bit formats add a scale for each group of weights; 8-bit scales are too few to count."""
    if quantization == "int4":
        return 0.5 + 2 / (scale_group or 128)
    if quantization == "mxfp4":
        return 0.5 + 1 / (scale_group or 32)
    if quantization == "nvfp4":
        return 0.5 + 1 / NVFP4.scale_group
    return 2 if quantization == "none" else 1
