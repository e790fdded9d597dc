"""One try of an operation, as it cuts large values into parts and puts them together.

It never waits for the object store in a write. It notes what it lacks and goes on as far as it
can, so that one rollback brings all of that.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from sqlalchemy import Table, bindparam, select

from outlive.db import envelope
from outlive.db.cipher import Encryption
from outlive.db.large import cargo, hold_sync, record
from outlive.db.large.cargo import Cargo, Lacking, Parcel
from outlive.db.large.frames import Frame
from outlive.db.large.hold_sync import Place
from outlive.db.large.objects import StoreUnavailable, WrongStore
from outlive.db.large.record import Blobs
from outlive.db.large.tables import Looseness, loose, parts
from outlive.db.query import Query
from outlive.db.tx import Row, Tx
from outlive.errors import OutliveError

T = TypeVar("T")

_BY_DIGEST = Query(select(parts).where(parts.c.digest == bindparam("digest")).limit(1))
_PATIENCE = 3
"""Tries, after which a value that differs each time goes into the database, and a read of a value
that keeps being replaced asks the store itself."""
_CUT_APART = 2**20
"""A larger value is cut between two tries, since a transaction may hold up other writers."""
_MEND = "Restore it from a backup, store the same content again, or delete its record."


class Handling:
    """The large values of one operation. Most have none, and pay for no more than this."""

    def __init__(self, blobs: Blobs, keys: Encryption, tenant: str | None, writes: bool) -> None:
        self.blobs, self.keys, self.writes = blobs, keys, writes
        self.tenant = tenant
        """None in work across tenants, which only copies values that it has read."""
        self.cargo: Cargo | None = None
        self.lacked = False
        """Whether the latest try has ended in `Lacking`."""
        self._try: _Try | None = None

    def run(self, tx: Tx, op: Callable[[Tx], T]) -> T:
        tx.large, self._tx, self.lacked = self, tx, False
        if (kept := self.cargo) is not None:
            kept.to_get, kept.to_put, kept.claimed, kept.released = set(), [], set(), []
        try:
            if self.writes and (tx.large_record or self.blobs.given):
                self._check_record(tx)
            try:
                result = op(tx)
                tx.await_results()
            except (envelope.Awaited, OutliveError):
                self.check()  # what it raised may be for want of a value
                raise
            if self._try is not None:
                tx.settle()  # see `lack_record`
                self._try.finish()
            return result
        except Lacking:
            self.lacked = True
            raise
        finally:
            tx.large = self._try = None  # else a cycle would keep the values until a collection

    def _check_record(self, tx: Tx) -> None:
        try:
            if not self.blobs.check(record.parsed(tx.large_record) if tx.large_record else None):
                self.now.lack_record()
        except WrongStore:
            tx.settle()  # see `lack_record`
            raise

    @property
    def now(self) -> "_Try":
        if self._try is None:
            self.cargo = self.cargo or Cargo()
            self._try = _Try(self, self._tx, self.cargo)
        return self._try

    @property
    def reads_at_once(self) -> bool:
        return self.cargo is not None and self.cargo.reads_at_once

    def check(self) -> None:
        if self._try is not None and self._try.lacks:
            raise Lacking

    def join(self, frame: bytes, held_back: bool) -> bytes:
        if held_back:
            self.now.cargo.reads_at_once = True
            raise Lacking
        return self.now.join(frame)

    def cut(self, sealed: bytes, table: Table, row: tuple[Any, ...] | None) -> bytes:
        return self.now.cut(sealed, None if row is None else Place(table, row))

    def note(self, table: Table, rows: Iterable[tuple[Any, ...]]) -> None:
        self.now.changed.update(Place(table, row) for row in rows)

    def purge(self) -> None:
        self.now.cargo.purges = True


class _Try:
    def __init__(self, handling: Handling, tx: Tx, cargo: Cargo) -> None:
        self._handling, self._tx, self.cargo = handling, tx, cargo
        cargo.tries += 1
        if tx.large_record is not None:
            cargo.record = record.parsed(tx.large_record)
        self.lacks = False
        self._missed_before = frozenset(cargo.missed)
        self.changed: set[Place] = set()
        self._named: dict[Place, set[bytes]] = {}
        self._frames: dict[int, tuple[bytes, bytes]] = {}  # by a value's id: it, and its frame
        self._chosen: dict[bytes, bytes] = {}  # keys, by digest
        self._new: dict[bytes, Parcel] = {}
        self._counted_on: set[bytes] = set()

    def lack_record(self) -> None:
        self._tx.settle()  # which starts over if the record was one from an earlier write
        self.cargo.lacks_record = True
        raise Lacking

    # Reading

    def join(self, stored: bytes) -> bytes:
        value = self.cargo.values.get(stored) or self._joined(stored)
        if envelope.is_whole(value):
            self.cargo.values[stored] = value
            self._frames[id(value)] = value, stored
        return value

    def _joined(self, stored: bytes) -> bytes:
        if (frame := Frame.unpack(stored)) is None:
            return envelope.lost(stored, f"A stored value is damaged. {_MEND}")
        found = {row.key: row for row in self._tx.among(parts, frame.parts)}
        if gone := set(frame.parts) - found.keys():
            if gone <= self._missed_before:
                why = "Part of a large value is missing from the database."
                return envelope.lost(stored, f"{why} Restore a backup, or delete its record.")
            self.cargo.missed |= gone  # its row may have been replaced since it was read
        if not all([self._is_at_hand(row) for row in found.values()]) or gone:  # noqa: C419
            self.lacks = True
            return envelope.AWAITED
        pieces = []
        for row in (found[key] for key in frame.parts):
            if (content := self._content(row)) is None:
                return envelope.lost(stored, f"{self._fault(row)} {_MEND}")
            pieces.append(content)
        if (data := frame.join(pieces)) is None:
            first = found[frame.parts[0]]
            why = self._fault(first) if len(found) == 1 else "Part of a large value is damaged."
            return envelope.lost(stored, f"{why} {_MEND}")
        return envelope.plain(data)

    def _is_at_hand(self, part: Row) -> bool:
        cargo = self.cargo
        if part.object is None or part.object in cargo.objects:
            return True
        if part.object in cargo.failures:
            raise StoreUnavailable(cargo.failures[part.object])
        cargo.record = cargo.record or record.read(self._tx)
        store = self._handling.blobs.of(cargo.record)
        if not self._handling.writes and cargo.tries > _PATIENCE:
            assert cargo.record is not None
            cargo.objects[part.object] = found = store.get(cargo.record.prefix, part.object)
            return found is not None  # as with a part, only the next try can tell that it is lost
        cargo.to_get.add(part.object)
        return False

    def _stored(self, part: Row) -> bytes | None:
        stored: bytes | None = self.cargo.objects[part.object] if part.object else part.content
        return stored

    def _content(self, part: Row) -> bytes | None:
        stored, keys = self._stored(part), self._handling.keys
        return None if stored is None else cargo.unpack(part.key, part.header, stored, keys)

    def _fault(self, part: Row) -> str:
        if part.object is None or (now := self.cargo.record) is None:
            return "Part of a large value is damaged."
        how = "missing" if self.cargo.objects[part.object] is None else "damaged"
        return f"The object {now.location}/{now.prefix}/{part.object} of a large value is {how}."

    # Writing

    def cut(self, sealed: bytes, place: Place | None) -> bytes:
        tenant, tx = self._handling.tenant, self._tx
        if place is not None and tx.large_record is not None:
            if known := self._frames.get(id(sealed)):
                return self._name(known[1], place, is_counted_on=True)
            if sealed[:1] == envelope.LOST:  # a copy of it is mended with it
                return self._name(envelope.frame_of(sealed), place, is_counted_on=False)
        if not envelope.is_whole(sealed):
            return sealed
        if place is None or tenant is None or (tx.large_record is None and tx.is_lent):
            return envelope.compressed(envelope.unseal(sealed))
        if tx.large_record is None:
            self.lack_record()
        if len(sealed) > _CUT_APART and sealed not in self.cargo.cuts and not tx.is_lent:
            self.cargo.to_cut.append(sealed)
            self.lacks = True
            return envelope.AWAITED
        tree, pieces, digest = self.cargo.cut(sealed)
        keys = [self._part(tenant, piece) for piece in pieces]
        self._named.setdefault(place, set()).update(keys)
        frame = Frame(keys, tree, digest).pack()
        self.cargo.values[frame] = sealed
        return frame

    def _name(self, stored: bytes, place: Place, *, is_counted_on: bool) -> bytes:
        if frame := Frame.unpack(stored):
            self._named.setdefault(place, set()).update(frame.parts)
            self._counted_on.update(set(frame.parts) - self._new.keys() if is_counted_on else ())
        return stored

    def _part(self, tenant: str, content: bytes) -> bytes:
        digest = cargo.digest_of(tenant, content, self._tx.cipher)
        if digest not in self._chosen:
            self._chosen[digest] = self._choose(tenant, digest, content)
        return self._chosen[digest]

    def _choose(self, tenant: str, digest: bytes, content: bytes) -> bytes:
        """One that is stored is checked first: a loss must not spread to what is written now."""
        part = self._tx.first(_BY_DIGEST, digest=digest)
        if part is None or not self._can_check(part):
            return self._store(None, tenant, digest, content)
        self._counted_on.add(key := part.key)
        if not self._is_at_hand(part):
            self.lacks = True
        elif self._content(part) != content:
            self._store(key, tenant, digest, content)
        return bytes(key)

    def _can_check(self, part: Row) -> bool:
        if part.object is None or part.object in self.cargo.objects:
            return True
        # Fetching would run the user's function again.
        return not (self._tx.is_lent or part.object in self.cargo.failures)

    def _store(self, key: bytes | None, tenant: str, digest: bytes, content: bytes) -> bytes:
        parcels = self.cargo.parcels
        if (digest, key) not in parcels:
            stored = self.cargo.compressed.pop(content, None) or envelope.compressed(content)
            parcels[digest, key] = cargo.pack(key, tenant, digest, stored, self._tx.cipher)
        parcel = self._new[parcels[digest, key].key] = parcels[digest, key]
        stays = self._tx.is_lent or self.cargo.cannot_upload or self.cargo.uploads >= _PATIENCE
        if not stays and parcel.object is None and self.cargo.record.location:  # type: ignore[union-attr]
            self.cargo.to_put.append(parcel)
            self.lacks = True
        return parcel.key

    def renew(self, key: bytes) -> bool | None:
        """Store a part as a new one would be. False if it cannot be read, None if it is gone."""
        if (part := self._tx.get(parts, key=key)) is None:
            return None
        if not self._is_at_hand(part):
            raise Lacking
        stored = self._stored(part)
        if not stored or (content := cargo.checked(part, stored, self._handling.keys)) is None:
            return False
        self._counted_on.add(key)
        digest = cargo.digest_of(part.tenant, content, self._tx.cipher)
        self._store(key, part.tenant, digest, content)
        return True

    def finish(self) -> None:
        if self.lacks:
            raise Lacking
        if not (self.changed or self._named or self._new):
            return
        tx, cargo = self._tx, self.cargo
        holds = hold_sync.Holds(tx, self.changed, self._named, self._counted_on)
        if not self._counted_on <= holds.locked.keys():
            cargo.values.clear()
            raise Lacking
        for parcel in sorted(self._new.values(), key=lambda parcel: parcel.object or ""):
            self._put(parcel, holds.locked.get(parcel.key))
        if self.lacks:
            raise Lacking
        cargo.released += holds.settle(self._new)

    def _put(self, parcel: Parcel, replaced: Row | None) -> None:
        tx, name = self._tx, parcel.object
        if name is not None:
            if not tx.delete(loose, name=name, state=Looseness.COMING.value):
                parcel.object, self.lacks = None, True  # it was taken for an orphan
                return
            self.cargo.claimed.add(name)
        if replaced is not None:
            self.cargo.released += hold_sync.release_object(tx, replaced)
        about = {"tenant": parcel.tenant, "digest": parcel.digest, "header": parcel.header}
        kept = {"object": name, "content": None if name else parcel.stored}
        tx.insert(parts, "update", key=parcel.key, size=len(parcel.stored), **about, **kept)
