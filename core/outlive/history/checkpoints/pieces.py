"""Content, stored once for each thread and found by its digest.

A list of pieces is named by a few roots. Every 32 digests in a row are put into a block, and every
32 blocks into another, so the name of a growing list stays short and its blocks stay the same.
A stored block's members are always stored too.
"""

import base64
import hashlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from sqlalchemy import ARRAY, Column, LargeBinary, any_, bindparam, cast, column, select, text

from outlive.db import Query, Store, Tx, envelope
from outlive.errors import UnreadableValue
from outlive.history.checkpoints.memo import Memo
from outlive.history.checkpoints.model import Piece, Value
from outlive.history.checkpoints.tables import pieces

Name: TypeAlias = list[str]
"""How JSON names a value: its form, then a word for each part."""

_FAN = 32
_LEAF, _BLOCK = b"L", b"B"
_SIZE = 17
_INLINE = "="
_INLINE_UP_TO = 64  # a row of its own would cost more than this
_SEND_UNASKED = 16_384  # up to here, a redundant insert is cheaper than a look-up


class MissingPiece(UnreadableValue):
    """A checkpoint names content that the database does not hold."""


def make(store: Store, data: bytes, what: str) -> Piece:
    # A short one mostly stands in its name. `Batch` seals it properly if it gets a row.
    sealed = envelope.plain(data) if len(data) < _INLINE_UP_TO else store.seal(data, what)
    return Piece(_digest(_LEAF, data), sealed)


def remember(memo: Memo, piece: Piece) -> None:
    """Let `Content` find the piece there."""
    if envelope.is_whole(piece.sealed):
        memo.set(piece.digest, piece, len(piece.sealed))


def _digest(kind: bytes, data: bytes) -> bytes:
    return kind + hashlib.blake2b(data, digest_size=_SIZE - 1).digest()


def _split(joined: bytes) -> list[bytes]:
    return [joined[at : at + _SIZE] for at in range(0, len(joined), _SIZE)]


def roots(names: Iterable[Name]) -> Iterator[bytes]:
    for name in names:
        for word in name[1:]:
            if not word.startswith(_INLINE):
                yield from _split(base64.b64decode(word))


# One statement serves any number of keys, and binding them one by one takes longer than this.
_EACH_KEY = text(
    "WITH RECURSIVE starts(n) AS "
    "(SELECT 1 UNION ALL SELECT n + :width FROM starts WHERE n + :width <= length(:keys)) "
    "SELECT substr(:keys, n, :width) FROM starts"
).columns(column("key"))


class Lookup:
    """Selects `columns` from a thread's rows whose `key` is one of many, all of one length."""

    def __init__(self, key: Column[bytes], *columns: Column[Any]) -> None:
        rows = select(*columns).where(key.table.c.thread == bindparam("thread"))
        array = cast(bindparam("keys"), ARRAY(LargeBinary))
        self._by_array = Query(rows.where(key == any_(array)))
        self._by_joined = Query(rows.where(key.in_(_EACH_KEY)))

    def __call__(self, tx: Tx, thread: bytes, keys: Collection[bytes]) -> list[tuple[Any, ...]]:
        if not keys:
            return []
        if tx.dialect.name == "postgresql":  # the driver takes several times as long to write this
            array = r"{\\x" + r",\\x".join(map(bytes.hex, keys)) + "}"
            return tx.tuples(self._by_array, thread=thread, keys=array)
        joined = b"".join(keys)
        width = len(joined) // len(keys)
        return tx.tuples(self._by_joined, thread=thread, keys=joined, width=width)


_present = Lookup(pieces.c.digest, pieces.c.digest)
_payloads = Lookup(pieces.c.digest, pieces.c.digest, pieces.c.payload)


class Batch:
    """The pieces of the values that one transaction stores."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._sealed: dict[bytes, bytes] = {}
        self._blocks: dict[bytes, list[bytes]] = {}
        self._roots: set[bytes] = set()

    def add(self, value: Value) -> Name:
        name = [value.form]
        for part in value.parts:
            # Whatever holds the name has a checksum of its own.
            if len(part) == 1 and (short := envelope.within(part[0].sealed, _INLINE_UP_TO)):
                name.append(_INLINE + base64.b64encode(short).decode())
            else:
                name.append(self.extend([], part))
        return name

    def extend(self, stored: list[bytes], new: Sequence[Piece]) -> str:
        """The word for pieces that are stored already, followed by new ones."""
        self._sealed.update(new)
        level = stored + [piece.digest for piece in new]
        found: list[bytes] = []
        while level:
            whole = len(level) - len(level) % _FAN
            found = level[whole:] + found
            level = [self._block(level[at : at + _FAN]) for at in range(0, whole, _FAN)]
        self._roots.update(found)
        return base64.b64encode(b"".join(found)).decode()

    def _block(self, members: list[bytes]) -> bytes:
        digest = _digest(_BLOCK, b"".join(members))
        self._blocks[digest] = members
        return digest

    def save(self, tx: Tx, thread: bytes, known: Iterable[bytes] = ()) -> None:
        """Store what a locked thread lacks. It is known to have the digests in `known`."""
        seen = set(known)
        level = self._roots
        rows = []
        while level := level - seen:
            seen |= level
            size = sum([len(self._sealed.get(digest, b"")) for digest in level])
            if size > _SEND_UNASKED or not level.isdisjoint(self._blocks):
                level -= {digest for (digest,) in _present(tx, thread, level)}
            for digest in level:
                if members := self._blocks.get(digest):
                    rows.append((digest, self._store.seal(b"".join(members), "A list")))
                elif sealed := self._sealed.get(digest):
                    if len(sealed) <= _INLINE_UP_TO and envelope.is_bare(sealed):
                        sealed = self._store.seal(self._store.unseal(sealed), "A value")
                    rows.append((digest, sealed))
            level = {member for digest in level for member in self._blocks.get(digest, ())}
        tx.insert_many(
            pieces, [{"thread": thread, "digest": d, "payload": p} for d, p in rows], "ignore"
        )


class Content:
    """The pieces that some names stand for, read with one query for each level of blocks."""

    def __init__(
        self,
        store: Store,
        tx: Tx,
        thread: bytes,
        names: Iterable[Name],
        *,
        leaves: bool = True,
        memo: Memo | None = None,
    ) -> None:
        self._store = store
        self._pieces: dict[bytes, Piece] = {}
        self._blocks: dict[bytes, list[bytes]] = {}
        self.digests: set[bytes] = set()
        level = set(roots(names))
        while level := level - self.digests:
            self.digests |= level
            blocks = [digest for digest in level if digest[:1] == _BLOCK]
            self._fetch(tx, thread, level if leaves else blocks, memo)
            level = set()
            for digest in blocks:
                self._blocks[digest] = _split(store.unseal(self._pieces[digest].sealed))
                level.update(self._blocks[digest])

    def _fetch(self, tx: Tx, thread: bytes, wanted: Collection[bytes], memo: Memo | None) -> None:
        if memo is not None:
            self._pieces.update({piece.digest: piece for piece in memo.get_all(wanted) if piece})
            wanted = [digest for digest in wanted if digest not in self._pieces]
        rows = _payloads(tx, thread, wanted)
        if len(rows) < len(wanted):
            raise MissingPiece(
                "Part of a checkpoint is missing from the database. Restore it from a backup."
            )
        # The class's own constructor takes twice as long.
        self._pieces.update({row[0]: tuple.__new__(Piece, row) for row in rows})
        if memo is not None:
            for digest, _ in rows:
                remember(memo, self._pieces[digest])

    def value(self, name: Name) -> Value:
        return Value(name[0], [self._part(word) for word in name[1:]])

    def _part(self, word: str) -> list[Piece]:
        if word.startswith(_INLINE):
            sealed = base64.b64decode(word[1:])
            return [Piece(_digest(_LEAF, self._store.unseal(sealed)), sealed)]
        return [self._pieces[digest] for digest in self.leaves(word)]

    def leaves(self, word: str) -> list[bytes]:
        level = _split(base64.b64decode(word))
        while level and level[0] in self._blocks:  # the deepest roots come first
            level = [member for d in level for member in self._blocks.get(d) or (d,)]
        return level
