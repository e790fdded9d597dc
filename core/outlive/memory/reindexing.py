"""Bringing the indexes up to today's embedder and stemmer, in short steps beside live traffic."""

import functools
from collections.abc import Callable

from sqlalchemy import func

from outlive.base.flow import Flow
from outlive.db import Row, Store, Tx, marking
from outlive.memory import reading, vectors
from outlive.memory.drafts import content_of, terms_of
from outlive.memory.embedding import Embedder
from outlive.memory.keyed_terms import KeyedTerms
from outlive.memory.model import EmbeddingFailed, Shelf
from outlive.memory.tables import vectors as vector_table
from outlive.memory.writing import Writer

_STEP = 64


def _walk(
    store: Store, user: str | None, visit: Callable[[Row, list[Row]], Flow[int]]
) -> Flow[int]:
    tenant, total = store.tenant, 0
    for shelf in (yield from store.read(lambda tx: reading.shelves_in_use(tx, tenant, user, ""))):
        after = 0
        while rows := (
            yield from store.read(
                functools.partial(reading.rows_after, shelf=shelf.id, slot=after, limit=_STEP)
            )
        ):
            total += yield from visit(shelf, [row for row in rows if row.payload is not None])
            after = rows[-1].slot
    return total


def count_unembedded(store: Store, embedder: Embedder, user: str | None) -> Flow[int]:
    number = yield from embedder.identify(store)

    def count(_: Row, rows: list[Row]) -> Flow[int]:
        keys = [row.key for row in rows]
        return store.read(lambda tx: len(vectors.lacking(tx, store, number, keys)))

    return (yield from _walk(store, user, count))


def reindex(store: Store, embedder: Embedder | None, user: str | None, prune: bool) -> Flow[int]:
    number = None if embedder is None else (yield from embedder.identify(store))
    refusals: list[EmbeddingFailed] = []

    def embed(embedder: Embedder, keys: list[bytes]) -> Flow[int]:
        try:
            return (yield from vectors.embed(store, embedder, keys))
        except EmbeddingFailed:
            yield from embedder.documents(["Still there?"])  # if not, stop here
        count = 0
        for key in keys:  # one text that the embedder refuses must not hold up the others
            try:
                count += yield from vectors.embed(store, embedder, [key])
            except EmbeddingFailed as error:
                refusals.append(error)
        return count

    def renew(shelf: Row, rows: list[Row]) -> Flow[int]:
        keys = yield from store.read(lambda tx: marking.index_keys(tx)(), single=True)
        keying = KeyedTerms.of(keys.writing, shelf.key)
        if stale := [row.key for row in rows if _new_terms(store, keying, row)]:
            yield from store.write(lambda tx: _index(tx, store, reading.shelf_of(shelf), stale))
        if embedder is None or not rows:
            return 0
        if keys.reading:
            yield from vectors.drop_damaged(store, shelf.id, rows[0].slot, rows[-1].slot)
        count = yield from embed(embedder, [row.key for row in rows])
        if prune:
            column = vector_table.c
            these = column.shelf == shelf.id, column.slot.between(rows[0].slot, rows[-1].slot)
            others = vector_table.delete().where(*these, func.abs(column.embedder) != number)
            yield from store.write(lambda tx: tx.execute(others))
        return count

    count = yield from _walk(store, user, renew)
    if refusals:
        raise EmbeddingFailed(
            f"{count} memories were embedded, and {len(refusals)} were not. {refusals[0]}"
        ) from refusals[0]
    return count


def _new_terms(store: Store, keying: KeyedTerms, row: Row) -> bool:
    return bool(keying.pack(keying.terms(terms_of(content_of(store, row)))) != row.terms)


def _index(tx: Tx, store: Store, shelf: Shelf, keys: list[bytes]) -> None:
    with Writer(tx, shelf) as writer:
        writer.load(keys)
        for row in map(writer.row, keys):
            if row is not None and row.payload is not None:
                writer.index_anew(row, terms_of(content_of(store, row)))
