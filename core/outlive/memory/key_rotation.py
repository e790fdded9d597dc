"""Memory's part in `key_usage()` and `reencrypt()`: what it stores that is no payload."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

from sqlalchemy import LargeBinary, Table, bindparam, func, select, tuple_

from outlive.base.flow import Flow
from outlive.db import Query, Row, Store, Tx, rotation
from outlive.db.keys import Key
from outlive.errors import UnreadableValue
from outlive.memory import keyed_terms, reading, vectors
from outlive.memory.drafts import terms_of
from outlive.memory.tables import memories, shelves
from outlive.memory.tables import vectors as vector_table
from outlive.memory.writing import Writer

STEP = 64


def _pages(table: Table, *columns: Any) -> Query:
    key = list(table.primary_key)
    after = tuple_(*(bindparam(part.name, type_=part.type) for part in key))
    rows = select(*key, *columns).where(tuple_(*key) > after)
    return Query(rows.order_by(*key).limit(bindparam("limit")))


_label = func.substr(memories.c.terms, 1, keyed_terms.LONGEST_LABEL, type_=LargeBinary).label(
    "label"
)
_PAGES = {memories: _pages(memories, memories.c.key, _label), vector_table: _pages(vector_table)}


def _walk(
    store: Store, table: Table, limit: int, visit: Callable[[list[Row]], Flow[None] | None]
) -> Flow[None]:
    after = dict.fromkeys(table.primary_key.columns.keys(), -1)

    def page(tx: Tx) -> list[Row]:
        return tx.all(_PAGES[table], limit=limit, **after)

    while rows := (yield from store.read(page, single=True)):
        yield from visit(rows) or ()
        after = {name: getattr(rows[-1], name) for name in after}


def usage(shard: Store) -> Flow[Counter[str | None]]:
    """A memory's terms count as one value, and so does each vector that is not a payload yet."""
    counts: Counter[str | None] = Counter()

    def count_terms(rows: list[Row]) -> None:
        counts.update(keyed_terms.key_id(row.label) for row in rows if row.label)

    def count_vectors(rows: list[Row]) -> None:
        counts.update(None for row in rows if row.embedder > 0)

    yield from _walk(shard, memories, 1024, count_terms)
    yield from _walk(shard, vector_table, 1024, count_vectors)
    return counts


def rewrite(shard: Store, key: Key, check: Callable[[Tx], None]) -> Flow[Counter[bool]]:
    """Each transaction locks one shelf, and moves some of its memories over whole."""
    label, outcomes = keyed_terms.label(key), Counter[bool]()

    def by_shelf(op: Callable[[Tx, Row, list[Row]], list[bool]], stale: list[Row]) -> Flow[None]:
        def locked(shelf: int, rows: list[Row], tx: Tx) -> list[bool]:
            check(tx)
            found = tx.get(shelves, lock=True, id=shelf)
            return [] if found is None else op(tx, found, rows)

        for shelf, rows in itertools.groupby(stale, lambda row: row.shelf):
            write = functools.partial(locked, shelf, list(rows))
            outcomes.update((yield from shard.write(write, fenced=False)))

    def index(tx: Tx, shelf: Row, stale: list[Row]) -> list[bool]:
        done = []
        with Writer(tx, reading.shelf_of(shelf)) as writer:
            writer.load(one.key for one in stale)
            for row in [writer.row(one.key) for one in stale]:
                if row is None or row.shelf != shelf.id or row.payload is None:
                    continue
                try:
                    content = shard.unpack(row.payload, strict=False)
                except UnreadableValue:
                    done.append(False)
                else:
                    writer.index_anew(row, terms_of(content))
                    done.append(True)
        return done

    def seal(tx: Tx, shelf: Row, plain: list[Row]) -> list[bool]:
        return [True] * vectors.seal_stored(tx, shard, shelf.id, plain[0].slot, plain[-1].slot)

    def index_stale(rows: list[Row]) -> Flow[None]:
        return by_shelf(index, [r for r in rows if r.label and not r.label.startswith(label)])

    def seal_plain(rows: list[Row]) -> Flow[None]:
        return by_shelf(seal, [row for row in rows if row.embedder > 0])

    yield from _walk(shard, memories, STEP, index_stale)
    yield from _walk(shard, vector_table, STEP, seal_plain)
    return outcomes


INDEX = rotation.Derived("the index of memories", usage, rewrite)
