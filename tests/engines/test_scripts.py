"""Command lines and shell scripts."""

import re
import subprocess

import pytest

from planner.engines.servers import read_server
from planner.errors import InputError

QWEN = {"model": "Qwen/Qwen3-8B", "tp": 2, "max_num_seqs": 48}
SERVE = "vllm serve Qwen/Qwen3-8B"
FLAGS = "--tensor-parallel-size 2 --max-num-seqs 48"


@pytest.mark.parametrize("name", ["extra.sh", "array.sh", "echo_after.sh", "k8s_folded.yaml"])
def test_reported_scripts(cases, name):
    config = read_server(cases / "scripts" / name)
    assert (config.settings, config.warnings) == (QWEN, ())


@pytest.mark.parametrize(
    "script",
    [
        f'export TP=2 N="48"\n{SERVE} -tp "$TP" --max-num-seqs=${{N}}',
        f'TP=${{1:-2}}; : "${{N:=48}}"; {SERVE} -tp $TP --max-num-seqs $N ${{MORE:-}}',
        f'A=(\n  -tp 2  # two\n)\nA+=(--max-num-seqs "48")\n{SERVE} "${{A[@]}}" > /dev/null 2>&1',
        f'A="-tp 2"\nA+=" --max-num-seqs"\nA="$A 48"\nCMD="{SERVE} $A"\n$CMD',
        f"N=48\n{SERVE} -tp 2 ${{N:+--max-num-seqs $N}} ${{Q:+-q $Q}}",
        f"cat > /dev/null <<EOF\nvllm serve other, it's said\nEOF\n{SERVE} {FLAGS} | cat",
        f"start() {{\n  local tp=2\n  {SERVE} -tp $tp \\\n --max-num-seqs 48\n}}\nstart",
        f"""TP=2 bash -c '{SERVE} -tp $TP "$@"' -- --max-num-seqs 48""",
        f"""cd . && {SERVE} {FLAGS} --chat-template '{{{{ a; "b" }}}}' --port $((8000 + 1))""",
        f"if true; then\n  N=48\n  {SERVE} -tp 2 --max-num-seqs $N\nfi",
    ],
)
def test_a_script_gives_the_arguments_that_bash_gives(script, read):
    spy = """vllm() { printf '%q ' "$@" >&3; }; export -f vllm; exec 3>&1\n"""
    run = subprocess.run(["bash", "-c", spy + script], capture_output=True, text=True, check=True)
    config = read(script)
    assert config.settings == read_server(f"vllm {run.stdout}").settings == QWEN
    assert not config.warnings


@pytest.mark.parametrize(
    "script",
    [
        f"pkill -f 'vllm serve'\nnohup /opt/venv/bin/{SERVE} {FLAGS} --api-key $KEY &> log &",
        f"[Service]\nExecStart=/usr/bin/{SERVE} \\\n  {FLAGS}\nRestart=always",
        f"docker pull vllm/vllm-openai\ndocker run --name vllm -v /a/vllm:/b -e HF_TOKEN=$T "
        f"--entrypoint vllm vllm/vllm-openai:latest serve Qwen/Qwen3-8B {FLAGS}",
        f"docker run -e N=48 my/image sh -c '{SERVE} -tp 2 --max-num-seqs $N'",
        f'tmux new "python3 -m vllm.entrypoints.openai.api_server --model=Qwen/Qwen3-8B {FLAGS}"',
        f"vllm serve --trust-remote-code Qwen/Qwen3-8B `\r\n {FLAGS}\r\n",
        f"{SERVE}\xa0--tensor_parallel\xa02 \\  \n --max-num-seq 48 --no-enable-log-requests",
        f"source env.sh\n{SERVE} -tp $TP --max-num-seqs 48",
        f"{SERVE} --config /etc/vllm/config.yaml -tp 2",
        "bash inner.sh 48",
        "model: Qwen/Qwen3-8B\ntensor-parallel-size: 2\nmax_num_seqs: 048\nport: 1",
    ],
)
def test_ways_to_write_one_server(script, read):
    beside = {
        "env.sh": "export TP=2",
        "config.yaml": "tensor-parallel-size: 8\nmax-num-seqs: 48\ntrust-remote-code: true",
        "inner.sh": f"{SERVE} -tp 2 --max-num-seqs $1",
    }
    config = read(script, beside=beside)
    assert (config.settings, config.warnings) == (QWEN, ())


def test_alike_servers_are_replicas(read):
    lines = (f"CUDA_VISIBLE_DEVICES={n} {SERVE} {FLAGS} --port 800{n} &" for n in range(3))
    assert read("\n".join(lines)).settings == QWEN | {"replicas": 3}
    assert read(f"if x; then {SERVE} {FLAGS}; else {SERVE} {FLAGS}; fi").settings == QWEN


def test_abbreviations(cases):
    settings = read_server(cases / "abbreviated-flags" / "serve.sh").settings
    assert settings == {"model": "Qwen/Qwen3-14B", "tp": 2, "max_num_batched_tokens": 16_384}
    assert read_server(
        "vllm serve m --no-enable-prefix --gpu-mem .5 --disable-chunked-pre"
    ).settings == {
        "model": "m",
        "enable_prefix_caching": False,
        "gpu_memory_utilization": 0.5,
        "enable_chunked_prefill": False,
    }


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (f"{SERVE} $EXTRA", "'$EXTRA'"),
        (f'{SERVE} --trust-remote-code "${{ARGS[@]}}"', "'$ARGS'"),
        (f"{SERVE} --api-key sk-secret $EXTRA", "'$EXTRA'"),
        (f"{SERVE} --$FLAG 2", "'$FLAG'"),
        ("vllm serve $MODEL", "or give --model"),
        (f"{SERVE} -tp $(nvidia-smi -L | wc -l)", "--tp is '$(…)'"),
        (f"{SERVE} -tp `nproc`", "--tp is '$(…)'"),
        (f"TP=1\nif big; then TP=8; fi\n{SERVE} -tp $TP", "'$TP'"),
        (f"TP=1\n[ -n x ] && TP=8\n{SERVE} -tp ${{TP:-2}}", "'$TP'"),
        (f"case $1 in\n a) TP=1;;\n b) TP=2;;\nesac\n{SERVE} -tp $TP", "'$TP'"),
        (f"for TP in 1 2; do {SERVE} -tp $TP; done", "'$TP'"),
        (f"{SERVE} -tp 2 &\n{SERVE} -tp 4", "differ in --tp"),
        (f"{SERVE} \\\n # -tp 4 \\\n --api-key=sk-secret -tp 2", "A line begins with --api-key,"),
        (f"{SERVE} --max-num 4", "could be --max-num-seqs or"),
        (f"{SERVE} --max-num-seqs --port 1", "has no value"),
        (f"{SERVE} --port 1 sk-secret", "The word after --port is neither"),
        (f"{SERVE} --served-model-name a –tensor-parallel-size 2", "long dash"),
        ("echo vllm serve", "holds neither"),
        ("vllm serve", "no arguments"),
        ("A=xxxxxxxx\n" + "A=$A$A\n" * 40 + SERVE, "expand to over 512 KiB"),
        pytest.param("vllm.entrypoints." * 50_000, "over 512 KiB", id="large"),
        pytest.param("vllm.entrypoints." * 30_000, "holds neither", id="long"),
        pytest.param(f'{SERVE} "' + "$(${" * 100_000, "unclosed quote", id="nested"),
    ],
)
def test_what_is_not_known_is_refused_by_name(script, words, read):
    with pytest.raises(InputError, match=re.escape(words)) as refusal:
        read(script)
    assert "sk-secret" not in str(refusal.value)


def test_a_flag_takes_the_place_of_an_unknown_value(read):
    given = {"model": "qwen3-8b", "tp": 4}
    assert read("vllm serve $MODEL -tp $TP", **given).settings == given


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (f"{SERVE} --dtype float32", "--dtype float32, which is not modelled"),
        (f"{SERVE} --enforce-eager", "--enforce-eager, which is not modelled"),
        (f"{SERVE} --enable-lora --lora-modules a=sk-secret b=c", "--enable-lora, --lora-modules,"),
        (f"{SERVE} -O0 -cc.mode=0 --new-flag sk-secret", "--optimization-level, --cc, --new-flag"),
        (
            f"{SERVE} --cpu-offload-gb 9 --kv-offloading-backend lmcache",
            "--cpu-offload-gb, --kv-offl",
        ),
        (f"VLLM_ATTENTION_BACKEND=X VLLM_API_KEY=sk-secret {SERVE}", "BACKEND, which is not"),
        (f'{SERVE} "$@"', "its own arguments"),
        (f"{SERVE} --config absent.yaml", "--config file is not at hand"),
        (f". ./absent.env\n{SERVE} -tp ${{TP:-1}}", "'absent.env', which is not beside it"),
        (f"for n in 0 1; do {SERVE} --port 800$n & done", "in a loop"),
    ],
)
def test_what_is_not_modelled_is_named(script, words, read):
    (warning,) = read(script).warnings
    assert words in warning and "sk-secret" not in warning


def test_an_image_gives_the_version_only_if_it_is_the_engines_own():
    versions = [
        read_server(f"docker run {image} vllm serve m").settings.get("engine_version")
        for image in ("vllm/vllm-openai:v0.17.1-cu130", "nvcr.io/nvidia/vllm:25.09-py3", "x/y:1.2")
    ]
    assert versions == ["0.17.1-cu130", None, None]


def test_an_image_of_ones_own_is_known_by_its_flags(read):
    docker = "docker run -d --gpus all --ipc=host --rm registry.example/llm:3"
    assert read(f"{docker} Qwen/Qwen3-8B {FLAGS}").settings == QWEN


@pytest.mark.parametrize(
    ("calls", "doubted"),
    [("go", False), ("go\ngo", True), ("go 4", True), ("for a in b c; do go; done", True)],
)
def test_calls_of_a_function_are_not_followed(calls, doubted, read):
    config = read(f"go() {{\n  {SERVE} -tp ${{1:-2}} --max-num-seqs 48\n}}\n{calls}")
    assert config.settings == QWEN and ("function" in str(config.warnings)) == doubted
