from sqlalchemy import Column, Double, Index, LargeBinary, Table, Text

from outlive.db import Payload, metadata
from outlive.db.schema import partial_index

# A row is written with what it tells of, and goes when its run, its effect or its user does.
decisions = Table(
    "outlive_decisions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("at", Double, nullable=False),
    Column("actor", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("about", LargeBinary, nullable=False),  # digest of its subject
    Column("subject", Text, nullable=False),
    Column("name", Text),
    Column("run", LargeBinary),
    Column("run_id", Text),
    Column("user_key", LargeBinary),
    Column("detail", Payload),
    Index(None, "tenant", "at"),
    Index(None, "about", "at"),
    info={"run": "run"},
)
for _name in ("run", "user_key"):
    partial_index(decisions.c[_name], where=decisions.c[_name].is_not(None))
