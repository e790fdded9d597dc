from datetime import datetime

from outlive.db.records import Record
from outlive.errors import OutliveError

PREVIEW = 200


class Thread(Record):
    id: str
    tenant: str
    user: str | None
    framework: str
    preview: str
    """The start of the latest thing that the user or the agent has said."""
    run_id: str | None
    """The run that has the turn: it is queued, running or waiting."""
    origin: str | None
    """If it is a fork: the thread with which its line of forks began."""
    created_at: datetime
    updated_at: datetime
    damaged: tuple[str, ...] = ()
    """The fields that could not be read, and are empty."""


class ThreadExists(OutliveError):
    """A fork's name is taken. Nothing was changed."""
