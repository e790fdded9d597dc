"""What adapters hand over and get back. They encode values themselves; core sees bytes."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from outlive.base.names import check_name, digest
from outlive.errors import OutliveError

MAX_ID = 512  # ids stand in indexes as they are, and PostgreSQL bounds an index entry
MAX_NAMESPACE = 65_536

_digest = functools.lru_cache(512)(digest)  # a step asks for each of its slots several times


class ThreadDeleted(OutliveError):
    """The write continues a history that has been deleted. Nothing was stored."""


class LogConflict(OutliveError):
    """The log already holds another entry in that place. Nothing was stored."""


class Piece(NamedTuple):
    """Some bytes of a value. Made by `pieces.make`."""

    digest: bytes
    sealed: bytes


class Value(NamedTuple):
    """Lists of pieces, and the adapter's own note of how they make up one value."""

    form: str
    parts: Sequence[Sequence[Piece]]


class Pointer(NamedTuple):
    """The first `head` entries of a log."""

    log: str
    head: int


class Entry(NamedTuple):
    label: str
    piece: Piece


class Append(NamedTuple):
    """Entries that take a log from `base` to `head`."""

    log: str
    base: int
    head: int
    entries: Sequence[Entry] = ()
    fork: Pointer | None = None
    """What a new log starts with."""


class Write(NamedTuple):
    """One output of a task. A negative position is overwritten; any other keeps its first copy."""

    path: str
    task: str
    position: int
    channel: str
    value: Value


class Address(NamedTuple):
    """Where a checkpoint is in its thread."""

    namespace: str
    id: str

    @property
    def slot(self) -> bytes:
        check_name(self.id, "The checkpoint's id", limit=MAX_ID, empty=True)
        return _digest(self.namespace, self.id)


def space(namespace: str) -> bytes:
    return _digest(check_name(namespace, "The namespace", limit=MAX_NAMESPACE, empty=True))


@dataclass(frozen=True)
class Draft:
    """A checkpoint to store."""

    address: Address
    parent: str | None
    body: bytes
    metadata: bytes
    versions: Mapping[str, str]
    changed: Mapping[str, Value | Append | None]
    """None stands for an empty channel. Other channels of `versions` are as in the parent."""
    unchanged: Sequence[str] = ()
    """Those other channels that have a value, which is asked for if the parent lacks it."""
    carried: Mapping[str, Append] = field(default_factory=dict)
    """Pointers that did not move."""
    run: str | None = None
    within: Sequence[Address] = ()
    """The checkpoints of other namespaces that this one was started from."""


class Checkpoint(NamedTuple):
    address: Address
    parent: str | None
    body: bytes
    metadata: bytes
    values: dict[str, Value | Pointer]
    writes: list[Write]
    """In the order of path, task and position."""


class Replay(NamedTuple):
    """A channel's last stored value before a checkpoint, and the writes since, oldest first."""

    seed: Value | Pointer | None
    writes: list[Write]
