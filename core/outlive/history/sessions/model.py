"""What goes into a session and what comes out of it."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

from outlive.errors import NotFound, OutliveError


class SessionExists(OutliveError):
    """The app and user already have a session with this id."""


class SessionMissing(NotFound):
    """The session was never created, or has been deleted."""


class SessionChanged(OutliveError):
    """The session has been written to since the writer read it."""


class Scope(IntEnum):
    """Who shares a piece of state."""

    SESSION = 0
    APP = 1
    USER = 2


State: TypeAlias = Mapping[tuple[Scope, str], Any]


class Entry(NamedTuple):
    """An item to append. Equal content is the same item, and is stored once."""

    content: bytes
    stamp: float
    changes: State
    what: str
    """Names the item in an error."""


class StoredSession(NamedTuple):
    name: str
    user: str
    revision: int
    """Rises by one with each item."""
    stamp: float
    state: State
    items: list[bytes]


class Appended(NamedTuple):
    revision: int
    """What the writer holds now."""
    added: list[bool]
    """For each entry, whether it came after the revision that the writer held before."""
