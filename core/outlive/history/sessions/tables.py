"""Scoped state, a row for each name, so that a change never reads or rewrites its neighbours."""

from sqlalchemy import BigInteger, Column, Index, LargeBinary, Table, Text

from outlive.db import Payload, metadata

INITIAL = -1
"""The position of a row that holds what a session began with, and is no part of its state."""

state = Table(
    "outlive_state",
    metadata,
    Column("scope", LargeBinary, primary_key=True),  # the key of an app, a user in it, or a thread
    Column("name", LargeBinary, primary_key=True),  # a digest; the name itself is in the payload
    Column("tenant", Text, nullable=False),
    Column("user_key", LargeBinary),
    Column("position", BigInteger, nullable=False),  # keeps names in the order first set
    Column("adopted", LargeBinary),  # digest of the value that an import last brought
    Column("payload", Payload, nullable=False),
    Index(None, "user_key"),
    info={"thread": "scope"},
)
