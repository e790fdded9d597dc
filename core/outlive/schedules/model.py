from datetime import datetime, timedelta
from typing import Any

from outlive.db.records import Record


class Schedule(Record):
    """A stored rule that starts runs at set times, from `Durable.schedule`."""

    name: str
    tenant: str
    agent: str
    cron: str | None
    timezone: str | None
    every: timedelta | None
    at: datetime | None
    input: Any
    data: Any
    thread: str | None
    user: str | None
    next_at: datetime | None
    """None while it is paused, and once a one-off time has passed."""
    last_run_id: str | None
    paused: bool = False
    damaged: tuple[str, ...] = ()
    """The fields that could not be read, and are empty."""
