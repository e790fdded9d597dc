from typing import Any

from sqlalchemy import BigInteger, Column, Double, Index, LargeBinary, Table, Text

from outlive.base.names import printable
from outlive.db import Row, Tx, metadata
from outlive.db.schema import partial_index
from outlive.usage.model import ModelUsage

# Totals are always summed from these rows, so they cannot drift from them.
usage = Table(
    "outlive_usage",
    metadata,
    Column("key", LargeBinary, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("run_id", Text),
    Column("run", LargeBinary),
    Column("user_id", Text),
    Column("user_key", LargeBinary),
    Column("name", Text, nullable=False),
    Column("model_calls", BigInteger, nullable=False),
    Column("input_tokens", BigInteger, nullable=False),
    Column("output_tokens", BigInteger, nullable=False),
    Column("micros", BigInteger, nullable=False),  # a charge, in millionths of the user's unit
    Column("created_at", Double, nullable=False),
    Column("cached_tokens", BigInteger),
    Column("reasoning_tokens", BigInteger),
    Index(None, "tenant", "created_at"),
    Index(None, "run"),
)
partial_index(*usage.c["user_key", "created_at"], where=usage.c.user_key.is_not(None))

# What a run's tree may use, and has used. Summing a tree before each call would take too long.
budgets = Table(
    "outlive_budgets",
    metadata,
    Column("run", LargeBinary, primary_key=True),
    Column("within", LargeBinary),  # the nearest ancestor that has one too
    Column("most_tokens", BigInteger),
    Column("most_model_calls", BigInteger),
    Column("most_micros", BigInteger),
    Column("tokens", BigInteger, nullable=False),
    Column("model_calls", BigInteger, nullable=False),
    Column("micros", BigInteger, nullable=False),
    info={"run": "run"},
)


def of_model_call(tx: Tx, run: Row, key: bytes, used: ModelUsage) -> dict[str, Any]:
    return {
        "key": key,
        "tenant": run.tenant,
        "run_id": run.id,
        "run": run.key,
        "user_id": run.user_id,
        "user_key": run.user_key,
        "name": printable(used.model),
        "model_calls": 1,
        "input_tokens": used.input_tokens,
        "output_tokens": used.output_tokens,
        "cached_tokens": used.cached_tokens,
        "reasoning_tokens": used.reasoning_tokens,
        "micros": 0,
        "created_at": tx.now,
    }
