"""Runs, their samples, profiles and plans."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def optional(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name in names]


def upgrade() -> None:
    op.create_table(
        "runs",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("digest", sa.Text, nullable=False, unique=True),
        *required(sa.Text, "kind", "origin", "gpu", "engine"),
        *optional(sa.Text, "device", "driver", "model", "quantization", "kv_cache_dtype"),
        *optional(sa.Integer, "tp"),
        *required(sa.JSON, "details"),
        *required(sa.DateTime, "created_at", "updated_at"),
    )
    op.create_table(
        "step_samples",
        *required(sa.Integer, "run_id", "position"),
        *optional(sa.Text, "shape"),
        *required(sa.Text, "status"),
        *required(sa.Integer, "prefill_requests", "prefill_tokens", "decode_requests"),
        *required(sa.BigInteger, "kv_tokens"),
        *required(sa.Double, "pairs"),
        *optional(sa.BigInteger, "window_kv_tokens"),
        *optional(sa.Double, "window_pairs", "bytes_moved", "flops"),
        *optional(sa.Double, "step_ms", "attention_ms", "spread"),
        *optional(sa.Integer, "repeats"),
        sa.PrimaryKeyConstraint("run_id", "position"),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], ondelete="CASCADE"),
    )
    op.create_table(
        "kernel_samples",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("run_id", sa.Integer, nullable=False, index=True),
        *required(sa.Text, "op", "dtype"),
        *optional(sa.Text, "kernel", "variant"),
        *optional(sa.Integer, "m", "n", "k", "batch", "context", "heads", "kv_heads", "head_dim"),
        *optional(sa.Integer, "window", "experts", "top_k", "tp", "ep"),
        *optional(sa.BigInteger, "elements"),
        *required(sa.Double, "latency_ms"),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], ondelete="CASCADE"),
    )
    op.create_table(
        "profiles",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("name", sa.Text, nullable=False, unique=True),
        sa.Column("gpu", sa.Text, nullable=False, index=True),
        *optional(sa.Text, "model"),
        *optional(sa.Integer, "tp", "run_id"),
        *required(sa.Text, "body"),
        *required(sa.DateTime, "created_at"),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], ondelete="SET NULL"),
    )
    op.create_table(
        "plans",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("name", sa.Text, nullable=False, unique=True),
        *required(sa.JSON, "body"),
        *required(sa.DateTime, "created_at"),
    )
