from sqlalchemy import BigInteger, Column, Double, Index, LargeBinary, Table, Text

from outlive.db import Payload, metadata
from outlive.db.schema import one_of
from outlive.waits.model import WaitKind, WaitStatus

waits = Table(
    "outlive_waits",
    metadata,
    Column("id", Text, primary_key=True),  # digest of the slot and of what was shown
    Column("slot", LargeBinary, nullable=False),  # digest of the run and the place that asks
    Column("tenant", Text, nullable=False),
    Column("run", LargeBinary, nullable=False),
    Column("run_id", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("tool", Text),
    Column("event", Text),
    Column("listening", LargeBinary),  # the event's key, while the wait is open
    Column("signal", BigInteger),  # the number of the signal that answered
    Column("shown", Payload, nullable=False),
    Column("terms", Payload),  # the schema of what it accepts, and why it is asked again
    Column("deadline", Double),
    Column("answer", Payload),
    Column("answered_by", Text),
    Column("answered_at", Double),
    Column("created_at", Double, nullable=False),
    one_of("kind", WaitKind),
    one_of("status", WaitStatus),
    # On `run` alone, SQLite would look for a run's open waits among all that are open.
    Index(None, "run", "status", "created_at"),
    Index(None, "listening"),
    Index(None, "tenant", "status", "created_at"),
    Index(None, "status", "created_at"),
    Index(None, "tenant", "created_at"),
    Index(None, "created_at"),
    info={"run": "run"},
)

signals = Table(
    "outlive_signals",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("event_key", LargeBinary, nullable=False),
    Column("event", Text, nullable=False),
    Column("payload", Payload, nullable=False),
    Column("created_at", Double, nullable=False),
    Index(None, "event_key", "number"),
)
