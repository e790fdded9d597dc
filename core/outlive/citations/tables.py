from sqlalchemy import BigInteger, Column, Double, Index, LargeBinary, Table, Text

from outlive.db import Payload, metadata
from outlive.db.schema import hash_index, partial_index

# From a thread's first citation on: each citation, each cited result and each reply, in order.
# It is the thread's and not its runs', because history outlives pruned runs, and is forked.
citations = Table(
    "outlive_citations",
    metadata,
    Column("turn", LargeBinary, primary_key=True),
    Column("seq", BigInteger, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("run_id", Text, nullable=False),
    Column("user_key", LargeBinary),
    Column("source", LargeBinary),  # of a citation: a digest of what was cited
    Column("since", Double),  # of a citation: when the run that read the source was accepted
    Column("seen", BigInteger),  # of a reply: the latest revocation that its request heeded
    Column("about", Payload),  # how its messages are recognized; NULL once the thread is gone
    Index(None, "user_key"),
)
partial_index(citations.c.source, where=citations.c.source.is_not(None))
hash_index(citations.c.run_id)

revocations = Table(
    "outlive_revocations",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("number", BigInteger, primary_key=True),  # in the order of their commits
    Column("source", LargeBinary, nullable=False),
    Column("user_key", LargeBinary),  # NULL for everyone
    Column("actor", Text),
    Column("at", Double, nullable=False),
    Index(None, "source"),
)
partial_index(revocations.c.user_key, where=revocations.c.user_key.is_not(None))
