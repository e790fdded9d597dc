from sqlalchemy import BigInteger, Column, Double, Index, Integer, LargeBinary, Table, Text

from outlive.db import Payload, metadata
from outlive.db.schema import partial_index

# Sorts by code point on both databases, as the SDK's page tokens expect.
_Name = Text().with_variant(Text(collation="C"), "postgresql")

tasks = Table(
    "outlive_a2a_tasks",
    metadata,
    Column("key", LargeBinary, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("scope", LargeBinary, nullable=False),  # digest of the tenant, the agent and the owner
    Column("id", _Name, nullable=False),
    Column("context", LargeBinary, nullable=False),  # digest of the context's id
    Column("user_key", LargeBinary),
    Column("state", Integer, nullable=False),
    # The status's own time. In one column of nanoseconds, some valid times would overflow.
    Column("seconds", BigInteger, nullable=False),
    Column("nanos", Integer, nullable=False),
    Column("task", Payload, nullable=False),
    Column("ended_at", Double),  # NULL while the task is open
    Index(None, "scope", "seconds", "nanos"),
    Index(None, "user_key"),
)
partial_index(*tasks.c["tenant", "ended_at"], where=tasks.c.ended_at.is_not(None))
