"""The database's record that it has large values, and of where its objects are.

Every write reads it first, as it reads that of the keys. While there is none, no row holds a
part, and so a write has nothing to release.
"""

import functools
import json
import os
import socket
from collections.abc import Callable
from typing import NamedTuple, Self

from sqlalchemy import select, text

from outlive.base.names import new_id
from outlive.db import marking
from outlive.db.backend import Backend
from outlive.db.large import objects
from outlive.db.large.objects import Objects, WrongStore
from outlive.db.query import Query
from outlive.db.schema import meta
from outlive.db.tx import Tx
from outlive.errors import ConfigurationError

_RECORD = Query(select(meta.c.large))
_SERVER = Query(
    text("SELECT system_identifier, current_database(), current_schema() FROM pg_control_system()")
)
_FILE = Query(text("SELECT file FROM pragma_database_list WHERE name = 'main'"))


class Record(NamedTuple):
    prefix: str
    """The ledger's own, within the store."""
    location: str | None = None
    endpoint: str | None = None
    home: list[str] | None = None
    """What `whereabouts` gave for the database that owns the objects. None until one writes."""

    @classmethod
    def parse(cls, stored: str) -> Self:
        return cls(*json.loads(stored))

    def text(self) -> str:
        return json.dumps(self)


parsed = functools.lru_cache(64)(Record.parse)


def read(tx: Tx) -> Record | None:
    stored = tx.scalar(_RECORD)
    return None if stored is None else parsed(stored)


def moved(tx: Tx) -> str | None:
    """`outlive_meta.large` for each shard of a database that takes the place of this one.

    What takes the place of a copy is a copy.
    """
    now = read(tx)
    return now and (now._replace(home=None) if is_home(tx, now) else now).text()


def whereabouts(tx: Tx) -> list[str]:
    """Marks of this database, of which a copy has none, and a renamed file keeps one."""
    if tx.dialect.name == "postgresql":
        [(server, database, schema)] = tx.tuples(_SERVER)
        return [f"{server}/{database}/{tx.schema or schema}"]
    path = tx.scalar(_FILE)
    return [f"{socket.gethostname()}:{path}", f"inode {os.stat(path).st_ino}"]


def is_home(tx: Tx, record: Record) -> bool:
    """A copy names the same objects as its original, so it must remove none."""
    return record.home is None or not set(record.home).isdisjoint(whereabouts(tx))


class Blobs:
    """The store that one ledger was given, if any, and the one that its database names."""

    def __init__(self, given: object = None, timeout: float = 30) -> None:
        self.given = None if given is None else objects.locate(given, timeout)
        self._timeout = timeout
        self._opened: dict[str, Objects] = {}

    def check(self, record: Record | None) -> bool:
        """Whether a write may go by this record as it is. Raises if none may take place.

        So a process that could not store an effect's result does not send the effect.
        """
        if record is None or record.location is None:
            return self.given is None
        self.of(record)
        return record.home is not None

    def of(self, record: Record | None) -> Objects:
        if record is None or record.location is None:
            raise WrongStore(
                "The ledger has objects, and no record of where. Name that: outlive blobs LOCATION"
            )
        if self.given is not None:
            if self.given.location != record.location:
                raise WrongStore(
                    f"This ledger keeps its objects in {record.location}, and was opened with "
                    f"blobs={self.given.location!r}. If you have moved them there, say so: "
                    "outlive blobs LOCATION"
                )
            return self.given
        if record.location not in self._opened:
            try:
                found = objects.locate(record.location, self._timeout, record.endpoint)
            except ConfigurationError as error:
                raise WrongStore(f"This ledger has objects in {record.location}. {error}") from None
            self._opened[record.location] = found
        return self._opened[record.location]


def establish(backend: Backend, given: Objects | None, timeout: float, shard: int) -> None:
    """Give `shard` a record, with the store if there is one. The first shard's decides."""
    proposed = backend.read(read, True) or Record(new_id())
    if given is not None and proposed.location is None:
        given.prepare(proposed.prefix)
        proposed = Record(proposed.prefix, given.location, given.endpoint)

    def unless_placed(now: Record | None) -> Record:
        return now if now is not None and now.location else proposed

    proposed = change(backend, unless_placed, timeout, 0)._replace(home=None)
    # A process without blobs= learns of the store from whichever shard it writes to.
    for number in range(1, backend.layout.count) if proposed.location else {shard} - {0}:
        change(backend, unless_placed, timeout, number)


def change(
    backend: Backend, to: Callable[[Record | None], Record], timeout: float, shard: int
) -> Record:
    """Once this returns, every write that went by the earlier record has ended."""

    def op(tx: Tx) -> Record:
        after = to(before := read(tx))
        if after.location is not None and after.home is None:
            after = after._replace(home=whereabouts(tx))
        if after != before:
            marking.outwait_writes(tx)
            tx.update(meta, {"id": 1}, large=after.text())
        return after

    stored = marking.alone(backend, op, timeout, shard)
    # Else the write that asked for this would go by the record it remembers, and ask again.
    backend.large_records[shard] = stored.text()
    return stored
