import sys
from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

from outlive.base.names import digest
from outlive.db.records import Record, positive
from outlive.errors import OutliveError

DEFAULT_SPACE = "default"
DEFAULT_IMPORTANCE = 0.5
MAX_SPACE = 4096


def check_limit(limit: object) -> int:
    return positive(limit, "limit", sys.maxsize)


class Memory(Record):
    """A piece of text that outlives every run and thread. It belongs to a user and a space."""

    id: str
    ref: str | None
    """Your own name for it, unique for its user and space."""
    text: str
    user: str | None
    space: str
    category: str | None
    importance: float
    """From 0 to 1. `recall` can filter by it, and does not rank by it."""
    metadata: dict[str, Any]
    run_id: str | None
    """The run that wrote this version."""
    thread: str | None
    """The thread in which this version was learned."""
    version: int
    """Pass it as `if_version=` to write only if nobody else has written since."""
    happened_at: datetime | None
    """The time that it tells of."""
    created_at: datetime
    updated_at: datetime
    expires_at: datetime | None
    score: float | None = None
    """Set by `recall`. Higher is better, and it compares only within one answer."""
    damaged: tuple[str, ...] = ()
    """The fields that could not be read, and are empty."""


class Shelf(NamedTuple):
    """The memories of one user in one space. Each is ranked against these alone."""

    tenant: str
    space: str
    user: str | None

    @property
    def key(self) -> bytes:
        return digest("shelf", *self)

    def key_of(self, name: str) -> bytes:
        return digest("memory", *self, name)


class Shelves(NamedTuple):
    """Several shelves: one user's or everyone's, whose space starts so, and that `test` accepts."""

    user: str | None
    space_start: str
    test: Callable[[Shelf], bool]


class Found(NamedTuple):
    """A memory, with what only an adapter needs."""

    memory: Memory
    name: str
    """Its ref, or the name that it was given for lack of one."""
    native: dict[str, Any]
    """What a framework needs to give it back as it was, under that framework's name."""
    sliding: bool


class MemoryConflict(OutliveError):
    """A write expected another version, or its key is another batch's. Nothing was stored."""


class EmbeddingFailed(OutliveError):
    """The embedder raised, or did not return one vector for each text."""
