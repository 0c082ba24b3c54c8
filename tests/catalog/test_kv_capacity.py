"""KV capacity against vLLM's start-up logs. Run with -s for the table of errors."""

import csv
from statistics import mean

from planner.catalog.config import parse_config
from planner.catalog.fields import Fields
from planner.catalog.gpus import find_gpu
from planner.catalog.memory import kv_memory
from planner.catalog.methods import with_precision
from planner.catalog.models import find_model
from planner.catalog.split import Split


def config(family, layers, hidden, heads, kv_heads, mlp, vocab, positions, **more):
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp,
        "vocab_size": vocab,
        "max_position_embeddings": positions,
        **more,
    }


def encoder(layers, hidden, mlp):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp}
    return {"vision_config": sizes}


SIGLIP = encoder(27, 1152, 4304)
GEMMA_2 = {"sliding_window": 4096}
GEMMA_3 = {"sliding_window": 1024, **SIGLIP}
TIED = {"tie_word_embeddings": True}

# Logged models that are not built in. The logged weights confirm each shape.
# fmt: off
CONFIGS = {
    "gemma-7b": config("gemma", 28, 3072, 16, 16, 24576, 256000, 8192),
    "gemma-2-2b": config("gemma2", 26, 2304, 8, 4, 9216, 256000, 8192, **GEMMA_2),
    "gemma-2-9b": config("gemma2", 42, 3584, 16, 8, 14336, 256000, 8192, **GEMMA_2),
    "gemma-2-27b": config("gemma2", 46, 4608, 32, 16, 36864, 256000, 8192, head_dim=128, **GEMMA_2),
    "gemma-3-4b": config("gemma3_text", 34, 2560, None, None, 10240, None, None, **GEMMA_3),
    "gemma-3-12b": config("gemma3_text", 48, 3840, 16, 8, 15360, None, None, **GEMMA_3),
    "granite-3.1-2b": config("granite", 40, 2048, 32, 8, 8192, 49155, 131072, **TIED),
    "granite-vision": config("granite", 40, 2048, 32, 8, 8192, 49156, 131072, **TIED, **SIGLIP),
    "phi-2": config("phi", 32, 2560, 32, 32, 10240, 51200, 2048),
    "Mistral-Small": config("mistral", 40, 5120, 32, 8, 32768, 131072, 131072, head_dim=128,
                            **encoder(24, 1024, 4096)),
    "Qwen1.5-MoE": config("qwen2_moe", 24, 2048, 16, 16, 5632, 151936, 8192, num_experts=60,
                          num_experts_per_tok=4, moe_intermediate_size=1408,
                          shared_expert_intermediate_size=5632),
    "Llama-4-Scout": config("llama4_text", 48, 5120, 40, 8, 8192, 202048, 10485760,
                            intermediate_size_mlp=16384, num_local_experts=16,
                            num_experts_per_tok=1, attention_chunk_size=8192,
                            **encoder(34, 1408, 5632)),
    "Kimi-VL": config("deepseek_v3", 27, 2048, 16, 16, 11264, 163840, 131072, n_routed_experts=64,
                      num_experts_per_tok=6, moe_intermediate_size=1408, n_shared_experts=2,
                      first_k_dense_replace=1, kv_lora_rank=512, qk_rope_head_dim=64,
                      qk_nope_head_dim=128, v_head_dim=128, **SIGLIP),
}
# fmt: on


def predict(row):
    name = row["model"]
    if known := next((key for key in CONFIGS if key in name), None):
        model = parse_config(Fields(CONFIGS[known], name), name)
        model = with_precision(model, "int8" if name.endswith("w8a8") else None, None)
    else:
        model = find_model(name)
    return kv_memory(
        with_precision(model, row["quantization"], row["kv_cache_dtype"]),
        find_gpu(row["gpu"]),
        Split(int(row["tp"]), pp=int(row["pp"])),
        gpu_memory_utilization=float(row["gpu_memory_utilization"]),
        max_num_batched_tokens=int(row["max_num_batched_tokens"]),
        max_num_seqs=1024,  # vLLM's default on H100
    )


def test_every_log_without_32_bit_weights(reference_data):
    rows = csv.DictReader((reference_data / "kv_capacity.csv").read_text().splitlines())
    errors = {"True": [], "False": []}
    for row in rows:
        if row["dtype"] == "float32":
            assert row["scored"] == "False"
            continue
        memory = predict(row)
        error = memory.tokens / int(row["kv_tokens"]) - 1
        parts = {
            part: getattr(memory, part) - float(row[part])
            for part in ("weights_gib", "activation_gib", "kv_gib")
        }
        gaps = ", ".join(f"{part} {gap:+.2f}" for part, gap in parts.items())
        print(f"{row['model']:60} TP {row['tp']}: tokens {error:+.2%}, {gaps}")
        assert abs(error) <= max(0.03, 1 / float(row["kv_gib"])), row["model"]  # 3% or 1 GiB
        if row["pp"] == "1":  # a pipeline logs its first stage, and its last is the tightest
            assert abs(parts["activation_gib"]) < 0.3, row["model"]
        assert abs(parts["weights_gib"]) < 0.7, row["model"]
        errors[row["scored"]].append(abs(error))

    for scored, found in errors.items():
        print(f"scored={scored}: {len(found)} logs, mean {mean(found):.2%}, worst {max(found):.2%}")
    assert mean(errors["True"]) < 0.002
