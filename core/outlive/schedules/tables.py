from sqlalchemy import Boolean, Column, Double, Index, LargeBinary, Table, Text

from outlive.db import Payload, metadata
from outlive.db.schema import partial_index

schedules = Table(
    "outlive_schedules",
    metadata,
    Column("key", LargeBinary, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("agent", Text, nullable=False),
    Column("cron", Text),
    Column("timezone", Text),
    Column("every", Double),
    Column("at", Double),
    Column("thread", Text),
    Column("user_id", Text),
    Column("user_key", LargeBinary),
    Column("input", Payload, nullable=False),
    Column("data", Payload, nullable=False),
    Column("due_at", Double),
    Column("last_run_id", Text),
    # NULL unless it is paused, and then whether it had an occurrence ahead. `due_at` is NULL then.
    Column("paused", Boolean),
    # For `run_now`, in a process without the code: of the agent that last declared or served it.
    Column("version", Text),
    Column("framework", Text),
    Column("traceparent", Text),  # the OpenTelemetry span that last declared it
    Column("declared_by", LargeBinary),  # the run that last declared it, if it is due only once
    Index(None, "due_at"),
    Index(None, "tenant"),
)
partial_index(schedules.c.declared_by, where=schedules.c.declared_by.is_not(None))
partial_index(schedules.c.user_key, where=schedules.c.user_key.is_not(None))
