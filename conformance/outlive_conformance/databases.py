"""An empty ledger for each case, in a file or a schema that is the suite's own."""

import contextlib
import secrets
import shutil
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from sqlalchemy import URL

from outlive import DatabaseUnavailable, Ledger
from outlive.db.layout import Layout
from outlive_conformance.points import PATIENCE


class Site(Protocol):
    """Where one case keeps its ledger."""

    url: str

    def faults(self) -> list[str]:
        """What the database's own integrity check finds."""

    def execute(self, statements: str) -> None:
        """Run SQL behind the ledger's back, in each of its shards."""


class Sites(Protocol):
    def lend(self, folder: Path) -> contextlib.AbstractContextManager[Site]: ...

    def close(self) -> None: ...


def _migrate(url: str) -> None:
    with Ledger(url) as ledger:
        ledger.runs.list()


class File:
    def __init__(self, path: Path) -> None:
        self.path, self.url = path, str(path)

    def faults(self) -> list[str]:
        with contextlib.closing(sqlite3.connect(self.path)) as connection:
            found = connection.execute("PRAGMA integrity_check").fetchall()
        return [line for (line,) in found if line != "ok"]

    def execute(self, statements: str) -> None:
        with contextlib.closing(sqlite3.connect(self.path, PATIENCE)) as connection:
            connection.executescript(statements)


class Files:
    """Each is a copy of one that was migrated."""

    def __init__(self, folder: Path) -> None:
        self._empty = folder / "empty.db"
        _migrate(str(self._empty))

    @contextlib.contextmanager
    def lend(self, folder: Path) -> Iterator[Site]:
        yield File(shutil.copyfile(self._empty, folder / "outlive.db"))

    def close(self) -> None:
        """The files go with the suite's folder."""


class Schema:
    def __init__(self, server: URL, shards: int = 1) -> None:
        self.name = f"outlive_conformance_{secrets.token_hex(6)}"
        options = f"{server.query.get('options', '')} -csearch_path={self.name}".strip()
        url = server.set(drivername="postgresql").update_query_dict({"options": options})
        url = url.update_query_dict({"shards": str(shards)} if shards > 1 else {})
        layout = Layout(self.name, shards)
        self._all = [str(layout.schema_of(number)) for number in range(shards)]
        self._default = self._all[layout.shard_of("default")]
        self.url = url.render_as_string(hide_password=False)
        self._server = server
        self._used: list[str] = []

    @contextlib.contextmanager
    def _connect(self, schema: str | None = None) -> Iterator[Any]:
        import psycopg

        # libpq reads a plus in a URL as a plus, so the parts are passed one by one.
        parts = self._server.translate_connect_args(username="user", database="dbname")
        options = f"{self._server.query.get('options', '')} -csearch_path={schema or self.name}"
        settings: dict[str, Any] = {**parts, **self._server.query, "options": options}
        try:
            connection = psycopg.connect(autocommit=True, **settings)
        except psycopg.Error as error:
            raise DatabaseUnavailable(f"The suite cannot reach PostgreSQL: {error}") from None
        with connection:
            yield connection

    def create(self) -> None:
        import psycopg

        with self._connect() as connection:
            try:
                connection.execute(f"CREATE SCHEMA {self.name}")
            except psycopg.Error as error:
                raise DatabaseUnavailable(f"The suite needs a schema of its own: {error}") from None
            # A pooler may ignore the search path, and the ledger would then be the user's own.
            if connection.execute("SELECT current_schema()").fetchone()[0] != self.name:
                raise DatabaseUnavailable("The search path was ignored. Connect without a pooler.")
            _migrate(self.url)
            listed = "SELECT schemaname, tablename FROM pg_tables WHERE schemaname = ANY(%s)"
            tables = [".".join(table) for table in connection.execute(listed, [self._all])]
            self._used = [
                table
                for table in tables
                if not connection.execute(f"SELECT 1 FROM {table} LIMIT 1").fetchone()
            ]

    def execute(self, statements: str) -> None:
        for schema in self._all:
            self._execute(statements, schema)

    def _execute(self, statements: str, schema: str | None = None) -> None:
        with self._connect(schema) as connection:
            connection.execute(statements)

    def empty(self) -> None:
        deletes = (f"DELETE FROM {table}" for table in self._used)
        forget = "UPDATE {}.outlive_meta SET handlers = NULL, large = NULL"
        self._execute(";".join([*deletes, *map(forget.format, self._all)]))

    def faults(self) -> list[str]:
        """amcheck's findings. Where that cannot be had, every row is read instead."""
        import psycopg

        with (
            self._connect(self._default) as connection,
            connection.transaction(force_rollback=True),
        ):
            try:
                with connection.transaction():
                    connection.execute(f"CREATE EXTENSION amcheck SCHEMA {self._default}")
                checks = _AMCHECK
            except psycopg.Error:
                checks = [f"SELECT 1 FROM {t} AS t WHERE t::text IS NULL" for t in self._used]
            try:
                return [str(row[0]) for check in checks for row in connection.execute(check)]
            except (psycopg.errors.DataCorrupted, psycopg.errors.IndexCorrupted) as error:
                return [str(error)]

    def drop(self) -> None:
        self._execute(f"DROP SCHEMA IF EXISTS {', '.join(self._all)} CASCADE")


_OURS = "SELECT oid FROM pg_class WHERE relnamespace = current_schema()::regnamespace"
_AMCHECK = [
    f"WITH t AS MATERIALIZED ({_OURS} AND relkind = 'r') SELECT msg FROM t, verify_heapam(t.oid)",
    f"WITH i AS MATERIALIZED ({_OURS} AND relam = (SELECT oid FROM pg_am WHERE amname = 'btree')) "
    "SELECT oid FROM i WHERE bt_index_check(i.oid, true)::text <> ''",
]


class Schemas:
    """As many as there are cases at one time. Each is emptied and lent again."""

    def __init__(self, server: URL, shards: int = 1) -> None:
        self._server, self._shards = server, shards
        self._made: list[Schema] = []
        self._free = [self._make()]

    def _make(self) -> Schema:
        schema = Schema(self._server, self._shards)
        self._made.append(schema)
        try:
            schema.create()
        except BaseException:
            self._made.remove(schema)
            with contextlib.suppress(DatabaseUnavailable):
                schema.drop()
            raise
        return schema

    @contextlib.contextmanager
    def lend(self, folder: Path) -> Iterator[Site]:
        try:
            schema = self._free.pop()
        except IndexError:
            schema = self._make()
        yield schema
        schema.empty()
        self._free.append(schema)

    def close(self) -> None:
        while self._made:
            self._made.pop().drop()
