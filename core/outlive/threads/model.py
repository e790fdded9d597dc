from datetime import datetime

from outlive.db.records import Record
from outlive.errors import OutliveError

PREVIEW = 200


class Thread(Record):
    """One conversation, as `ledger.threads` describes it."""

    id: str
    tenant: str
    user: str | None
    """Whose it is. A thread belongs to its first user and its first framework."""
    framework: str
    preview: str
    """The first 200 characters of the latest thing that the user or the agent has said."""
    run_id: str | None
    """The id of the run that has the turn, if one is queued, running or waiting."""
    origin: str | None
    """If it is a fork: the thread with which its line of forks began."""
    created_at: datetime
    updated_at: datetime
    damaged: tuple[str, ...] = ()
    """The fields that could not be read, and are empty."""


class ThreadExists(OutliveError):
    """The id that was given for a fork is taken. Nothing was changed."""
