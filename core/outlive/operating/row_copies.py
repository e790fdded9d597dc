"""Copying a ledger's rows as they are stored, a few megabytes at a time. No key is needed."""

import contextlib
import functools
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeAlias, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from outlive.db import Query, Tx
from outlive.db.layout import Layout
from outlive.db.postgres_tx import PostgresTx
from outlive.history.checkpoints.tables import tombstones
from outlive.operating.shard_placement import Places, record_tables
from outlive.runs.tables import starts, turns

T = TypeVar("T")
_Values: TypeAlias = dict[str, Any]

_BATCH_ROWS = 2000
_BATCH_BYTES = 4 * 2**20
_NUMBER = 32  # bytes of memory for each number of a vector


class End(Protocol):
    """The ledger that the rows leave, or the one that they arrive in."""

    layout: Layout

    def run(self, op: Callable[[Tx], T], shard: int) -> T: ...


def copy(source: End, target: End) -> int:
    """Read each row once, and count them. Nothing else may write to either meanwhile."""
    copied = 0
    with contextlib.closing(Places(source.layout, target.layout)) as places:
        for table in record_tables():
            rows = _Rows(table, are_merged=source.layout.count > 1)
            for origin in range(source.layout.count):
                for batch in rows.batches(source, origin):
                    by_shard = defaultdict(list)
                    for row in batch:
                        for shard in places.of(table, row, origin):
                            by_shard[shard].append(row)
                    for shard, own in by_shard.items():
                        target.run(functools.partial(rows.insert, own), shard)
                    copied += len(batch)
    return copied


class _Rows:
    """The statements that read and write one table."""

    def __init__(self, table: sa.Table, *, are_merged: bool) -> None:
        def is_vector(column: sa.Column[Any]) -> bool:
            return isinstance(column.type.dialect_impl(PostgresTx.dialect), sa.ARRAY)

        self._table = table
        self._flags = [c.name for c in table.c if isinstance(c.type, sa.Boolean)]
        self._vectors = [c.name for c in table.c if is_vector(c)]
        self._key = table.primary_key.columns.keys()
        # Columns without types, which a transaction neither encrypts nor decrypts.
        columns = (sa.Column[Any](c.name, primary_key=c.primary_key) for c in table.c)
        self._bare = bare = sa.Table(table.name, sa.MetaData(), *columns)
        self._sizes, self._values = self._pages(self._size), self._pages(lambda _: bare)
        insert = postgresql.insert(bare).inline()
        insert = insert.values({c.name: sa.bindparam(c.name) for c in bare.c})
        may_repeat = are_merged and "tenant" not in table.c
        self._insert = Query(self._merging(insert) if may_repeat else insert)

    def _pages(self, what: Callable[[str], Any]) -> tuple[Query, Query]:
        """The first page, and the one after a key."""
        key = [self._bare.c[name] for name in self._key]
        later = sa.tuple_(*key) > sa.tuple_(*(sa.bindparam(f"after_{name}") for name in self._key))
        most = sa.bindparam("limit", type_=sa.Integer)

        def page(dialect: str) -> Any:
            return sa.select(what(dialect)).select_from(self._bare).order_by(*key).limit(most)

        return Query(page), Query(lambda dialect: page(dialect).where(later))

    def _size(self, dialect: str) -> Any:
        size: Any = sa.literal_column("0", sa.Integer)
        for column in self._table.c:
            stored = self._bare.c[column.name]
            if column.name in self._vectors and dialect == "postgresql":
                size += sa.func.coalesce(sa.func.cardinality(stored), 0) * _NUMBER
            elif isinstance(column.type, sa.LargeBinary | sa.Text):
                weight = _NUMBER // 4 if column.name in self._vectors else 1
                size += sa.func.coalesce(sa.func.length(stored), 0) * weight
        return size

    def _merging(self, insert: postgresql.Insert) -> postgresql.Insert:
        """An earlier move may have put a row in every shard, where only its tenant's changed it."""
        old, new, key = self._bare.c, insert.excluded, self._key
        if self._table is tombstones:
            both = {"slots": old.slots.op("||")(new.slots)}
            is_new = sa.func.pg_catalog.position(old.slots, new.slots) == 0
            return insert.on_conflict_do_update(index_elements=key, set_=both, where=is_new)
        if rising := {turns: "last_position", starts: "until_at"}.get(self._table):
            is_later = new[rising] > old[rising]
            return insert.on_conflict_do_update(index_elements=key, set_=dict(new), where=is_later)
        return insert.on_conflict_do_nothing(index_elements=key)

    def batches(self, source: End, shard: int) -> Iterator[list[_Values]]:
        after: _Values = {}

        def page(queries: tuple[Query, Query], limit: int) -> list[tuple[Any, ...]]:
            return source.run(
                lambda tx: tx.tuples(queries[bool(after)], limit=limit, **after), shard
            )

        while sizes := page(self._sizes, _BATCH_ROWS):
            for count in _counts([size for (size,) in sizes]):
                batch = [self._for_postgres(row) for row in page(self._values, count)]
                after = {f"after_{name}": batch[-1][name] for name in self._key}
                yield batch
            if len(sizes) < _BATCH_ROWS:
                return

    def _for_postgres(self, stored: tuple[Any, ...]) -> _Values:
        row = dict(zip(self._table.c.keys(), stored, strict=True))
        for name in self._flags:
            row[name] = None if row[name] is None else bool(row[name])
        for name in self._vectors:
            if isinstance(row[name], bytes):
                row[name] = [number for (number,) in struct.iter_unpack("<f", row[name])]
        return row

    def insert(self, rows: list[_Values], tx: Tx) -> None:
        tx.many(self._insert, rows)


def _counts(sizes: list[int]) -> Iterator[int]:
    """How many rows each batch takes, of rows with these sizes."""
    count = total = 0
    for size in sizes:
        if count and total + size > _BATCH_BYTES:
            yield count
            count = total = 0
        count, total = count + 1, total + size
    yield count
