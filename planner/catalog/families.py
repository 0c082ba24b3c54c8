"""The 16-bit shapes of expert and hybrid models, from their published configs."""

from collections.abc import Sequence
from dataclasses import replace

from planner.catalog.config import text_only
from planner.catalog.mixers import Attention, LatentAttention, Mixer
from planner.catalog.mlps import DenseMlp, Experts, FeedForward, SharedExperts
from planner.catalog.model import Halves, Model, Nominal, grouped
from planner.catalog.recurrent import GatedDelta, Mamba2
from planner.catalog.sparse import CompressedAttention, Indexer

_IMAGE_ENCODER = 411_070_464  # weights; Gemma, Qwen and Kimi all use SigLIP's shape


def _model(
    layers: Sequence[Halves], hidden: int, vocab: int, positions: int, *nominal: int
) -> Model:
    return Model("", grouped(layers), hidden, vocab, positions, Nominal(*nominal))


def _seeing(model: Model) -> Model:
    return replace(model, vision_params=_IMAGE_ENCODER, approximations=(text_only(_IMAGE_ENCODER),))


def _experts(count: int, top_k: int, width: int) -> Experts:
    """With one shared expert."""
    return Experts(count, top_k, width, SharedExperts(width))


def _in_turn(usual: Mixer, last: Mixer, period: int, mlp: FeedForward, layers: int) -> list[Halves]:
    return [(usual if (layer + 1) % period else last, mlp) for layer in range(layers)]


def _deepseek_v3(indexer: Indexer | None = None) -> Model:
    mla = LatentAttention(128, 1536, 512, 64, 128, 128, indexer=indexer)
    layers: list[Halves] = [(mla, DenseMlp(18432))] * 3
    layers += [(mla, _experts(256, 8, 2048))] * 58
    return _model(layers, 7168, 129280, 163840, 128, 128, 192, 18432).with_mtp(1)


def _deepseek_v4(
    hidden: int, plain: CompressedAttention, ratios: list[int], top_k: int, experts: Experts
) -> Model:
    indexers, mlp = {4: Indexer(64, 128, top_k)}, replace(experts, streams=4)
    layers = [(replace(plain, ratio=r, indexer=indexers.get(r), streams=4), mlp) for r in ratios]
    model = _model(layers, hidden, 129280, 2**20, plain.heads, 1, 512, experts.intermediate)
    return replace(model, kv_cache_dtype="fp8").with_mtp(1)


def _kimi_k2(positions: int) -> Model:
    mla = LatentAttention(64, 1536, 512, 64, 128, 128)
    layers: list[Halves] = [(mla, DenseMlp(18432)), *[(mla, _experts(384, 8, 2048))] * 60]
    return _model(layers, 7168, 163840, positions, 64, 64, 192, 18432)


def _glm_5(positions: int, index_period: int) -> Model:
    layers: list[Halves] = []
    for layer in range(78):
        indexer = Indexer(32, 128, 2048, shared=max(layer - 2, 0) % index_period > 0)
        mla = LatentAttention(64, 2048, 512, 64, 192, 256, indexer=indexer)
        layers.append((mla, DenseMlp(12288) if layer < 3 else _experts(256, 8, 2048)))
    return _model(layers, 6144, 154880, positions, 64, 64, 256, 12288).with_mtp(1)


def _qwen3_5(
    layers: int, hidden: int, heads: int, kv_heads: int, value_heads: int, mlp: FeedForward
) -> Model:
    linear = GatedDelta(16, value_heads, 128, 128, conv_kernel=4, state_element_bytes=4)
    halves = _in_turn(linear, Attention(heads, kv_heads, 256, output_gate=True), 4, mlp, layers)
    model = _model(halves, hidden, 248320, 262144, heads, kv_heads, 256, mlp.intermediate)
    return _seeing(model).with_mtp(1)


def _qwen3_next() -> Model:
    linear = GatedDelta(16, 32, 128, 128, conv_kernel=4)
    layers = _in_turn(
        linear, Attention(16, 2, 256, output_gate=True), 4, _experts(512, 10, 512), 48
    )
    return _model(layers, 2048, 151936, 262144, 16, 2, 256, 5120).with_mtp(1)


def _gemma_4(layers: int, hidden: int, heads: int, width: int, mlp: FeedForward) -> Model:
    windowed, full = Attention(heads, heads // 2, 256, 1024), Attention(heads, heads // 8, 512)
    halves = _in_turn(windowed, full, 6, mlp, layers)
    model = _model(halves, hidden, 262144, 262144, heads, full.kv_heads, 512, width)
    return replace(_seeing(model), tied_embeddings=True)


def _nemotron_3(runs: str, hidden: int, heads: int, mamba_heads: int, experts: Experts) -> Model:
    """Each digit counts Mamba layers, each followed by experts. Attention ends all but the last."""
    mamba = Mamba2(mamba_heads, 64, 128, 8, conv_kernel=4, state_element_bytes=4)
    mlp = replace(experts, shared=SharedExperts(2 * experts.intermediate, False), gated=False)
    layers: list[Halves] = []
    for place, count in enumerate(runs, 1):
        layers += [(mamba, None), (None, mlp)] * int(count)
        if place < len(runs):
            layers.insert(-1, (Attention(heads, 2, 128), None))
    return _model(layers, hidden, 131072, 262144, heads, 2, 128, experts.intermediate)


def _uniform(layers: int, mixer: Attention, mlp: Experts, *sizes: int) -> Model:
    hidden, vocab, positions, unused_mlp = sizes
    nominal = mixer.heads, mixer.kv_heads, mixer.head_dim, unused_mlp
    return _model([(mixer, mlp)] * layers, hidden, vocab, positions, *nominal)


# fmt: off
DEEPSEEK_V3 = _deepseek_v3()
DEEPSEEK_V32 = _deepseek_v3(Indexer(64, 128, 2048))
DEEPSEEK_V4_FLASH = _deepseek_v4(4096, CompressedAttention(64, 512, 64, 1024, 1024, 8, 128),
                                 [0, 0, *[4, 128] * 20, 4], 512, _experts(256, 6, 2048))
DEEPSEEK_V4_PRO = _deepseek_v4(7168, CompressedAttention(128, 512, 64, 1536, 1024, 16, 128),
                               [128, *[128, 4] * 30], 1024, _experts(384, 6, 3072))
KIMI_K2, KIMI_K25 = _kimi_k2(131072), _seeing(_kimi_k2(262144))
GLM_5, GLM_52 = _glm_5(202752, index_period=1), _glm_5(2**20, index_period=4)
MINIMAX_M2 = _uniform(62, Attention(48, 8, 128), Experts(256, 8, 1536), 3072, 200064, 196608, 1536)
MINIMAX_M27 = replace(MINIMAX_M2, max_positions=204800)
QWEN3_235B = _uniform(94, Attention(64, 4, 128), Experts(128, 8, 1536), 4096, 151936, 40960, 12288)
QWEN3_CODER = _uniform(62, Attention(96, 8, 128), Experts(160, 8, 2560), 6144, 151936, 262144, 8192)
QWEN3_NEXT = _qwen3_next()
QWEN35_27B = _qwen3_5(64, 5120, 24, 4, 48, DenseMlp(17408))
QWEN35_35B = _qwen3_5(40, 2048, 16, 2, 32, _experts(256, 8, 512))
QWEN35_122B = _qwen3_5(48, 3072, 32, 2, 64, _experts(256, 8, 1024))
QWEN35_397B = _qwen3_5(60, 4096, 32, 2, 64, _experts(512, 10, 1024))
GEMMA_4_26B = _gemma_4(30, 2816, 16, 2112, Experts(128, 8, 704, SharedExperts(2112)))
GEMMA_4_31B = _gemma_4(60, 5376, 32, 21504, DenseMlp(21504))
NEMOTRON_NANO = _nemotron_3("3333344", 2688, 32, 64, Experts(128, 6, 1856))
NEMOTRON_SUPER = _nemotron_3("444555544", 4096, 32, 128,
                             Experts(512, 22, 2688, latent=1024)).with_mtp(1)
NEMOTRON_ULTRA = _nemotron_3("4344344344344", 8192, 64, 256,
                             Experts(512, 22, 5120, latent=2048)).with_mtp(1)
# fmt: on
