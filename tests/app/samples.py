"""Files that a visitor might upload."""

from dataclasses import asdict
from itertools import islice

import numpy as np

from calibration.harness.grid import Limits, grid
from calibration.harness.records import FileLog, Header, Sample
from planner.catalog.models import find_model

ODD_COLUMNS = "when_s,asked,answered"
MANIFEST = """\
apiVersion: apps/v1
kind: Deployment
metadata: {name: chat}
spec:
  replicas: 2
  template:
    spec:
      containers:
        - name: server
          image: vllm/vllm-openai
          args: [meta-llama/Llama-3.1-8B-Instruct, -tp, "2", --max-num-seqs, "48", --enforce-eager]
"""


def request_log(path, header="arrival_s,prompt_tokens,output_tokens", seed=0):
    """Half a minute at 20 requests a second, and one row that cannot be used."""
    random = np.random.default_rng(seed)
    columns = (
        np.sort(random.uniform(0, 30, 600)).round(4),
        random.integers(200, 3000, 600),
        random.integers(20, 30, 600),
    )
    rows = [",".join(map(str, row)) for row in zip(*columns, strict=True)]
    path.write_text("\n".join([header, *rows, "30,100,0"]) + "\n")
    return path


def harness_file(path, noise=0.02, speed=1):
    """Step times that follow a formula."""
    log, random, model = FileLog(path), np.random.default_rng(0), "llama-3.1-8b"
    details = {"architecture": asdict(find_model(model)), "all_reduce": None}
    labels = "h100", "h100", None, "a formula", model, 1, "none", "auto"
    log.resume(Header(path.name, "2026-01-01", *labels, details))
    for shape in islice(grid(Limits(2048, 256, 32_768, 400_000)), 120):
        attention = 0.2 + 6e-5 * shape.kv_tokens() + 2e-6 * shape.pairs()
        step = (attention + 8 + 0.03 * shape.tokens) * random.lognormal(0, noise) / speed
        counts = shape.sequences - shape.decodes, shape.tokens - shape.decodes, shape.decodes
        times = {"attention_ms": attention, "step_ms": step}
        log.append(Sample(str(shape), "ok", *counts, shape.kv_tokens(), shape.pairs(), **times))
    return path
