"""The formats in which weights and the KV cache are held."""

from dataclasses import dataclass
from typing import Literal

# "none" is 16-bit. int4 and mxfp4 compress weights only; fp8 and int8 also compute in 8 bits.
Quantization = Literal["none", "fp8", "int8", "int4", "mxfp4"]
KvCacheDtype = Literal["auto", "fp8"]


@dataclass(frozen=True)
class Precision:
    quantization: Quantization = "none"
    scale_group: int = 0  # input features that share a quantization scale; 0 if all, or unknown


SIXTEEN_BIT = Precision()
NVFP4_GROUP = 16  # NVFP4 is held as "mxfp4" with groups of this size


def bytes_per_weight(quantization: Quantization, scale_group: int = 0) -> float:
    """Four-bit formats add a scale for each group of weights; 8-bit scales are too few to count."""
    if quantization == "int4":
        return 0.5 + 2 / (scale_group or 128)
    if quantization == "mxfp4":
        return 0.5 + 1 / (scale_group or 32)
    return 2 if quantization == "none" else 1
