"""Changing what is on a shelf, with its index, inside one transaction."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from sqlalchemy import bindparam, select

from outlive.base.folded_names import folded_key
from outlive.base.names import digest, user_key
from outlive.db import Query, Row, Store, Tx
from outlive.errors import UnreadableValue
from outlive.memory import keyed_terms, postings
from outlive.memory.drafts import Draft, Stamp, content_of, passages_of
from outlive.memory.model import MemoryConflict, Shelf
from outlive.memory.reading import BY_KEY, is_live
from outlive.memory.tables import SLOTS, SPACE_START, memories, shelves, vectors, versions

_ANY = Query(select(memories.c.slot).where(memories.c.shelf == bindparam("on")).limit(1))
_BLANK = dict.fromkeys(memories.c.keys())
_NO_CONTENT: dict[str, Any] = {
    **dict.fromkeys(("category", "run_id", "thread", "expires_at", "slides_by", "payload")),
    "terms": b"",
    "words": 0,
}


class Source(NamedTuple):
    run_id: str | None = None
    thread: str | None = None


def alias_key(shelf: Shelf, alias: str) -> bytes:
    return digest("alias", *shelf, alias)


def _holds(store: Store, row: Row, draft: Draft) -> bool:
    try:
        return store.unseal(row.payload) == draft.encoded
    except UnreadableValue:
        return False


class Writer:
    """Holds a shelf's lock. Use it in a `with` block, whose end stores what is pending."""

    def __init__(self, tx: Tx, shelf: Shelf) -> None:
        self.tx, self.shelf = tx, shelf
        key = keyed_terms.writing_key(tx)
        while (row := tx.get(shelves, lock=True, key=shelf.key)) is None:
            tx.insert(
                shelves,
                "ignore",
                key=shelf.key,
                tenant=shelf.tenant,
                space=shelf.space,
                space_start=shelf.space[:SPACE_START],
                user_id=shelf.user,
                user_key=user_key(shelf.tenant, shelf.user),
                folded_user=folded_key("user", shelf.tenant, shelf.user),
                last_seq=0,
                size=0,
                words=0,
                has_turns=False,
            )
        self.id: int = row.id
        self._keying = keyed_terms.KeyedTerms.of(key(), row.key)
        self.has_turns = bool(row.has_turns)
        self._stored = (row.last_seq, row.size, row.words)
        self._seq, self._size, self._words = self._stored
        self._may_be_empty = row.last_seq == 0
        self._index = postings.Changes(self.id, self._seq)
        self._rows: dict[bytes, Row] = {}
        self._new: list[dict[str, Any]] = []
        self._changed: set[bytes] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is not None:
            return
        filled = bool(self._new)
        self.flush()
        if self._may_be_empty and not filled and not self.tx.tuples(_ANY, on=self.id):
            self.tx.delete(shelves, id=self.id)
        elif self._stored != (self._seq, self._size, self._words):
            totals = {"last_seq": self._seq, "size": self._size, "words": self._words}
            self.tx.update(shelves, {"id": self.id}, **totals, has_turns=self.has_turns)

    def flush(self) -> None:
        self.tx.insert_many(memories, self._new)
        self._index.apply(self.tx)
        self._index = postings.Changes(self.id, self._seq)
        for key in self._changed:
            self._rows.pop(key, None)
        self._new, self._changed = [], set()

    def load(self, keys: Iterable[bytes]) -> None:
        """Fetch rows together that `row` would fetch one by one."""
        missing = [key for key in keys if key not in self._rows]
        self._rows.update(dict.fromkeys(missing))
        if self._seq:
            self.know(BY_KEY(self.tx, missing))

    def know(self, rows: Iterable[Row]) -> None:
        """Take note of rows that were read under this lock, before any change."""
        self._rows.update((row.key, row) for row in rows)

    def row(self, key: bytes) -> Row:
        if key in self._changed:
            self.flush()
        if key not in self._rows:
            self.load([key])
        return self._rows[key]

    def put(self, store: Store, key: bytes, draft: Draft, source: Source, **place: Any) -> Stamp:
        """Store `draft`. `place` has the columns that put a new memory into a conversation."""
        row, now = self.row(key), self.tx.now
        if row is not None and not is_live(self.tx, row):
            self.remove(row)
            row = self.row(key)
        version = 0 if row is None else row.version
        if draft.if_version not in (None, version):
            raise MemoryConflict(
                f"Memory {draft.ref!r} is at version {version}, not {draft.if_version}. "
                "Read it again, and make the change to what it says now."
            )
        lifetime = {
            "expires_at": None if draft.lifetime is None else now + draft.lifetime,
            "slides_by": draft.lifetime if draft.sliding else None,
        }
        if row is not None and _holds(store, row, draft):
            if draft.lifetime is not None or row.expires_at is not None:
                row = self._rows[key] = self.tx.change(memories, row, **lifetime)
            return Stamp.of(row)
        columns: dict[str, Any] = {
            **lifetime,
            "version": version + 1,
            "category": draft.category,
            "alias": None if draft.alias is None else alias_key(self.shelf, draft.alias),
            "run_id": source.run_id,
            "thread": source.thread,
            "updated_at": now,
            "payload": store.seal(draft.encoded, "A memory"),
        }
        if row is not None:
            return Stamp.of(self._replace(store, row, draft, columns))
        new = self.add(key, **columns, **place)
        new.update(self._enter(new["seq"], new["slot"], draft.terms))
        return Stamp(key.hex(), 1, *source, now, now, lifetime["expires_at"])

    def add(self, key: bytes, **columns: Any) -> dict[str, Any]:
        """A new row, pending. Without `columns` it has no content."""
        self._seq += 1
        self._changed.add(key)
        place = {"shelf": self.id, "seq": self._seq, "slot": self._seq * SLOTS, "key": key}
        times = {"version": 0, "created_at": self.tx.now, "updated_at": self.tx.now}
        self._new.append({**_BLANK, **_NO_CONTENT, **place, **times, **columns})
        return self._new[-1]

    @property
    def next_slot(self) -> int:
        return int(self._seq + 1) * SLOTS

    def _replace(self, store: Store, row: Row, draft: Draft, columns: dict[str, Any]) -> Row:
        before = content_of(store, row)
        if draft.keep_versions and before["text"] != draft.text:
            self.tx.insert(versions, **{c.name: getattr(row, c.name) for c in versions.c})
        if passages_of(before) != passages_of(draft.content):
            self.tx.delete(vectors, shelf=self.id, slot=row.slot)
        return self.index_anew(row, draft.terms, **columns)

    def index_anew(self, row: Row, terms: Counter[int], **columns: Any) -> Row:
        self._leave(row)
        return self.tx.change(memories, row, **self._enter(row.seq, row.slot, terms), **columns)

    def remove(self, row: Row, *, keep_place: bool = False) -> None:
        """Remove a memory with its earlier versions, index entries and vectors."""
        self._leave(row)
        for table in (versions, vectors):
            self.tx.delete(table, shelf=self.id, slot=row.slot)
        if keep_place:
            self.tx.change(memories, row, **_NO_CONTENT)
        else:
            self.tx.delete(memories, shelf=self.id, slot=row.slot)
            self._may_be_empty = True

    def forget(self, row: Row) -> bool:
        """A turn keeps its place, so that taking in its conversation again leaves it out."""
        if row is None or row.payload is None:
            return False
        self.remove(row, keep_place=row.conversation is not None)
        return is_live(self.tx, row)

    def _enter(self, seq: int, slot: int, terms: Counter[int]) -> dict[str, Any]:
        stored = self._keying.terms(terms)
        self._index.add(seq, slot, stored)
        words = terms.total()
        self._size += bool(words)
        self._words += words
        return {"terms": self._keying.pack(stored), "words": words}

    def _leave(self, row: Row) -> None:
        self._changed.add(row.key)
        self._index.remove(row.seq, row.slot, row.terms)
        self._size -= bool(row.words)
        self._words -= row.words
