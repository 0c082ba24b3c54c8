"""The names that checkpoints give their matrices, and lists that pick some of them."""

import re
from collections.abc import Iterable
from itertools import combinations, product

from planner.catalog.config import language_section
from planner.catalog.fields import Fields
from planner.catalog.sublayer import Sublayer

# The module that holds each part of a layer, by `Sublayer.PART`.
_USUAL = {
    "attention": ["self_attn"],
    "recurrent": ["linear_attn"],
    "mlp": ["mlp"],
    "experts": ["mlp"],
    "shared": ["mlp.shared_experts", "mlp.shared_expert"],
}
_SPARSE_BLOCK = {
    "recurrent": ["self_attn"],
    "experts": ["block_sparse_moe", "mlp"],
    "shared": ["block_sparse_moe.shared_experts", "mlp.shared_experts"],
}
_DEEPSEEK_V4 = {"attention": ["attn"], "experts": ["ffn"], "shared": ["ffn.shared_experts"]}
_STEP = {"experts": ["moe"], "shared": ["share_expert"]}
_OWN = {
    "glm5_next_text": {"recurrent": ["self_attn"]},
    # `mlp` is the dense MLP beside the experts, and does not contain them.
    "gemma4_text": {"experts": ["", "moe"], "shared": ["mlp"]},
    "llama4_text": {
        "mlp": ["feed_forward"],
        "experts": ["feed_forward"],
        "shared": ["feed_forward.shared_expert"],
    },
    "nemotron_h": {**{part: ["mixer"] for part in _USUAL}, "shared": ["mixer.shared_experts"]},
    **{
        family: {"experts": ["block_sparse_moe"]}
        for family in ("mixtral", "minimax_m2", "phimoe", "granitemoe")
    },
    **dict.fromkeys(("kimi_linear", "minimax_m3", "minimax_m3_vl_text"), _SPARSE_BLOCK),
    **dict.fromkeys(("deepseek_v4", "deepseek_v41_text", "deepseek_ref"), _DEEPSEEK_V4),
    **dict.fromkeys(("step3p5", "step3p7"), _STEP),
    "gpt2": {"attention": ["attn"]},
    "gpt_bigcode": {"attention": ["attn"]},
    "gpt_neox": {"attention": ["attention"]},
    "opt": {"mlp": [""]},
}
_STACKS = {
    "nemotron_h": ["backbone.layers", "model.layers"],
    "gpt2": ["transformer.h"],
    "gpt_bigcode": ["transformer.h"],
    "gpt_neox": ["gpt_neox.layers"],
    "opt": ["model.decoder.layers"],
}
# Versions of transformers nest a multimodal model's language model differently.
_NESTED = ["model.language_model.layers", "language_model.model.layers", "model.layers"]


class ModuleNames:
    def __init__(self, config: Fields, layers: int) -> None:
        family = language_section(config).text("model_type")
        nested = config.first("text_config", "llm_config", "language_config", "vision_config")
        self.stacks = _STACKS.get(family, _NESTED if nested else ["model.layers"])
        self.holders = _USUAL | _OWN.get(family, {})
        self.layers = layers
        self.mtp = "mtp.0" if _OWN.get(family) is _DEEPSEEK_V4 else "mtp.layers.0"

    def of(self, layer: int, part: Sublayer, matrix: str) -> list[str]:
        """Each spelling of the matrix's path."""
        places = [f"{stack}.{layer}" for stack in self.stacks]
        if layer >= self.layers:  # those for drafting may be numbered apart
            places.append(self.mtp)
        spellings = product(places, self.holders[part.PART], part.MATRICES[matrix])
        return [".".join(filter(None, words)) for words in spellings]


class ModuleList:
    """Each entry is `re:` and an expression, or whole components of a path, with wildcards."""

    def __init__(self, entries: Iterable[str]) -> None:
        # Some lists name every expert of every layer, which a set looks up at once.
        self.plain: set[str] = set()
        self.patterns: list[re.Pattern[str]] = []
        globs = []
        for entry in entries:
            if entry.startswith("re:"):
                self.patterns.append(re.compile(entry.removeprefix("re:")))
            elif re.search(r"[*?]", entry):
                globs.append(re.escape(entry.rstrip(".")).replace(r"\*", ".*").replace(r"\?", "."))
            else:
                self.plain.add(entry.strip(".").removesuffix(".weight"))
        if globs:
            self.patterns.append(re.compile(rf"(?:.*\.)?(?:{'|'.join(globs)})(?:\.|$)"))

    def picks(self, paths: Iterable[str]) -> bool:
        return any(
            not self.plain.isdisjoint(_runs_of_components(path))
            or any(pattern.match(path) for pattern in self.patterns)
            for path in paths
        )


def _runs_of_components(path: str) -> Iterable[str]:
    words = path.split(".")
    return (".".join(words[start:end]) for start, end in combinations(range(len(words) + 1), 2))
