"""Threads and their items.

Any table whose rows go when their thread does names the column with the thread's key in
`info={"thread": ...}`.
"""

from sqlalchemy import BigInteger, Column, Double, Index, LargeBinary, Table, Text

from outlive.db import Payload, metadata
from outlive.db.schema import hash_index, partial_index

# Sorts by code point on both databases, as Python does.
_Name = Text().with_variant(Text(collation="C"), "postgresql")

threads = Table(
    "outlive_threads",
    metadata,
    Column("key", LargeBinary, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("framework", Text, nullable=False),
    Column("app", Text, nullable=False),
    Column("app_key", LargeBinary, nullable=False),  # digest of the three columns above
    Column("name", _Name, nullable=False),
    Column("user_id", _Name),
    Column("user_key", LargeBinary),
    Column("revision", BigInteger, nullable=False),
    Column("last_seq", BigInteger, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("updated_at", Double, nullable=False),
    Column("stamp", Double, nullable=False),  # the writer's own time of its latest change
    Column("folded", LargeBinary),  # the `folded_key` of its name
    Column("folded_user", LargeBinary),
    Index(None, "app_key"),
    Index(None, "tenant", "updated_at"),
    Index(None, "user_key"),
    info={"thread": "key"},
)
hash_index(threads.c.name)
partial_index(threads.c.folded, where=threads.c.folded.is_not(None))
partial_index(*threads.c["folded_user", "user_key"], where=threads.c.folded_user.is_not(None))

items = Table(
    "outlive_items",
    metadata,
    Column("thread", LargeBinary, primary_key=True),
    Column("seq", BigInteger, primary_key=True),
    Column("ref", LargeBinary),  # digest of what makes the item the same item to its writer
    Column("stamp", Double),  # the writer's own time, for filters and never for order
    Column("payload", Payload, nullable=False),
    info={"thread": "thread"},
)
partial_index(items.c.thread, items.c.ref, where=items.c.ref.is_not(None), unique=True)
