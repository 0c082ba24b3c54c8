"""The schema. A change here needs a migration in `migrations/versions/`, and a new `REVISION`."""

from datetime import UTC, datetime
from typing import Any

from sqlalchemy import JSON, BigInteger, Dialect, Double, ForeignKey, MetaData, Text, TypeDecorator
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column
from sqlalchemy.types import DateTime

from planner.cost.profile import Profile

REVISION = "0001"  # revisions are numbered, so that an older database is told from a newer one


def now() -> datetime:
    return datetime.now(UTC)


class UtcTime(TypeDecorator[datetime]):
    """SQLite keeps no time zone, so both databases hold UTC without one."""

    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value.astimezone(UTC).replace(tzinfo=None) if value else None

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value.replace(tzinfo=UTC) if value else None


class Base(DeclarativeBase):
    # SQLite can alter only those constraints that have names.
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_name)s",
            "ix": "ix_%(table_name)s_%(column_0_name)s",
        }
    )
    type_annotation_map = {str: Text, float: Double, datetime: UtcTime, dict[str, Any]: JSON}  # noqa: RUF012


class Run(Base):
    """Measurements from one source, on one set-up."""

    __tablename__ = "runs"

    id: Mapped[int] = mapped_column(primary_key=True)
    digest: Mapped[str] = mapped_column(unique=True)  # of the content; a second import matches it
    kind: Mapped[str]  # "steps" or "kernels"
    origin: Mapped[str]  # the file or command that the samples came from
    gpu: Mapped[str]  # the catalog's key, or "cpu"
    device: Mapped[str | None]  # as the driver names it
    driver: Mapped[str | None]
    engine: Mapped[str]  # whose kernels were timed, with the version
    model: Mapped[str | None]
    tp: Mapped[int | None]
    quantization: Mapped[str | None]
    kv_cache_dtype: Mapped[str | None]
    details: Mapped[dict[str, Any]] = mapped_column(default=dict)  # versions, checks, caveats
    created_at: Mapped[datetime] = mapped_column(default=now)
    updated_at: Mapped[datetime] = mapped_column(default=now)  # last imported or measured


class StepSample(Base):
    """One whole step. Counts are sums over its requests, as `planner.cost.work.Work` defines."""

    __tablename__ = "step_samples"

    run_id: Mapped[int] = mapped_column(ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True)
    position: Mapped[int] = mapped_column(primary_key=True)  # in the order of measurement
    shape: Mapped[str | None]  # every request's length, where known
    status: Mapped[str]  # "ok", or why there is no time
    prefill_requests: Mapped[int]
    prefill_tokens: Mapped[int]
    decode_requests: Mapped[int]
    kv_tokens: Mapped[int] = mapped_column(BigInteger)
    pairs: Mapped[float]
    window_kv_tokens: Mapped[int | None] = mapped_column(BigInteger)
    window_pairs: Mapped[float | None]
    bytes_moved: Mapped[float | None]  # the least that the step must read
    flops: Mapped[float | None]
    step_ms: Mapped[float | None]
    attention_ms: Mapped[float | None]  # part of step_ms
    spread: Mapped[float | None]  # interquartile range of the repeats, over their median
    repeats: Mapped[int | None]


class KernelSample(Base):
    """One operation of one layer. Each operation fills the dimensions that it has."""

    __tablename__ = "kernel_samples"

    id: Mapped[int] = mapped_column(primary_key=True)
    run_id: Mapped[int] = mapped_column(ForeignKey("runs.id", ondelete="CASCADE"), index=True)
    op: Mapped[str]
    dtype: Mapped[str]  # of the weights, the KV cache or the message
    kernel: Mapped[str | None]
    variant: Mapped[str | None]  # such as how tokens spread over experts, or graph against eager
    m: Mapped[int | None]  # tokens: of a GEMM, of one attention request, or routed to experts
    n: Mapped[int | None]  # output width, or an expert's intermediate width
    k: Mapped[int | None]  # input width
    batch: Mapped[int | None]
    context: Mapped[int | None]
    heads: Mapped[int | None]
    kv_heads: Mapped[int | None]
    head_dim: Mapped[int | None]
    window: Mapped[int | None]
    experts: Mapped[int | None]
    top_k: Mapped[int | None]
    tp: Mapped[int | None]
    ep: Mapped[int | None]
    elements: Mapped[int | None] = mapped_column(BigInteger)  # of a collective's message
    latency_ms: Mapped[float]


class SavedProfile(Base):
    __tablename__ = "profiles"

    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)
    gpu: Mapped[str] = mapped_column(index=True)
    model: Mapped[str | None]
    tp: Mapped[int | None]
    # The run that it was fitted to, if one.
    run_id: Mapped[int | None] = mapped_column(ForeignKey("runs.id", ondelete="SET NULL"))
    body: Mapped[str]  # `Profile.to_json`
    created_at: Mapped[datetime] = mapped_column(default=now)

    def profile(self) -> Profile:
        return Profile.from_json(self.body, f"The stored profile {self.name!r}")


class SavedPlan(Base):
    __tablename__ = "plans"

    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)
    body: Mapped[dict[str, Any]]
    created_at: Mapped[datetime] = mapped_column(default=now)
