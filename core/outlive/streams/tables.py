from sqlalchemy import BigInteger, Column, LargeBinary, Table, Text

from outlive.db import Payload, metadata

# Text that a model has produced for a reply that is not yet recorded. A reply's rows go in the
# transaction that records it, and all of a run's go when its attempt ends.
drafts = Table(
    "outlive_drafts",
    metadata,
    Column("run", LargeBinary, primary_key=True),
    Column("number", BigInteger, primary_key=True),  # the run's `drafted` after this row
    Column("draft", Text, nullable=False),
    Column("payload", Payload),  # the agent, an offset and the text from there; NULL if given up
    info={"run": "run"},
)
