"""The one-time ids that have been spent.

A row holds digests only, and stays for good: a token with its id may be signed at any later time.
"""

from sqlalchemy import Column, Double, LargeBinary, Table

from outlive.db import metadata

spent = Table(
    "outlive_spent_tokens",
    metadata,
    Column("key", LargeBinary, primary_key=True),
    Column("claim", LargeBinary),  # digest of the spender's own id, if it may come again
    Column("spent_at", Double, nullable=False),
)
