"""What a run leaves behind, and its file: one JSON line for the run, then one for each step."""

import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol, Self

from calibration.harness.shapes import BatchShape
from planner.catalog.model import KvCacheDtype, Quantization
from planner.errors import InputError

FORMAT = 1
# Of how PyTorch's steps are timed. Runs that name none sorted for top-p, let random weights choose
# their experts, and left the write to the KV cache out of attention's time.
REVISION = 2
KIND = "servecast-steps"
# Statuses of samples with a time. A REPLAYED step tests the fit, and is no part of it.
OK, REPLAYED = "ok", "replayed"


@dataclass(frozen=True)
class Header:
    setup: str  # a digest of all that must be equal for a run to resume
    started: str
    gpu: str
    device: str
    driver: str | None
    engine: str
    model: str
    tp: int
    quantization: Quantization
    kv_cache_dtype: KvCacheDtype
    details: dict[str, Any]


@dataclass(frozen=True)
class Sample:
    """The columns of `planner.store.tables.StepSample`. Times are of one shard, with all layers."""

    shape: str
    status: str
    prefill_requests: int
    prefill_tokens: int
    decode_requests: int
    kv_tokens: int
    pairs: float
    window_kv_tokens: int | None = None
    window_pairs: float | None = None
    bytes_moved: float | None = None
    flops: float | None = None
    step_ms: float | None = None
    attention_ms: float | None = None
    spread: float | None = None
    repeats: int | None = None

    @classmethod
    def untimed(cls, shape: BatchShape, status: str, window: int) -> Self:
        work, decodes = shape.work(window), shape.decodes
        return cls(
            shape=str(shape),
            status=status,
            prefill_requests=work.prefills,
            prefill_tokens=work.tokens - decodes,
            decode_requests=decodes,
            kv_tokens=work.kv_tokens,
            pairs=work.pairs,
            window_kv_tokens=work.window_kv_tokens if window else None,
            window_pairs=work.window_pairs if window else None,
        )


class SampleLog(Protocol):
    """Where samples go as they are taken."""

    def resume(self, header: Header) -> set[str]:
        """Start a run, or continue the one with this set-up. Returns the shapes that it holds."""

    def append(self, sample: Sample) -> None: ...


class FileLog:
    def __init__(self, path: Path) -> None:
        self.path = path

    def resume(self, header: Header) -> set[str]:
        if not self.path.exists() or not self.path.stat().st_size:
            self._write(json.dumps({"kind": KIND, "format": FORMAT, **asdict(header)}))
            return set()
        earlier, *samples = read_lines(self.path)
        if earlier.get("setup") != header.setup:
            raise InputError(
                f"{self.path} holds a run of another set-up ({earlier.get('model')} at TP "
                f"{earlier.get('tp')} on {earlier.get('device')}, {earlier.get('engine')}). "
                "Repeat its options to resume it, or choose another --out."
            )
        whole, _, last = self.path.read_bytes().rpartition(b"\n")
        if _record(last):
            self._write("")
        else:
            os.truncate(self.path, len(whole) + 1)  # drop a torn line
        return {str(sample.get("shape")) for sample in samples}

    def append(self, sample: Sample) -> None:
        known = {name: value for name, value in asdict(sample).items() if value is not None}
        self._write(json.dumps(known))

    def _write(self, line: str) -> None:
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(line + "\n")
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise InputError(
                f"Cannot write {self.path}: {error.strerror}. Choose another --out."
            ) from None


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The header, then the samples. A last line that a kill cut short is left out."""
    try:
        lines = path.read_bytes().split(b"\n")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    records = []
    for number, line in enumerate(lines, 1):
        record = _record(line)
        if number == 1 and not (record and record.get("kind") == KIND):
            break
        if record is not None:
            records.append(record)
        elif line.strip() and number < len(lines):
            raise InputError(f"{path}, line {number}, is not a JSON object. Delete that line.")
    if not records:
        raise InputError(f"{path} was not written by the harness. Name another file.")
    if records[0].get("format") != FORMAT:
        raise InputError(f"{path} was written by a newer servecast. Upgrade this one.")
    return records


def _record(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) else None


def achieved(samples: Iterable[Sample]) -> dict[str, float]:
    """The best rates that whole steps reached."""
    timed = [(s.bytes_moved or 0, s.flops or 0, s.step_ms) for s in samples if s.step_ms]
    return {
        "step_gb_s": max((moved / ms / 1e6 for moved, _, ms in timed), default=0),
        "step_tflops": max((flops / ms / 1e9 for _, flops, ms in timed), default=0),
    }


def beside(rates: dict[str, float]) -> list[tuple[str, str]]:
    """The rates that steps achieved, in words, beside the device's own."""
    bandwidth = "steps read up to {step_gb_s:,.0f} GB/s; a plain copy moves {copy_gb_s:,.0f}"
    compute = "steps reach {step_tflops:.3g} TFLOP/s; a large matrix product {matmul_tflops:.3g}"
    return [("Bandwidth", bandwidth.format(**rates)), ("Compute", compute.format(**rates))]
