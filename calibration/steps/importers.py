"""Load whole steps into the database: the harness's file, or a CSV file from an engine."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from calibration.harness.records import OK, REPLAYED, Header, Sample, read_lines
from planner.catalog.config_layers import MOST_LAYERS
from planner.catalog.flat import FlatModel
from planner.catalog.gpus import gpu_key
from planner.catalog.methods import with_precision
from planner.catalog.model import Model
from planner.catalog.models import find_model
from planner.cost.profile import model_label
from planner.cost.work import LARGEST_GRAPH, largest_graph
from planner.errors import InputError, check_range
from planner.files import read_json
from planner.store.store import Store
from planner.store.tables import Run
from planner.trace import numbers, tabular
from planner.trace.source import MAX_LINE, opened
from planner.trace.table import Table, key

REQUIRED = ["prefill_requests", "prefill_tokens", "decode_requests", "step_ms"]
CONTEXTS = ["decode_context_tokens", "kv_resident_tokens"]  # either will do
OPTIONAL = ["prefill_context_tokens", "prefill_length_variance"]
COLUMNS = [*REQUIRED, *CONTEXTS, *OPTIONAL, "tp", "model"]
FRACTIONAL = ["step_ms", "prefill_length_variance", *CONTEXTS]  # a context may be a mean
MOST_TOKENS = 2**31 - 1
MOST_TP = 1024
UNNAMED_ENGINE = "an unnamed engine"


@dataclass(frozen=True)
class Labels:
    """What a CSV file does not say about itself."""

    gpu: str | None = None
    model: str | None = None
    tp: int | None = None
    engine: str | None = None
    quantization: str | None = None
    kv_cache_dtype: str | None = None
    max_num_seqs: int | None = None
    data_parallel_size: int | None = None


@dataclass(frozen=True)
class _Table:
    tokens: list[int]
    ms: list[float]

    def __post_init__(self) -> None:
        if not 2 <= len(self.tokens) == len(self.ms) or self.tokens != sorted(set(self.tokens)):
            raise InputError("A table needs two or more rising `tokens`, and `ms` for each.")
        for ms in self.ms:
            check_range("ms", ms, 0)


@dataclass(frozen=True)
class _AllReduce(_Table):
    backend: str


@dataclass(frozen=True)
class _Check:
    name: str
    used: str
    fallback: str | None


@dataclass(frozen=True)
class _Layout:
    data_parallel_size: int = 1
    enable_expert_parallel: bool = False


@dataclass(frozen=True)
class _Details:
    """What a fit will need of a header's details."""

    architecture: dict[str, Any] | None  # of a model that only the engine knows
    all_reduce: _AllReduce | None = None  # named by PyTorch's runs alone
    experts: _Table | None = None
    checks: tuple[_Check, ...] = ()
    settings: _Layout = _Layout()
    caveats: tuple[str, ...] = ()
    largest_graph: int = LARGEST_GRAPH


def read_architecture(facts: dict[str, Any], origin: str) -> Model:
    """A run holds its model as layer groups, or in the flat form of older runs."""
    if "groups" in facts:
        return read_json(Model, json.dumps(facts), origin)
    flat = read_json(FlatModel, json.dumps(facts), origin)
    check_range(f"{origin}: layers", flat.layers, 1, MOST_LAYERS)
    return flat.model()


def run_of(header: Header, origin: str) -> Run:
    columns = asdict(header)
    setup, started = columns.pop("setup"), columns.pop("started")
    columns["details"] |= {"setup": setup}
    if facts := header.details["architecture"]:
        columns["model"] = model_label(read_architecture(facts, f"{origin}, architecture"))
    digest = hashlib.sha256(f"{setup} {started}".encode()).hexdigest()
    return Run(
        digest=digest,
        kind="steps",
        origin=origin,
        created_at=datetime.fromisoformat(started),
        **columns,
    )


def import_harness(store: Store, path: Path) -> list[tuple[Run, int]]:
    """A file that has grown since its last import adds only its new samples."""
    first, *records = read_lines(path)
    header = read_json(Header, json.dumps(first), f"{path}, line 1")
    read_json(_Details, json.dumps(header.details), f"{path}, line 1, details")
    check_range(f"{path}, line 1: tp", header.tp, 1, MOST_TP)
    samples = []
    for position, record in enumerate(records):
        place = f"{path}, line {position + 2}"
        sample = asdict(read_json(Sample, json.dumps(record), place))
        for name, value in sample.items():
            if not isinstance(value, str):
                most = MOST_TOKENS if isinstance(value, int) else np.inf
                check_range(f"{place}: {name}", value, 0, most)
        if sample["status"] in (OK, REPLAYED):
            if not sample["step_ms"]:
                raise InputError(f"{place} has no step_ms. Delete that line.")
            if "all_reduce" in header.details and sample["attention_ms"] is None:
                raise InputError(f"{place} has no attention_ms. Delete that line.")
        samples.append({**sample, "position": position})
    try:
        datetime.fromisoformat(header.started)
    except ValueError:
        raise InputError(f"{path}, line 1: `started` is not a time. Restore the line.") from None
    run = run_of(header, path.name)
    return [(run, store.add_steps(run, samples))]


def import_csv(store: Store, path: Path, labels: Labels) -> list[tuple[Run, int]]:
    """One run for each model and TP in the file."""
    table = _read(path)
    missing = [
        f"--{name}"
        for name in ("gpu", "model", "tp")
        if getattr(labels, name) is None and (name == "gpu" or name not in table)
    ]
    if missing:
        raise InputError(f"{path} does not say what was measured. Add {' and '.join(missing)}.")
    check_range("--data-parallel-size", labels.data_parallel_size, 1, 256)
    check_range("--tp", labels.tp, 1, MOST_TP)
    check_range("--max-num-seqs", labels.max_num_seqs, 1, MOST_TOKENS)
    # A flag labels a file that lacks the column, and picks from one that has it.
    table = table.assign(**{n: getattr(labels, n) for n in ("model", "tp") if n not in table})
    groups = dict(list(table.groupby(["model", "tp"], sort=False)))
    runs = {k: _csv_run(path, str(k[0]), int(k[1]), rows, labels) for k, rows in groups.items()}
    wanted = labelled_model(labels.model).name if labels.model else None
    chosen = [k for k, r in runs.items() if wanted in (None, r.model) and labels.tp in (None, r.tp)]
    if not chosen:
        held = ", ".join(f"{model} at TP {tp:g}" for model, tp in groups)
        raise InputError(f"{path} holds only {held}. Name one of those, or drop --model and --tp.")
    imported = [(runs[k], store.add_steps(runs[k], _samples(groups[k]))) for k in chosen]
    store.mark_latest([run for run, _ in imported])
    return imported


def read_steps(path: Path) -> pd.DataFrame:
    """A CSV file's steps, in the columns that the database gives them."""
    return pd.DataFrame(_samples(_read(path)))


def known_model(name: str) -> Model | None:
    """A whole-step fit needs no architecture, so an unknown name is only a label."""
    try:
        return find_model(name)
    except InputError:
        return None


def labelled_model(
    name: str, quantization: str | None = None, kv_cache_dtype: str | None = None
) -> Model:
    """An unknown model has its name and precision, and no layers."""
    if model := known_model(name):
        model = replace(model, name=model_label(model))
    else:
        model = Model(name, (), 0, 0, 0)
    return with_precision(model, quantization, kv_cache_dtype)


def _csv_run(path: Path, name: str, tp: int, rows: pd.DataFrame, labels: Labels) -> Run:
    model = labelled_model(name, labels.quantization, labels.kv_cache_dtype)
    caveats = []
    if "decode_context_tokens" not in rows:
        caveats.append("The source counts KV blocks that requests share only once.")
    columns = {
        "gpu": gpu_key(labels.gpu or ""),
        "engine": labels.engine or UNNAMED_ENGINE,
        "model": model.name,
        "tp": tp,
        "quantization": model.quantization,
        "kv_cache_dtype": model.kv_cache_dtype,
    }
    stated: dict[str, object] = {}
    if (ranks := labels.data_parallel_size or 1) > 1:
        stated["settings"] = {"data_parallel_size": ranks, "enable_expert_parallel": True}
    if labels.max_num_seqs:  # no step is over the token budget, so that limit does not matter
        stated["largest_graph"] = largest_graph(labels.max_num_seqs, MOST_TOKENS)
    content = json.dumps([columns | stated, _samples(rows)])
    details = {
        "architecture": asdict(replace(model, source="")) if model.layers else None,
        "graph_padding": "vllm" in (labels.engine or "").lower(),
        "caveats": caveats,
        **stated,
    }
    digest = hashlib.sha256(content.encode()).hexdigest()
    return Run(digest=digest, kind="steps", origin=path.name, details=details, **columns)


def _read(path: Path) -> pd.DataFrame:
    """Through the readers of traces, which know how spreadsheets and people save a table."""
    table = Table(str(path), set(map(key, COLUMNS)), alone=True)
    try:
        with opened(path) as stream:
            tabular.read_delimited(table, stream.blocks(tabular.BLOCK, MAX_LINE), _is_header)
        if not table.header_found:
            raise InputError(
                "it is not a file of steps. Give the harness's output, a profile, a folder of "
                f"kernel tables, or CSV with {', '.join(REQUIRED)} and {CONTEXTS[0]}."
            )
        for reason, skipped in table.skipped.items():
            raise InputError(f"line {skipped.first[0]} is a {reason}. Mend or delete it.")
        if not len(table.lines):
            raise InputError("it holds no steps. Give a file with rows under its header.")
        return _checked(table, [name for name in COLUMNS if key(name) in table.columns])
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _is_header(cells: Sequence[str]) -> bool:
    """Refuses a header that names a column twice, since either could be the one that is meant."""
    keyed = [(key(cell), cell) for cell in cells if len(cell) < 200]
    spelled, counts = dict(keyed), Counter(name for name, _ in keyed)
    if not all(counts[key(name)] for name in REQUIRED):
        return False
    for name in map(key, COLUMNS):
        if counts[name] > 1:
            raise InputError(f"Two columns are named {spelled[name].strip()}. Delete one.")
    return any(counts[key(name)] for name in CONTEXTS)


def _checked(table: Table, names: Sequence[str]) -> pd.DataFrame:
    def require(good: pd.Series, problem: str) -> None:
        if not good.all():
            raise InputError(f"{table.where(~good.to_numpy())}: {problem}. Mend or delete the row.")

    text = {name: table.columns[key(name)] for name in names if name != "model"}
    marks = numbers.decimal_marks(table, text, text.keys() - FRACTIONAL)
    rows = pd.DataFrame(
        {n: numbers.floats(text[n], marks[n], "ms" if n == "step_ms" else None) for n in text}
    )
    for name in text:
        most = {"prefill_length_variance": 1e18, "tp": MOST_TP}.get(name, MOST_TOKENS)
        require(rows[name].between(0, most), f"{name} must be a number from 0 to {most:,.0f}")
        if name not in FRACTIONAL:
            require(rows[name] % 1 == 0, f"{name} must be a whole number")
    require(rows.step_ms >= 1e-6, "step_ms must be above 0")
    require(rows.prefill_requests + rows.decode_requests >= 1, "the step holds no request")
    prefills, tokens = rows.prefill_requests, rows.prefill_tokens
    require((tokens >= prefills) & ((prefills > 0) | (tokens == 0)), "prefill counts disagree")
    if "tp" in rows:
        require(rows.tp >= 1, "tp must be at least 1")
    if "model" in names:
        rows["model"] = table.columns["model"].to_pylist()
        require(rows.model != "", "model is blank")
    return rows


def _samples(rows: pd.DataFrame) -> list[dict[str, object]]:
    context, variance = (rows.get(name, 0) for name in OPTIONAL)
    prompts, tokens = rows.prefill_requests.clip(lower=1), rows.prefill_tokens
    # Exact for one prompt. For several, the variance describes chunks only if none has context.
    # Stored runs are known by a digest of these very numbers, so their rounding must not change.
    spread = np.where(context == 0, prompts * variance, 0)
    squares = (tokens**2 / prompts + spread).clip(upper=tokens**2)
    pairs = (tokens * context / prompts + squares / 2).where(tokens > prompts, 0.0)
    decode_context = next(rows[name] for name in CONTEXTS if name in rows)
    samples = rows[REQUIRED[:3]].assign(kv_tokens=decode_context + context).round().astype(int)
    samples = samples.assign(pairs=pairs, step_ms=rows.step_ms, status="ok")
    records: list[dict[str, object]] = samples.assign(position=range(len(rows))).to_dict("records")
    return records
