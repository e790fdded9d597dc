"""Memories and their indexes. Any table with `info={"shelf": ...}` is emptied with its shelf."""

from sqlalchemy import (
    ARRAY,
    REAL,
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    Table,
    Text,
)

from outlive.db import Payload, metadata
from outlive.db.schema import hash_index, partial_index

SPACE_START = 200
SLOTS = 2**20
"""How many slots each new memory reserves, for the turns that may follow it."""

# Whoever changes what is on a shelf holds the lock on its row.
shelves = Table(
    "outlive_memory_shelves",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("key", LargeBinary, nullable=False, unique=True),
    Column("tenant", Text, nullable=False),
    Column("space", Text, nullable=False),
    # As much of the space as an index entry holds, in the order of code points.
    Column("space_start", Text().with_variant(Text(collation="C"), "postgresql"), nullable=False),
    Column("user_id", Text),
    Column("user_key", LargeBinary),
    Column("last_seq", BigInteger, nullable=False),
    Column("size", BigInteger, nullable=False),  # how many memories have words in the index
    Column("words", BigInteger, nullable=False),  # and how many words they have together
    Column("has_turns", Boolean, nullable=False),
    Column("folded_user", LargeBinary),  # the `folded_key` of its user
    Index(None, "tenant", "space_start"),
    Index(None, "user_key"),
    info={"shelf": "id"},
)
partial_index(*shelves.c["folded_user", "user_key"], where=shelves.c.folded_user.is_not(None))

memories = Table(
    "outlive_memories",
    metadata,
    Column("shelf", BigInteger, primary_key=True),
    # Consecutive for the turns of a conversation, and far apart otherwise.
    Column("slot", BigInteger, primary_key=True),
    Column("seq", BigInteger, nullable=False),
    Column("key", LargeBinary, nullable=False, unique=True),
    Column("conversation", LargeBinary),
    Column("exchange", LargeBinary),
    Column("alias", LargeBinary),
    Column("version", BigInteger, nullable=False),
    Column("category", Text),
    Column("run_id", Text),
    Column("thread", Text),
    Column("created_at", Double, nullable=False),
    Column("updated_at", Double, nullable=False),
    Column("expires_at", Double),
    Column("slides_by", Double),  # the lifetime that a read may start anew
    Column("terms", LargeBinary, nullable=False),  # as indexed, whatever the stemmer does today
    Column("words", BigInteger, nullable=False),
    Column("payload", Payload),  # NULL where a conversation only keeps a turn's place
    info={"shelf": "shelf"},
)
for _column in (memories.c.conversation, memories.c.alias, memories.c.expires_at):
    partial_index(_column, where=_column.is_not(None))
hash_index(memories.c.run_id, where=memories.c.run_id.is_not(None))

versions = Table(
    "outlive_memory_versions",
    metadata,
    Column("shelf", BigInteger, primary_key=True),
    Column("slot", BigInteger, primary_key=True),
    Column("version", BigInteger, primary_key=True),
    Column("run_id", Text),
    Column("thread", Text),
    Column("updated_at", Double, nullable=False),
    Column("payload", Payload, nullable=False),
    info={"shelf": "shelf"},
)

postings = Table(
    "outlive_memory_postings",
    metadata,
    Column("shelf", BigInteger, primary_key=True),
    Column("term", BigInteger, primary_key=True),
    Column("block", BigInteger, primary_key=True),
    Column("entries", LargeBinary, nullable=False),
    sqlite_with_rowid=False,
    info={"shelf": "shelf"},
)

embedders = Table(
    "outlive_memory_embedders",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("probe", LargeBinary, nullable=False),  # its vector for one fixed sentence
)

vectors = Table(
    "outlive_memory_vectors",
    metadata,
    Column("shelf", BigInteger, primary_key=True),
    Column("slot", BigInteger, primary_key=True),
    Column("embedder", Integer, primary_key=True),
    Column("part", Integer, primary_key=True),
    # pgvector casts from real[], so the schema is the same with and without the extension.
    Column("vector", LargeBinary().with_variant(ARRAY(REAL), "postgresql"), nullable=False),
    # An encrypted ledger has it here instead, and the embedder's number negated. So an older build
    # passes over the row in a search, and yet removes it with its memory.
    Column("sealed", Payload),
    info={"shelf": "shelf"},
)

# The first answer to a write that may be repeated. It holds no memory's text.
receipts = Table(
    "outlive_memory_receipts",
    metadata,
    Column("key", LargeBinary, primary_key=True),
    Column("user_key", LargeBinary, index=True),
    Column("run", LargeBinary, index=True),  # set if only this run's replay can repeat the write
    Column("request", LargeBinary),
    Column("answer", Payload, nullable=False),
    info={"run": "run"},
)
