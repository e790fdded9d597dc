"""Storing vectors, and comparing a shelf's with a query's. The comparison is exact."""

import functools
import operator
import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sqlalchemy import bindparam, exists, func, select, text

from outlive.base.flow import Flow
from outlive.db import Query, Row, Store, Tx
from outlive.memory import reading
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
            vectors.c.embedder == bindparam("embedder"),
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
            f"FROM {vectors.name} WHERE shelf = :on AND embedder = :embedder"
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


def similarity(tx: Tx, on: Sequence[Row], embedder: int, query: Vector) -> Scores:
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
        count = 0
        for shelf, asked in by_shelf.items():
            # Under the lock, so that no vector outlives a text that was changed or erased since.
            tx.get(shelves, lock=True, id=shelf)
            still = lacking(tx, store, number, [key for key, _ in asked])
            unchanged = [(r, p) for r, p in still if r.shelf == shelf and (r.key, p) in asked]
            rows = [
                {
                    "shelf": shelf,
                    "slot": row.slot,
                    "embedder": number,
                    "part": part,
                    "vector": pack(made[one]) if tx.dialect.name == "sqlite" else made[one],
                }
                for row, passages in unchanged
                for part, one in enumerate(passages)
            ]
            tx.insert_many(vectors, rows)
            count += len(unchanged)
        return count

    return (yield from store.write(save, fenced=False))
