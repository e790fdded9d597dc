"""Work counted and not timed, and tables filled without doing the work."""

import contextlib
import hashlib
from collections import Counter

from sqlalchemy import text

from outlive.base import flow
from outlive.db.query import IN_SCHEMA

_ROWS_READ = text(
    "SELECT sum(pg_stat_get_xact_tuples_returned(oid))::bigint FROM pg_class "
    "WHERE starts_with(relname, 'outlive_') AND NOT starts_with(relname, 'outlive_commits')"
)


@contextlib.contextmanager
def metered(ledger):
    """Counts `writes`, and as `work` the rows that PostgreSQL reads or tens of SQLite's steps."""
    backend, counts = ledger._store.database.backend, Counter()
    read, submit, write = backend.read, backend.submit, backend.write

    def counted(op):
        def on_sqlite(tx):
            tx._cursor.connection.set_progress_handler(lambda: counts.update(work=1), 10)
            try:
                return op(tx)
            finally:
                tx._cursor.connection.set_progress_handler(None, 0)

        def on_postgres(tx):
            before, result = tx.scalar(_ROWS_READ), op(tx)
            counts["work"] += tx.scalar(_ROWS_READ) - before
            return result

        return lambda tx: (on_sqlite if tx.dialect.name == "sqlite" else on_postgres)(tx)

    def writing(send):
        return lambda op, *where: counts.update(writes=1) or send(counted(op), *where)

    backend.read = lambda op, _, *where: read(counted(op), False, *where)
    # Each backend has one of these call the other.
    name, send = ("submit", submit) if hasattr(backend, "_writer") else ("write", write)
    setattr(backend, name, writing(send))
    try:
        yield counts
    finally:
        del backend.read
        delattr(backend, name)


def unique(*parts):
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()


def copy_rows(ledger, table, template, numbers, vary):
    """Add a copy of a row for each number, with the columns that `vary` gives for that."""
    rows = [template._asdict() | vary(n) for n in numbers]
    write(ledger, lambda tx: tx.insert_many(table, rows))


def analyze(ledger, tables):
    """As a server does by itself."""

    def op(tx):
        for table in tables if tx.dialect.name == "postgresql" else ():
            tx.execute(text(f"ANALYZE {IN_SCHEMA}{table.name}"))

    write(ledger, op)


def write(ledger, op):
    return flow.run(ledger._store.write(op))
