"""The tables of large values. A part and an object belong to a tenant, and a hold to its part."""

from enum import StrEnum

from sqlalchemy import BigInteger, Column, Double, Index, LargeBinary, Table, Text

from outlive.db.schema import metadata, one_of

# Only rows of its own tenant name a part, so it belongs in that tenant's shard.
parts = Table(
    "outlive_parts",
    metadata,
    Column("key", LargeBinary, primary_key=True),  # random, so one that is gone never comes back
    Column("tenant", Text, nullable=False),
    Column("digest", LargeBinary, nullable=False),  # of its tenant and content; keyed if encrypted
    Column("header", LargeBinary, nullable=False),  # of the key that encrypted it; empty if plain
    Column("size", BigInteger, nullable=False),  # as stored
    Column("object", Text),  # random too. NULL if the bytes are in `content`
    Column("content", LargeBinary),  # what the object would hold, so either moves without a key
    Index(None, "digest"),
)

# Which row names which part. It belongs in the shard of the part whose key is `part`.
holds = Table(
    "outlive_holds",
    metadata,
    Column("key", LargeBinary, primary_key=True),  # digest of `place`
    Column("part", LargeBinary, primary_key=True),
    Column("place", Text, nullable=False),  # JSON: the row's table, then its primary key
    Index(None, "part"),
)


class Looseness(StrEnum):
    COMING = "coming"
    """Noted before its upload. Only from this state can a part come to name it."""
    GIVEN_UP = "given_up"
    """It took too long. Its upload may yet land, so the note outlasts the object's removal."""
    RELEASED = "released"


# Every object of this ledger that no part names. So the store is never listed, and nothing that
# another ledger has put there is ever removed. It belongs in the shard of its tenant.
loose = Table(
    "outlive_loose_objects",
    metadata,
    Column("name", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("at", Double, nullable=False),
    one_of("state", Looseness),
)
