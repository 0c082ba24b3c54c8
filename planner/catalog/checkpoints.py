"""Built-in expert and hybrid models: each published checkpoint's shape and precisions."""

from dataclasses import dataclass, field, replace

from planner.catalog import families as shapes
from planner.catalog.model import LayerGroup, Model
from planner.catalog.precision import NVFP4, SIXTEEN_BIT, Precision, bytes_per_weight
from planner.catalog.sublayer import Sublayer

_BLOCK_FP8 = Precision("fp8", 128)


@dataclass(frozen=True)
class _Recipe:
    usual: Precision = SIXTEEN_BIT
    others: dict[str, Precision] = field(default_factory=dict)  # by part, or by matrix
    fp8_cache: bool = False
    mtp: "_Recipe | None" = None  # where the layers for drafting have another

    def applied(self, model: Model) -> Model:
        used = [each.quantization for each in (self.usual, *self.others.values())]
        return replace(
            model,
            groups=tuple(map(self._of_group, model.groups)),
            mtp=(self.mtp or self)._of_group(model.mtp) if model.mtp else None,
            quantization=min(used, key=bytes_per_weight),
            kv_cache_dtype="fp8" if self.fp8_cache else model.kv_cache_dtype,
        )

    def _of_group(self, group: LayerGroup) -> LayerGroup:
        def precision_of(part: Sublayer, matrix: str) -> Precision:
            return self.others.get(matrix, self.others.get(part.PART, self.usual))

        return LayerGroup(group.layers, *group.quantized(precision_of))


def _nvfp4(*wide: str) -> _Recipe:
    """NVIDIA's, which leaves these parts and matrices at 16 bits."""
    return _Recipe(NVFP4, dict.fromkeys(wide, SIXTEEN_BIT), fp8_cache=True, mtp=_BF16)


_BF16, _FP8 = _Recipe(), _Recipe(_BLOCK_FP8)
_INT4_EXPERTS = _Recipe(others={"experts": Precision("int4", 32)})
_NVFP4_EXPERTS = _nvfp4("attention", "recurrent", "mlp", "shared")
_NVFP4_MLPS, _NVFP4_DEEPSEEK = _nvfp4("attention"), _nvfp4("qkv_a", "q_b", "kv_b")
_V4 = _Recipe(_BLOCK_FP8, {"experts": Precision("mxfp4")})
_NVFP4_V4 = _Recipe(_BLOCK_FP8, {"experts": NVFP4}, mtp=_V4)

# fmt: off
_CHECKPOINTS = {
    "deepseek-r1": ("deepseek-ai/DeepSeek-R1", shapes.DEEPSEEK_V3, _FP8),
    "deepseek-r1-0528": ("deepseek-ai/DeepSeek-R1-0528", shapes.DEEPSEEK_V3, _FP8),
    "deepseek-r1-nvfp4": ("nvidia/DeepSeek-R1-0528-NVFP4-v2", shapes.DEEPSEEK_V3, _NVFP4_DEEPSEEK),
    "deepseek-v3.1": ("deepseek-ai/DeepSeek-V3.1", shapes.DEEPSEEK_V3, _FP8),
    "deepseek-v3.1-nvfp4": ("nvidia/DeepSeek-V3.1-NVFP4", shapes.DEEPSEEK_V3, _NVFP4_DEEPSEEK),
    "deepseek-v3.2": ("deepseek-ai/DeepSeek-V3.2", shapes.DEEPSEEK_V32, _FP8),
    "deepseek-v3.2-nvfp4": ("nvidia/DeepSeek-V3.2-NVFP4", shapes.DEEPSEEK_V32, _NVFP4_DEEPSEEK),
    "deepseek-v4-flash": ("deepseek-ai/DeepSeek-V4-Flash", shapes.DEEPSEEK_V4_FLASH, _V4),
    "deepseek-v4-flash-nvfp4":
        ("nvidia/DeepSeek-V4-Flash-NVFP4", shapes.DEEPSEEK_V4_FLASH, _NVFP4_V4),
    "deepseek-v4-pro": ("deepseek-ai/DeepSeek-V4-Pro", shapes.DEEPSEEK_V4_PRO, _V4),
    "deepseek-v4-pro-nvfp4": ("nvidia/DeepSeek-V4-Pro-NVFP4", shapes.DEEPSEEK_V4_PRO, _NVFP4_V4),
    "kimi-k2": ("moonshotai/Kimi-K2-Instruct", shapes.KIMI_K2, _FP8),
    "kimi-k2.5": ("moonshotai/Kimi-K2.5", shapes.KIMI_K25, _INT4_EXPERTS),
    "kimi-k2.5-nvfp4": ("nvidia/Kimi-K2.5-NVFP4", shapes.KIMI_K25, _NVFP4_MLPS),
    "kimi-k2.6-nvfp4": ("nvidia/Kimi-K2.6-NVFP4", shapes.KIMI_K25, _NVFP4_EXPERTS),
    "glm-5": ("zai-org/GLM-5", shapes.GLM_5, _BF16),
    "glm-5-fp8": ("zai-org/GLM-5-FP8", shapes.GLM_5, _FP8),
    "glm-5-nvfp4": ("nvidia/GLM-5-NVFP4", shapes.GLM_5, _NVFP4_MLPS),
    "glm-5.1": ("zai-org/GLM-5.1", shapes.GLM_5, _BF16),
    "glm-5.1-fp8": ("zai-org/GLM-5.1-FP8", shapes.GLM_5, _FP8),
    "glm-5.1-nvfp4": ("nvidia/GLM-5.1-NVFP4", shapes.GLM_5, _NVFP4_EXPERTS),
    "glm-5.2": ("zai-org/GLM-5.2", shapes.GLM_52, _BF16),
    "glm-5.2-fp8": ("zai-org/GLM-5.2-FP8", shapes.GLM_52, _FP8),
    "glm-5.2-nvfp4": ("nvidia/GLM-5.2-NVFP4", shapes.GLM_52, _NVFP4_EXPERTS),
    "glm-5.3": ("zai-org/GLM-5.3", shapes.GLM_52, _BF16),
    "glm-5.3-fp8": ("zai-org/GLM-5.3-FP8", shapes.GLM_52, _FP8),
    "glm-5.3-nvfp4": ("nvidia/GLM-5.3-NVFP4", shapes.GLM_52, _NVFP4_EXPERTS),
    "minimax-m2.5": ("MiniMaxAI/MiniMax-M2.5", shapes.MINIMAX_M2, _FP8),
    "minimax-m2.5-nvfp4": ("nvidia/MiniMax-M2.5-NVFP4", shapes.MINIMAX_M2, _NVFP4_MLPS),
    "minimax-m2.7": ("MiniMaxAI/MiniMax-M2.7", shapes.MINIMAX_M27, _FP8),
    "minimax-m2.7-nvfp4": ("nvidia/MiniMax-M2.7-NVFP4", shapes.MINIMAX_M2, _NVFP4_MLPS),
    "qwen3-235b-a22b-fp8": ("Qwen/Qwen3-235B-A22B-FP8", shapes.QWEN3_235B, _FP8),
    "qwen3-235b-a22b-nvfp4": ("nvidia/Qwen3-235B-A22B-NVFP4", shapes.QWEN3_235B, _nvfp4()),
    "qwen3-coder-480b-a35b": ("Qwen/Qwen3-Coder-480B-A35B-Instruct", shapes.QWEN3_CODER, _BF16),
    "qwen3-next-80b-a3b": ("Qwen/Qwen3-Next-80B-A3B-Instruct", shapes.QWEN3_NEXT, _BF16),
    "qwen3.5-27b": ("Qwen/Qwen3.5-27B", shapes.QWEN35_27B, _BF16),
    "qwen3.5-35b-a3b": ("Qwen/Qwen3.5-35B-A3B", shapes.QWEN35_35B, _BF16),
    "qwen3.5-122b-a10b": ("Qwen/Qwen3.5-122B-A10B", shapes.QWEN35_122B, _BF16),
    "qwen3.5-122b-a10b-nvfp4":
        ("nvidia/Qwen3.5-122B-A10B-NVFP4", shapes.QWEN35_122B, _NVFP4_EXPERTS),
    "qwen3.5-397b-a17b": ("Qwen/Qwen3.5-397B-A17B", shapes.QWEN35_397B, _BF16),
    "qwen3.5-397b-a17b-nvfp4":
        ("nvidia/Qwen3.5-397B-A17B-NVFP4", shapes.QWEN35_397B, _NVFP4_EXPERTS),
    "gemma-4-26b-a4b": ("google/gemma-4-26B-A4B-it", shapes.GEMMA_4_26B, _BF16),
    "gemma-4-26b-a4b-nvfp4": ("nvidia/Gemma-4-26B-A4B-NVFP4", shapes.GEMMA_4_26B, _NVFP4_EXPERTS),
    "gemma-4-31b": ("google/gemma-4-31B-it", shapes.GEMMA_4_31B, _BF16),
    "gemma-4-31b-nvfp4": ("nvidia/Gemma-4-31B-IT-NVFP4", shapes.GEMMA_4_31B, _NVFP4_MLPS),
    "nemotron-3-nano-30b-a3b":
        ("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", shapes.NEMOTRON_NANO, _BF16),
    "nemotron-3-super-120b-a12b":
        ("nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16", shapes.NEMOTRON_SUPER, _BF16),
    "nemotron-3-ultra-550b-a55b":
        ("nvidia/NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16", shapes.NEMOTRON_ULTRA, _BF16),
}
# fmt: on

CHECKPOINTS = {
    name: replace(recipe.applied(shape), name=name, source=source)
    for name, (source, shape, recipe) in _CHECKPOINTS.items()
}
