"""Reading a model's architecture from its Hugging Face config.json."""

import re
from dataclasses import replace

from planner.catalog.config_layers import read_layers
from planner.catalog.config_limits import left_out, refuse_unsupported
from planner.catalog.config_spellings import respelled
from planner.catalog.fields import Fields
from planner.catalog.mixers import Attention
from planner.catalog.mlps import DenseMlp
from planner.catalog.model import Model
from planner.catalog.sparse import CompressedAttention

# Model types whose layout is known. Any other is read like Llama, and the result says so.
_GATED = re.compile(
    r"llama|llama4_text|mistral|mixtral|qwen[23](_moe)?|qwen(2|2_5|3)_vl(_moe)?(_text)?"
    r"|gemma[23]?|gemma[34]_text|deepseek_v[23]|kimi_k2|gpt_oss|granite|phi3|cohere2?|glm4_moe"
    r"|qwen3_next|qwen3_5(_moe)?(_text)?|deepseek_(v32|v4|v41_text|ref)|glm_moe_dsa|glm5_next_text"
    r"|glm4_moe_lite|kimi_linear|minimax_m[23](_vl)?(_text)?|mimo_v2(_flash)?|step3p[57]"
)
_UNGATED = ("gpt2", "gpt_bigcode", "gpt_neox", "opt", "phi", "starcoder2", "nemotron", "nemotron_h")

_MTP_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")


def parse_config(top: Fields, name: str) -> Model:
    """The model at 16 bits."""
    config = respelled(top, language_section(top))
    family = config.text("model_type")
    refuse_unsupported(top, config)

    positions = _max_positions(config)
    nominal, groups = read_layers(config, positions, gated=family not in _UNGATED)
    mixers = [group.mixer for group in groups]
    model = Model(
        name=name,
        groups=groups,
        hidden=config.count("hidden_size", "n_embd"),
        vocab=config.count("vocab_size"),
        max_positions=positions,
        nominal=nominal,
        tied_embeddings=config.flag("tie_word_embeddings"),
        kv_cache_dtype="fp8" if isinstance(mixers[0], CompressedAttention) else "auto",
        vision_params=_vision_params(top.section("vision_config")),
    )
    mtp_layers = config.count(*_MTP_COUNTS, default=0, high=64)
    if not config.first("dspark_block_size"):  # whose layers draft in another way
        dense = DenseMlp(nominal.intermediate) if family.startswith("step3p") else None
        model = model.with_mtp(mtp_layers, dense)

    notes = []
    if not (_GATED.fullmatch(family) or family in _UNGATED):
        notes.append(f"Model type {family!r} is unknown, and is taken to be laid out like Llama.")
    windowed = any(isinstance(mixer, Attention) and mixer.window for mixer in mixers)
    if windowed and config.first("attention_chunk_size") and not config.first("sliding_window"):
        notes.append("Chunked attention is treated as a sliding window of the same length.")
    if top.first("vision_config", "audio_config"):
        notes.append(text_only(model.vision_params))
    return replace(model, approximations=(*notes, *left_out(config)))


def language_section(top: Fields) -> Fields:
    """Multimodal configs nest the language model."""
    return top.section("text_config", "llm_config", "language_config") or top


def text_only(vision_params: int) -> str:
    return (
        "Only text is modelled. Image and audio encoders are "
        f"taken to weigh {vision_params / 2**29:.1f} GiB and to need no working memory."
    )


def _max_positions(config: Fields) -> int:
    """The default --max-model-len. Only the older kinds of RoPE scaling stretch the stated one."""
    keys = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
    positions = config.count("model_max_length", *keys, high=100_000_000)
    rope = config.section("rope_scaling", "rope_parameters")
    if rope.text("rope_type", "type") not in ("linear", "dynamic"):
        return positions
    factor = rope.values.get("factor") or 1
    if type(factor) not in (int, float) or not 1 <= factor <= 1024:
        raise rope.wrong("factor", "a number from 1 to 1,024")
    return positions if "gemma3" in config.text("model_type") else int(positions * factor)


def _vision_params(vision: Fields) -> int:
    """The encoder's transformer layers, which are nearly all of it."""
    layers = vision.count("num_hidden_layers", "vt_num_hidden_layers", "depth", default=0)
    width = vision.count("embed_dim", "hidden_size", "vt_hidden_size", default=0)
    mlp = vision.count("intermediate_size", "vt_intermediate_size", default=0) or 4 * width
    return layers * width * (4 * width + 2 * mlp)
