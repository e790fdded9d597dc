"""Making the holds agree with the rows, at a write's end. A part goes with its last hold.

Parts are locked here alone: after every other row, and in the order of their keys.
"""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, Self

from sqlalchemy import Table, bindparam, select

from outlive.base.names import digest
from outlive.db import envelope, payloads
from outlive.db.large.frames import Frame
from outlive.db.large.tables import Looseness, holds, loose, parts
from outlive.db.query import Query
from outlive.db.schema import Secret
from outlive.db.tx import Row, Tx

_LOCK = Query(
    select(parts.c.key, parts.c.tenant, parts.c.object)
    .where(parts.c.key == bindparam("key"))
    .with_for_update()
)
_IS_HELD = Query(select(holds.c.key).where(holds.c.part == bindparam("part")).limit(1))
_frames_of: dict[Table, Query] = {}


class Place(NamedTuple):
    """A row that has payloads."""

    table: Table
    row: tuple[Any, ...]
    """Its primary key."""

    def text(self) -> str:
        row = [[one.hex()] if isinstance(one, bytes) else one for one in self.row]
        return json.dumps([self.table.name, *row])

    @classmethod
    def parse(cls, stored: str, tables: Mapping[str, Table]) -> Self | None:
        """None if its table is a later build's."""
        name, *row = json.loads(stored)
        key = tuple(bytes.fromhex(one[0]) if isinstance(one, list) else one for one in row)
        return cls(tables[name], key) if name in tables else None


class Holds:
    """Those of the places that one transaction has changed, with their parts locked."""

    def __init__(
        self, tx: Tx, changed: Iterable[Place], named: dict[Place, set[bytes]], also: set[bytes]
    ) -> None:
        self._tx, self._named = tx, named
        places = {digest("hold", place.text()): place for place in {*changed, *named}}
        self._held: dict[Place, set[bytes]] = {place: set() for place in named}
        for hold in tx.among(holds, places, ("key", "part")):
            self._held.setdefault(places[hold.key], set()).add(hold.part)
        keys = also.union(*self._held.values(), *named.values())
        found = [tx.first_soon(_LOCK, key=key) for key in sorted(keys)]
        self.locked: dict[bytes, Row] = {row.key: row for one in found if (row := one())}

    def settle(self, new: Collection[bytes]) -> list[str]:
        """`new` parts have just been stored. Returns the objects that are released."""
        tx, unsure = self._tx, set(new)
        # The rows are read only now: a writer that has yet to lock a part will ask for it again.
        for place, held in self._held.items():
            named, stored = self._named.get(place, set()), _parts_named(tx, place)
            wanted = held | named if stored is None else stored
            hold: dict[str, Any] = {"key": digest("hold", place.text())}
            taken = [key for key in wanted & named if key in self.locked or key in new]
            rows = [{**hold, "part": key, "place": place.text()} for key in taken]
            tx.insert_many(holds, rows, "ignore")
            for key in held - wanted:
                tx.delete(holds, **hold, part=key)
            unsure |= held - wanted
        released = []
        for key in sorted(unsure):
            if tx.first(_IS_HELD, part=key) is None and (part := tx.first(_LOCK, key=key)):
                tx.delete(parts, key=key)
                released += release_object(tx, part)
        return released


def release_object(tx: Tx, part: Row) -> list[str]:
    if part.object is None:
        return []
    tx.insert(
        loose, name=part.object, tenant=part.tenant, state=Looseness.RELEASED.value, at=tx.now
    )
    return [part.object]


def _parts_named(tx: Tx, place: Place) -> set[bytes] | None:
    """None if a payload is damaged. It keeps its parts then, for whoever restores it."""
    table, named = place.table, set[bytes]()
    if table not in _frames_of:
        columns = [one for one in payloads.columns(table) if not isinstance(one.type, Secret)]
        same = [one == bindparam(one.name) for one in table.primary_key]
        _frames_of[table] = Query(select(*columns).where(*same))
    key = dict(zip(table.primary_key.columns.keys(), place.row, strict=True))
    for stored in (one for row in tx.framed(_frames_of[table], **key) for one in row):
        if stored is None or envelope.is_whole(stored):
            continue
        if (frame := Frame.unpack(stored) if stored[:1] == envelope.FRAME else None) is None:
            return None
        named.update(frame.parts)
    return named
