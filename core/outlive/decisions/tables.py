from sqlalchemy import Column, Double, Index, LargeBinary, Table, Text

from outlive.db import Payload, metadata
from outlive.db.schema import partial_index

HEAD = 100
"""How much of a name is indexed: PostgreSQL bounds an index entry."""

# A row is written with what it tells of, and goes when its run, its effect or its user does.
# One without a run is also pruned by its age.
decisions = Table(
    "outlive_decisions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("at", Double, nullable=False),
    Column("actor", Text, nullable=False),
    Column("actor_head", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("about", LargeBinary, nullable=False),  # see `queries.key_of`
    Column("subject", Text, nullable=False),
    Column("name", Text),
    Column("run", LargeBinary),
    Column("run_id", Text),
    Column("user_key", LargeBinary),
    Column("detail", Payload),
    Index(None, "tenant", "at"),
    Index(None, "tenant", "actor_head", "at"),
    Index(None, "tenant", "action", "at"),
    Index(None, "about", "at"),
    info={"run": "run"},
)
for _name in ("run", "user_key"):
    partial_index(decisions.c[_name], where=decisions.c[_name].is_not(None))
