"""Sessions: threads within an app and a user, with scoped state and revision checks."""

from outlive.history.sessions.model import (
    Appended,
    Entry,
    Scope,
    SessionChanged,
    SessionExists,
    SessionMissing,
    State,
    StoredSession,
)
from outlive.history.sessions.service import Sessions

__all__ = [
    "Appended",
    "Entry",
    "Scope",
    "SessionChanged",
    "SessionExists",
    "SessionMissing",
    "Sessions",
    "State",
    "StoredSession",
]
