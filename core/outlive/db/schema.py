"""The metadata that every table joins, and the database layer's own tables.

Columns are text, integers, doubles, booleans and bytes only, so that values pass to and from the
drivers unconverted. Times are seconds since 1970 on the database's clock.
"""

from collections.abc import Iterable
from enum import StrEnum
from typing import Any

from sqlalchemy import (
    BigInteger,
    CheckConstraint,
    Column,
    ColumnElement,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    literal_column,
)

BUILD = 2
"""The newest schema revision that this code knows."""

VERSION_TABLE = "outlive_schema_version"
"""Alembic's, so it is not among the declared tables."""

OLDEST_BESIDE = 2
"""The least `oldest_build` of a ledger that this build has made or written to (`older_builds`)."""
MOVED = 2**31 - 1
"""As `oldest_build`, it shuts every build out of a ledger whose records went elsewhere."""
FILLING = MOVED - 1
"""Likewise, out of one whose records have not all arrived."""

metadata = MetaData(
    naming_convention={
        "pk": "%(table_name)s_pk",
        "ix": "%(table_name)s_%(column_0_N_name)s_ix",
        "uq": "%(table_name)s_%(column_0_N_name)s_uq",
        "ck": "%(table_name)s_%(constraint_name)s_ck",
    }
)


class Payload(LargeBinary):
    """The type of a column that holds what `store.seal` or `store.pack` made.

    In an encrypted database, transactions encrypt it for its row's primary key and decrypt it.
    """


class Secret(Payload):
    """A payload that is encrypted in any database, so that writing one needs a key."""


meta = Table(
    "outlive_meta",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("oldest_build", Integer, nullable=False),
    Column("encryption", Text),  # a `cipher.KeysInUse`; NULL while payloads are written plain
    Column("coverage", Text),  # a `cipher.Coverage`; NULL if an older build turned encryption on
    Column("namespaces", Text),  # which of LangGraph's are a user's: see `memory.namespaces`
    Column("handlers", Text),  # who is told of what; here because every write reads this row
    Column("large", Text),  # a `large.record.Record`; NULL until there is a large value or a store
    Column("shards", Integer),  # how many the ledger has, if it has several
    Column("shard", Integer),  # which of them this is; NULL in the first
    Column("move", Text),  # how far `outlive migrate --from` has got; see `operating.moving`
)

# Only the first of several shards has rows here. See `setup` and `shard_activity`.
shards = Table(
    "outlive_shards",
    metadata,
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("stirred_until", Double, nullable=False),
)

# PostgreSQL only: each connection's latest write, read back when the reply to a COMMIT is lost.
commits = Table(
    "outlive_commits",
    metadata,
    Column("writer", Text, primary_key=True),
    Column("number", BigInteger, nullable=False),
    Column("at", Double, nullable=False),
)


def partial_index(*columns: Column[Any], where: ColumnElement[bool], unique: bool = False) -> None:
    """Index the rows for which `where` holds.

    `declared.py` hands the condition to the dialects. Naming them here would import them both,
    which takes half as long as importing the rest of Outlive.
    """
    Index(None, *columns, unique=unique, info={"where": where})


def hash_index(column: Column[Any], *, where: ColumnElement[bool] | None = None) -> None:
    """For equality on a user's text, which may be too long for an entry of PostgreSQL's B-tree."""
    Index(None, column, info={"using": "hash"} | ({} if where is None else {"where": where}))


def spelled(words: Iterable[str]) -> list[ColumnElement[str]]:
    """For the condition of a partial index, which a planner cannot match with parameters."""
    return [literal_column(f"'{word}'") for word in sorted(words)]


def one_of(column: str, states: type[StrEnum]) -> CheckConstraint:
    listed = ", ".join(f"'{state}'" for state in states)
    return CheckConstraint(f"{column} IN ({listed})", name=column)
