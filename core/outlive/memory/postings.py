"""The keyword index: for each shelf and term, the memories that have it.

It lives in plain tables because a term's rarity must be counted within one user's memories, at a
cost that does not grow with anyone else's. FTS5 counts over the whole table, and PostgreSQL's
ranking does not count at all.
"""

import struct
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from sqlalchemy import bindparam, select, text

from outlive.db import Query, Row, Tx
from outlive.db.keys import Key
from outlive.db.query import IN_SCHEMA
from outlive.memory import keyed_terms
from outlive.memory.among import Among
from outlive.memory.keyed_terms import KeyedTerms
from outlive.memory.tables import postings

# Memories share a row for each term in blocks, so reads fetch few rows and writes rewrite little.
_BLOCK = 256
_ENTRY = struct.Struct("<qHH")  # slot, the term's count, the memory's length
_MOST = 2**16 - 1

_on_shelf = select(postings.c.term, postings.c.entries).where(postings.c.shelf == bindparam("on"))
_OF_TERMS = Among(_on_shelf, postings.c.term)
_IN_BLOCK = Among(_on_shelf.where(postings.c.block == bindparam("block")), postings.c.term)
_DELETE = Query(postings.delete().where(*(c == bindparam(c.name) for c in postings.primary_key)))
_SAVE_ARRAYS = Query(
    text(
        f"INSERT INTO {IN_SCHEMA}{postings.name} (shelf, block, term, entries) "
        "SELECT :shelf, :block, * FROM unnest(CAST(:terms AS bigint[]), CAST(:entries AS bytea[])) "
        "ON CONFLICT (shelf, term, block) DO UPDATE SET entries = excluded.entries"
    )
)

Entry = tuple[int, int, int]


def lookup(tx: Tx, shelf: Row, terms: Sequence[int], keys: Iterable[Key]) -> dict[int, list[Entry]]:
    forms = [KeyedTerms.of(key, shelf.key) for key in (None, *keys)]
    meant = {form.term(term): term for form in forms for term in terms}
    found: dict[int, list[Entry]] = defaultdict(list)
    for stored, entries in _OF_TERMS(tx, meant, on=shelf.id):
        found[meant[stored]] += _ENTRY.iter_unpack(entries)
    return found


class Changes:
    """Changes to one shelf's index. Removals are applied before additions."""

    def __init__(self, shelf: int, last_seq: int) -> None:
        self._shelf = shelf
        self._last_seq = last_seq
        self._added: dict[int, dict[int, bytes]] = defaultdict(dict)
        self._removed: dict[int, dict[int, set[int]]] = defaultdict(dict)

    def add(self, seq: int, slot: int, terms: Mapping[int, int]) -> None:
        block, length = self._added[seq // _BLOCK], min(sum(terms.values()), _MOST)
        once = _ENTRY.pack(slot, 1, length)
        for term, count in terms.items():
            entry = once if count == 1 else _ENTRY.pack(slot, min(count, _MOST), length)
            block[term] = block.get(term, b"") + entry

    def remove(self, seq: int, slot: int, packed_terms: bytes) -> None:
        block = self._removed[seq // _BLOCK]
        for term in keyed_terms.unpack(packed_terms):
            block.setdefault(term, set()).add(slot)

    def apply(self, tx: Tx) -> None:
        for block in self._added.keys() | self._removed.keys():
            added, removed = self._added[block], self._removed[block]
            terms = sorted(added.keys() | removed.keys())
            is_new = self._last_seq == 0 or block > self._last_seq // _BLOCK
            stored = {} if is_new else dict(_IN_BLOCK(tx, terms, on=self._shelf, block=block))
            for term, gone in removed.items():
                entries = _ENTRY.iter_unpack(stored.get(term, b""))
                stored[term] = b"".join(_ENTRY.pack(*one) for one in entries if one[0] not in gone)
            now = {term: stored.get(term, b"") + added.get(term, b"") for term in terms}
            where = {"shelf": self._shelf, "block": block}
            tx.many(_DELETE, ({**where, "term": term} for term in terms if not now[term]))
            _save(tx, where, {term: entries for term, entries in now.items() if entries})


def _save(tx: Tx, where: dict[str, int], entries: dict[int, bytes]) -> None:
    if tx.dialect.name == "sqlite":
        rows = [{**where, "term": term, "entries": value} for term, value in entries.items()]
        tx.insert_many(postings, rows, "update")
    elif entries:
        tx.execute(_SAVE_ARRAYS, **where, terms=list(entries), entries=list(entries.values()))
