"""What the payload columns hold."""

import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from outlive.db import Store
from outlive.db.damage import unreadable
from outlive.history.checkpoints.model import Pointer, Value, Write
from outlive.history.checkpoints.pieces import Content, Name

_dumps = json.JSONEncoder(separators=(",", ":")).encode


@dataclass
class Contents:
    """A checkpoint's channels and the adapter's own record of it."""

    versions: dict[str, str] = field(default_factory=dict)
    names: dict[str, Name] = field(default_factory=dict)
    pointers: dict[str, Pointer] = field(default_factory=dict)
    body: bytes = b""

    def pack(self, store: Store) -> bytes:
        head = _dumps([self.versions, self.names, self.pointers]).encode()
        # Too short for the envelope to compress, but mostly repeated versions.
        return store.seal(zlib.compress(head + b"\n" + self.body, 1), "The checkpoint")

    @classmethod
    def unpack(cls, store: Store, stored: bytes) -> Self:
        try:
            head, _, body = zlib.decompress(store.unseal(stored)).partition(b"\n")
        except zlib.error as error:
            raise unreadable("A checkpoint", "contents") from error
        versions, names, pointers = json.loads(head)
        return cls(versions, names, {c: Pointer(*p) for c, p in pointers.items()}, body)

    def filled(self) -> set[str]:
        return {*self.names, *self.pointers}

    def values(self, content: Content) -> Iterator[tuple[str, Value | Pointer]]:
        yield from ((channel, content.value(name)) for channel, name in self.names.items())
        yield from self.pointers.items()


class StoredWrite(NamedTuple):
    path: str
    task: str
    position: int
    channel: str
    name: Name

    def pack(self, store: Store) -> bytes:
        return store.seal(_dumps([self.path, self.channel, self.name]).encode(), "A write")

    @classmethod
    def unpack(cls, store: Store, task: str, position: int, stored: bytes) -> Self:
        path, channel, name = json.loads(store.unseal(stored))
        return cls(path, task, position, channel, name)

    def load(self, content: Content) -> Write:
        return Write(*self[:4], content.value(self.name))
