PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

SERVECAST_REFERENCE_DATA ?= ../shared/data
OUT ?= .demo/$@

.PHONY: demo test lint profiles accuracy launch-lines schedulers manifests
.PHONY: gpu-check engine-check

demo: .venv/.base
	$(BIN)/servecast plan traces/synthetic_chat.csv --model llama-3.1-8b --gpu h100 \
		--slo ttft.p99=500ms --slo tpot.p99=50ms --db .demo/servecast.db

test: .venv/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

profiles: .venv/.base
	$(BIN)/python -m calibration.bundle $(SERVECAST_REFERENCE_DATA)

# `profiles` refits everything and rewrites the computed tables of docs/accuracy.md, and the tests check the others.
accuracy: profiles .venv/.dev
	SERVECAST_EVERY_SPLIT=1 SERVECAST_REFERENCE_DATA=$(SERVECAST_REFERENCE_DATA) $(BIN)/pytest -s \
		tests/serving/test_accuracy.py tests/serving/test_refine.py tests/catalog/test_kv_capacity.py

# ENGINES_PYTHON is an interpreter that can import vLLM and SGLang. No GPU is needed.
launch-lines: .venv/.base
	@test -n "$(ENGINES_PYTHON)" || { echo "Set ENGINES_PYTHON; see docs/servers.md." >&2; exit 2; }
	$(BIN)/python -m tests.engines.parsers \
		| $(ENGINES_PYTHON) tests/engines/parsers.py tests/engines/parsed.json

# Records both real schedulers on random cases, and requires every step of each. About 10 minutes.
schedulers: .venv/.dev
	@test -n "$(ENGINES_PYTHON)" || { echo "Set ENGINES_PYTHON; see docs/servers.md." >&2; exit 2; }
	rm -rf .demo/cases
	$(BIN)/python tests/cases/record/draw.py .demo/cases 100
	$(ENGINES_PYTHON) tests/cases/record/record_vllm.py .demo/cases/random/vllm_*
	$(ENGINES_PYTHON) tests/cases/record/record_sglang.py .demo/cases/random/sglang_*
	SERVECAST_CASES=$(CURDIR)/.demo/cases $(BIN)/pytest tests/simulator/test_recorded.py

# Starts the real routers on loopback, and needs `haproxy` on PATH. About 3 minutes.
manifests: .venv/.dev
	$(PIP) --upgrade --target .demo/upstream vllm-router==0.1.17 sglang-router==0.3.2 \
		cloudcoil-models-keda cloudcoil-models-prometheus-operator
	PYTHONPATH=.demo/upstream $(BIN)/pytest tests/manifests/upstream.py

# Needs only PyTorch, and installs nothing. At most 8 minutes.
gpu-check:
	$(PYTHON) -m calibration.harness.gpu_check --out "$(OUT)"

# Calibrates vLLM's CPU build, then predicts its server. About 4 minutes, on two idle cores.
engine-check: .venv/.base
	@test -n "$(ENGINES_PYTHON)" || { echo "Set ENGINES_PYTHON; see docs/calibration.md." >&2; exit 2; }
	$(BIN)/python -m benchmarks.vllm_steps --python "$(ENGINES_PYTHON)" --out "$(OUT)" \
		$(if $(MODEL),--model "$(MODEL)")

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/pip
	$(PIP) --editable .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable '.[dev,calibrate,postgres]'
	touch $@
