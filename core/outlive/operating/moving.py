"""Moving a SQLite ledger to PostgreSQL, row for row. Payloads pass as stored, so no key is needed.

Two ledgers with the same open runs would each send their effects. So the file is shut first, and
is opened again only if the copy is known not to have been committed.
"""

import contextlib
import struct
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from outlive.db import Query, Tx, migrations, schema
from outlive.db.database import Database
from outlive.db.declared import metadata
from outlive.db.large import record
from outlive.db.location import PostgresServer, SqliteFile
from outlive.errors import UsageError
from outlive.ledger import Ledger
from outlive.memory.tables import vectors
from outlive.operating.opening import StillInUse, live_leases, stored_revision
from outlive.runs.tables import workers

_NOT_RECORDS = (schema.meta, schema.commits, schema.shards, workers)
_FINISHED = "outlive_moved"
"""A table left in a shut file once its copy is committed. An interrupted move leaves none."""

_BATCH_ROWS = 1000
_BATCH_BYTES = 4 * 2**20


def move_to_postgres(source: Ledger, target: Ledger) -> int:
    """Copy every record in one transaction, and return how many rows that were."""
    old, new = source._store.database, target._store.database
    if not isinstance(old.location, SqliteFile) or not isinstance(new.location, PostgresServer):
        raise UsageError("A ledger moves from a SQLite file to PostgreSQL: name that with --url.")
    stored_revision(source)
    tables = [table for table in metadata.sorted_tables if table not in _NOT_RECORDS]

    def fill(tx: Tx) -> int:
        migrations.upgrade(tx)
        # Every write reads this table first: those under way end, and new ones wait.
        tx.execute(sa.text(f"LOCK TABLE {schema.meta.name}"))
        used = any(tx.scalar(sa.select(1).select_from(table).limit(1)) for table in tables)
        if used or tx.scalar(sa.select(schema.meta.c.encryption)):
            raise UsageError(
                f"{new.location} already holds a ledger, and a move needs an empty one. "
                "Nothing was changed."
            )

        def copy_all(file: Tx) -> int:
            copied = sum(_copy(table, file, tx) for table in tables)
            meta = file.get(schema.meta, id=1)
            tx.update(schema.meta, {"id": 1}, encryption=meta.encryption, handlers=meta.handlers)
            tx.update(schema.meta, {"id": 1}, large=record.moved(meta.large))
            return copied

        with _shut(old):
            return old.backend.migrate(copy_all)

    copied = new.backend.migrate(fill)
    old.backend.migrate(lambda tx: tx.execute(sa.text(f"CREATE TABLE {_FINISHED} (id INTEGER)")))
    return copied


@contextlib.contextmanager
def _shut(database: Database) -> Iterator[None]:
    """Let no process write to the file again, unless the block raises."""

    def shut(tx: Tx) -> Any:
        before = tx.scalar(sa.select(schema.meta.c.oldest_build))
        if before != schema.MOVED:
            migrations.upgrade(tx)
            if held := live_leases(tx, database):
                raise StillInUse(
                    f"Processes still hold leases on {database.location} ({held}). "
                    "Nothing was changed. Stop them, then try again."
                )
        elif sa.inspect(tx.sqlalchemy()).has_table(_FINISHED):
            raise UsageError(
                f"{database.location} has moved already, and a second copy would send its open "
                "runs' effects again. Nothing was changed. Use the database that it moved to."
            )
        elif migrations.revision(tx) != schema.BUILD:
            raise UsageError("Finish this move with the build of Outlive that began it.")
        tx.update(schema.meta, {"id": 1}, oldest_build=schema.MOVED)
        return before

    before = database.backend.migrate(shut)
    try:
        yield
    except BaseException:
        database.backend.migrate(lambda tx: tx.update(schema.meta, {"id": 1}, oldest_build=before))
        raise


def _copy(table: sa.Table, source: Tx, target: Tx) -> int:
    # Columns without types, which a transaction does not encrypt.
    bare = sa.table(table.name, *(sa.column(c.name) for c in table.c))
    insert = Query(bare.insert().values({c.name: sa.bindparam(c.name) for c in table.c}))
    copied = 0
    for batch in _batches(table, source):
        target.many(insert, batch)
        copied += len(batch)
        target.scalar(sa.select(1))  # sends the batch, which would else be held back in memory
    if (numbered := table.autoincrement_column) is not None:
        sequence = sa.func.pg_get_serial_sequence(table.name, numbered.name)
        target.scalar(sa.select(sa.func.setval(sequence, sa.func.max(numbered))))
    return copied


def _batches(table: sa.Table, source: Tx) -> Iterator[list[dict[str, Any]]]:
    batch: list[dict[str, Any]] = []
    size = 0
    with source.sqlalchemy().execute(table.select()) as result:
        for found in result.mappings():
            batch.append(row := dict(found))
            size += sum(len(value) for value in row.values() if isinstance(value, bytes))
            if table is vectors:
                row["vector"] = [number for (number,) in struct.iter_unpack("<f", row["vector"])]
            if len(batch) == _BATCH_ROWS or size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch
