"""Storing vectors, and comparing a shelf's with a query's. The comparison is exact."""

import contextlib
import functools
import operator
import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sqlalchemy import bindparam, exists, func, select, text

from outlive.base.flow import Flow
from outlive.db import Query, Row, Store, Tx
from outlive.db.query import IN_SCHEMA
from outlive.errors import UnreadableValue
from outlive.memory import keyed_terms, reading
from outlive.memory.among import Among
from outlive.memory.drafts import content_of, passages_of
from outlive.memory.embedding import Embedder, Vector, pack
from outlive.memory.ranking import Scores
from outlive.memory.tables import memories, shelves, vectors

_ARRAY_HEADER = 20  # of array_send's bytes, after which each number follows its length

_WITHOUT = Among(
    select(memories).where(
        memories.c.payload.is_not(None),
        ~exists().where(
            vectors.c.shelf == memories.c.shelf,
            vectors.c.slot == memories.c.slot,
            func.abs(vectors.c.embedder) == bindparam("embedder"),
        ),
    ),
    memories.c.key,
)
_RAW = Query(
    lambda dialect: select(
        vectors.c.slot,
        vectors.c.vector if dialect == "sqlite" else func.array_send(vectors.c.vector),
    ).where(vectors.c.shelf == bindparam("on"), vectors.c.embedder == bindparam("embedder"))
)
_SEALED = Query(
    select(vectors.c.slot, vectors.c.sealed).where(
        vectors.c.shelf == bindparam("on"), vectors.c.embedder == bindparam("embedder")
    )
)
_in_span = (
    vectors.c.shelf == bindparam("on"),
    vectors.c.slot.between(bindparam("first"), bindparam("last")),
)
_SEALED_IN_SPAN = Query(select(vectors).where(*_in_span, vectors.c.embedder < 0))
_TAKE_PLAIN = Query(
    vectors.delete()
    .where(*_in_span, vectors.c.embedder > 0)
    .returning(*vectors.c["shelf", "slot", "embedder", "part", "vector"])
)
_PGVECTOR = Query(
    text(
        "SELECT CAST(CAST(extnamespace AS regnamespace) AS text) FROM pg_extension "
        "WHERE extname = 'vector' AND has_schema_privilege(extnamespace, 'USAGE')"
    )
)


@functools.cache
def _in_server(schema: str) -> Query:
    """`schema` comes quoted from the server. It need not be on the search path."""
    return Query(
        text(
            f"SELECT slot, {schema}.inner_product(CAST(vector AS {schema}.vector), "
            f"(SELECT CAST(CAST(:query AS real[]) AS {schema}.vector))) "
            f"FROM {IN_SCHEMA}{vectors.name} WHERE shelf = :on AND embedder = :embedder"
        )
    )


def pgvector_schema(tx: Tx) -> str | None:
    return tx.scalar(_PGVECTOR) if tx.dialect.name == "postgresql" else None


@functools.cache
def _numpy() -> Any:
    try:
        import numpy
    except ImportError:
        return None
    return numpy


def _products(stored: list[bytes], query: Vector, from_array: bool) -> list[float]:
    order, skip, step = (">", _ARRAY_HEADER // 4 + 1, 2) if from_array else ("<", 0, 1)
    if numpy := _numpy():
        matrix = numpy.frombuffer(b"".join(stored), f"{order}f4").reshape(len(stored), -1)
        return list(numpy.einsum("ij,j", matrix[:, skip::step].astype("f8"), query).tolist())
    layout = struct.Struct(f"{order}{len(stored[0]) // 4}f")
    return [sum(map(operator.mul, layout.unpack(one)[skip::step], query)) for one in stored]


def _unsealed(store: Store, sealed: bytes | None) -> bytes | None:
    """None if it is damaged. Its memory is then found by its words."""
    with contextlib.suppress(UnreadableValue):
        return store.unseal(sealed or b"")
    return None


def similarity(
    tx: Tx, store: Store, on: Sequence[Row], embedder: int, query: Vector, *, encrypted: bool
) -> Scores:
    """The cosine between `query` and each memory's closest passage."""
    schema = pgvector_schema(tx)
    scores: Scores = {}
    for shelf in on:
        if schema is not None:
            pairs = tx.tuples(_in_server(schema), on=shelf.id, embedder=embedder, query=query)
        elif pairs := tx.tuples(_RAW, on=shelf.id, embedder=embedder):
            slots, stored = zip(*pairs, strict=True)
            products = _products(list(stored), query, tx.dialect.name == "postgresql")
            pairs = list(zip(slots, products, strict=True))
        rows = tx.tuples(_SEALED, on=shelf.id, embedder=-embedder) if encrypted else []
        if opened := [(slot, one) for slot, sealed in rows if (one := _unsealed(store, sealed))]:
            slots, stored = zip(*opened, strict=True)
            pairs += zip(slots, _products(list(stored), query, False), strict=True)
        for slot, score in pairs:
            scores[shelf.id, slot] = max(score, scores.get((shelf.id, slot), -2))
    return scores


def lacking(
    tx: Tx, store: Store, embedder: int, keys: Sequence[bytes]
) -> list[tuple[Row, list[str]]]:
    """Those of these memories that have passages and no vectors for them."""
    rows = (row for row in _WITHOUT(tx, keys, embedder=embedder) if reading.is_live(tx, row))
    pairs = ((row, passages_of(content_of(store, row))) for row in rows)
    return [(row, passages) for row, passages in pairs if passages]


def _columns(tx: Tx, store: Store, embedder: int, vector: Vector, sealing: bool) -> dict[str, Any]:
    is_bytes = tx.dialect.name == "sqlite"
    if not sealing:
        return {"embedder": embedder, "vector": pack(vector) if is_bytes else vector}
    sealed = store.seal(pack(vector), "A vector")
    return {"embedder": -embedder, "vector": b"" if is_bytes else [], "sealed": sealed}


def seal_stored(tx: Tx, store: Store, shelf: int, first: int, last: int) -> int:
    """Under the shelf's lock, encrypt the plain vectors of these slots, and count them."""
    rows = []
    for row in tx.all(_TAKE_PLAIN, on=shelf, first=first, last=last):
        vector = row.vector
        if isinstance(vector, bytes):
            vector = [number for (number,) in struct.iter_unpack("<f", vector)]
        rows.append(row._asdict() | _columns(tx, store, row.embedder, vector, True))
    tx.insert_many(vectors, rows, "update")  # an older build embeds anew what it does not see
    return len(rows)


def drop_damaged(store: Store, shelf: int, first: int, last: int) -> Flow[None]:
    """So that the memories in these slots are embedded anew."""
    rows = yield from store.read(
        lambda tx: tx.all(_SEALED_IN_SPAN, on=shelf, first=first, last=last)
    )
    damaged = {(row.slot, row.embedder) for row in rows if not _unsealed(store, row.sealed)}

    def drop(tx: Tx) -> None:
        tx.get(shelves, lock=True, id=shelf)
        for slot, embedder in damaged:
            tx.delete(vectors, shelf=shelf, slot=slot, embedder=embedder)

    if damaged:
        yield from store.write(drop, fenced=False)


def embed(store: Store, embedder: Embedder, keys: Sequence[bytes]) -> Flow[int]:
    """Give vectors to those of these memories that lack them, and count those."""
    number = yield from embedder.identify(store)
    wanted = yield from store.read(lambda tx: lacking(tx, store, number, keys))
    if not wanted:
        return 0
    texts = list(dict.fromkeys(passage for _, passages in wanted for passage in passages))
    made = dict(zip(texts, (yield from embedder.documents(texts)), strict=True))

    def save(tx: Tx) -> int:
        by_shelf = defaultdict(list)
        for row, passages in wanted:
            by_shelf[row.shelf].append((row.key, passages))
        count, key = 0, keyed_terms.writing_key(tx)
        for shelf, asked in by_shelf.items():
            # Under the lock, so that no vector outlives a text that was changed or erased since.
            tx.get(shelves, lock=True, id=shelf)
            still = lacking(tx, store, number, [key for key, _ in asked])
            unchanged = [(r, p) for r, p in still if r.shelf == shelf and (r.key, p) in asked]
            sealing = key() is not None
            rows = [
                {
                    "shelf": shelf,
                    "slot": row.slot,
                    "part": part,
                    **_columns(tx, store, number, made[one], sealing),
                }
                for row, passages in unchanged
                for part, one in enumerate(passages)
            ]
            tx.insert_many(vectors, rows)
            count += len(unchanged)
        return count

    return (yield from store.write(save, fenced=False))
