"""Checkpoints, their writes, and the content that both are made of."""

from sqlalchemy import BigInteger, Column, Index, Integer, LargeBinary, Table, Text

from outlive.db import Payload, metadata
from outlive.db.schema import partial_index

checkpoints = Table(
    "outlive_checkpoints",
    metadata,
    Column("thread", LargeBinary, primary_key=True),
    Column("slot", LargeBinary, primary_key=True),  # digest of the namespace and the id
    Column("space", LargeBinary, nullable=False),  # digest of the namespace
    Column("seq", BigInteger, nullable=False),
    Column("namespace", Text, nullable=False),
    Column("id", LargeBinary, nullable=False),  # bytes, so that no collation decides their order
    Column("parent", Text),
    Column("run_key", LargeBinary),
    # NULL on a removed checkpoint that is kept only because a later one is replayed from it.
    Column("metadata", Payload),
    Column("contents", Payload, nullable=False),
    Index(None, "thread", "space", "seq"),
    info={"thread": "thread"},
)
partial_index(checkpoints.c.run_key, where=checkpoints.c.run_key.is_not(None))

# A write can arrive before its checkpoint, so nothing may take it for an orphan.
writes = Table(
    "outlive_checkpoint_writes",
    metadata,
    Column("thread", LargeBinary, primary_key=True),
    Column("slot", LargeBinary, primary_key=True),
    Column("task", Text, primary_key=True),
    Column("position", Integer, primary_key=True, autoincrement=False),
    Column("payload", Payload, nullable=False),
    info={"thread": "thread"},
)

pieces = Table(
    "outlive_checkpoint_pieces",
    metadata,
    Column("thread", LargeBinary, primary_key=True),
    Column("digest", LargeBinary, primary_key=True),
    Column("payload", Payload, nullable=False),
    info={"thread": "thread"},
)

logs = Table(
    "outlive_checkpoint_logs",
    metadata,
    Column("thread", LargeBinary, primary_key=True),
    Column("key", LargeBinary, primary_key=True),
    Column("payload", Payload, nullable=False),
    info={"thread": "thread"},
)

# Outlives its thread, so that a run that is still going cannot bring the thread back.
# It holds digests only.
tombstones = Table(
    "outlive_checkpoint_tombstones",
    metadata,
    Column("thread", LargeBinary, primary_key=True),
    Column("slots", LargeBinary, nullable=False),
)
