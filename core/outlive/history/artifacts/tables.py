"""Artifacts, a row for each version."""

from sqlalchemy import BigInteger, Column, Double, Index, LargeBinary, Table, Text

from outlive.db import Payload, metadata

artifacts = Table(
    "outlive_artifacts",
    metadata,
    Column("scope", LargeBinary, primary_key=True),  # the key of a thread, or of a user in an app
    Column("file", LargeBinary, primary_key=True),  # digest of the name
    Column("version", BigInteger, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("user_key", LargeBinary, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("name", Payload, nullable=False),
    Column("details", Payload, nullable=False),
    Column("content", Payload, nullable=False),  # last, so that a listing does not read it
    Index(None, "user_key"),
    info={"thread": "scope"},
)
