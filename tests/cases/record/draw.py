"""Random cases for the recorders beside this file: `python draw.py FOLDER COUNT`."""

import json
import random
import sys
from pathlib import Path

MODELS = Path(__file__).parents[1] / "vllm-more"


def flags_of(settings):
    names = {name: name.replace("_", "-") for name in settings}
    return [
        f"--{'' if value else 'no-'}{names[name]}"
        if isinstance(value, bool)
        else f"--{names[name]}={value}"
        for name, value in settings.items()
    ]


def hybrid(pick, cached):
    """With prefix caching only one sliding group is exact, so then half the layers slide."""
    case, kind = pick([("06_sliding_window", "sliding"), ("07_recurrent_state", "linear")])
    model = json.loads((MODELS / case / "model.json").read_text())
    period = 2 if cached else pick([2, 3, 4])
    kinds = [kind if (layer + 1) % period else "full" for layer in range(12)]
    model["layer_types"] = [f"{each}_attention" for each in kinds]
    if kind == "sliding":
        model["sliding_window"] = pick([17, 32, 128])
    return model, period


def vllm_case(rng, folder, length):
    pick = rng.choice
    cached, budget, groups, size = pick([True, False]), pick([24, 70, 128, 512]), 1, pick([4, 16])
    more = pick([{}, {"pipeline_parallel_size": pick([2, 4])}, {"num_speculative_tokens": 3}])
    if "num_speculative_tokens" in more:
        more["acceptance_length"] = rng.randint(100, 400) / 100
    if not more or pick([True, False]):
        model, groups = hybrid(pick, cached)
        (folder / "model.json").write_text(json.dumps(model))
        more["model"], size = "model.json", size if "sliding_window" in model else 64
        if cached:
            more["prefix_cache_retention_interval"] = size * pick([0, 0, 1, 3])
    settings = more | {
        "max_num_seqs": min(budget, pick([6, 64])),
        "max_num_batched_tokens": budget,
        "max_model_len": length,
        "block_size": size,
        "enable_chunked_prefill": True,
        "long_prefill_token_threshold": pick([0, 0, 0, 20]),
        "enable_prefix_caching": cached,
        "scheduler_reserve_full_isl": pick([True, True, False]),
        "watermark": pick([0.0, 0.0, 0.05]),
        "async_scheduling": pick([True, False]),
    }
    policy = pick(["fcfs", "fcfs", "priority"])
    blocks = int(length / size * groups * pick([1.3, 2, 3, 8])) + 8
    ours = settings | {"scheduling_policy": policy, "num_gpu_blocks_override": blocks}
    return settings | {"policy": policy, "num_gpu_blocks": blocks, "flags": flags_of(ours)}


def sglang_case(rng, length):
    pick = rng.choice
    cached, overlap, fixed = (
        pick([True, True, False]),
        pick([True, False]),
        pick([False, False, True]),
    )
    chunk, unchunked_budget = pick([32, 64, 256, 1024, -1]), pick([200, 16384])
    both = {
        "enable_mixed_chunk": chunk > 0 and pick([False, False, True]),
        "schedule_conservativeness": pick([1.0, 1.0, 0.4, 0.15, 0.05]),
        "max_running_requests": pick([4, 12, 100]),
        "max_total_tokens": int(length * pick([1.3, 2, 3, 6, 20])),
        "context_length": length,
        "page_size": 1,
        "chunked_prefill_size": chunk,
        "schedule_policy": pick(["fcfs", "lpm"]) if cached else "fcfs",
        "ignore_eos": fixed,
    }
    ours = {"scheduler": "sglang", "enable_prefix_caching": cached, "async_scheduling": overlap}
    budget = {"max_prefill_tokens": unchunked_budget} if chunk < 0 else {}
    theirs = {"disable_radix_cache": not cached, "disable_overlap_schedule": not overlap}
    flags = flags_of(ours | both | budget)
    return both | theirs | {"max_prefill_tokens": 16384} | budget | {"flags": flags}


def requests(rng, length, tokens_per_hash, limits):
    lines = ["request_id,arrival_s,prompt_tokens,output_tokens,priority,hash_ids,max_tokens"]
    now, gap = 0.0, rng.choice([0.004, 0.03, 0.15])
    for number in range(rng.choice([40, 80])):
        now += rng.expovariate(1 / gap)
        prompt = rng.choice(
            [rng.randint(1, length * 3 // 4), 16 * rng.randint(1, length // 32) + 1]
        )
        output = rng.randint(1, rng.choice([4, length // 4 - 8, length // 4 - 8]))
        family, hashes = rng.randint(0, 3), []
        for depth in range(-(-prompt // tokens_per_hash) // rng.choice([1, 1, 2])):
            family = family * 3 + rng.randint(1, 2) if rng.random() < 0.12 else family
            hashes.append(family * 100 + depth)
        limit = output + rng.choice([0, 1, 30, 200, 5000]) if limits else output
        lines.append(f'r{number:02},{now:.9f},{prompt},{output},{number % 3},"{hashes}",{limit}')
    return "\n".join([*lines, ""])


def draw(folder, engine, seed):
    rng = random.Random(f"{engine}{seed}")
    length, tokens_per_hash = rng.choice([256, 512, 768]), rng.choice([16, 32, 64])
    folder.mkdir(parents=True)
    config = vllm_case(rng, folder, length) if engine == "vllm" else sglang_case(rng, length)
    config["tokens_per_hash"] = tokens_per_hash
    config["flags"].append(f"--tokens-per-hash={tokens_per_hash}")
    (folder / "config.json").write_text(json.dumps(config) + "\n")
    limits = engine == "sglang" and not config["ignore_eos"]
    (folder / "requests.csv").write_text(requests(rng, length, tokens_per_hash, limits))


if __name__ == "__main__":
    for engine in ("vllm", "sglang"):
        for seed in range(int(sys.argv[2])):
            draw(Path(sys.argv[1], "random", f"{engine}_{seed:03}"), engine, seed)
