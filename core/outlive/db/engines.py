"""`Ledger(engine)` takes a SQLAlchemy engine's settings, and opens connections of its own.

The engine's pool is left alone. A sync `postgresql+psycopg` engine makes the connections, with all
its arguments and listeners. A `do_connect` listener that raises, say while a token is renewed, is
called again within `timeout`.

From any other PostgreSQL engine the ledger takes the URL, and each further setting is either
honoured or refused with a `ConfigurationError` that names it:

- **Used:** libpq's parameters in `connect_args`, such as `sslmode` and `sslrootcert`;
  `server_settings` and `options`; asyncpg's `ssl` as a mode or a bool, `direct_tls`, `timeout`,
  `password`, `passfile`, `target_session_attrs`, `krbsrvname` and `gsslib`. `ssl=True` is
  `verify-full`, with the system's authorities.
- **Refused:** `role` and `session_authorization`, an `SSLContext`, and a function as `password`.
  Give a URL with `sslmode`, `sslrootcert`, `sslcert` and `sslkey`, or a sync psycopg engine.
- **Refused, since the URL may name another database:** `creator`, `async_creator`, `pool`, a
  `do_connect` listener, and a host, database or user in `connect_args`.
- **Not run:** a `connect` listener. A warning names it.
- **Replaced by the ledger's own:** statement caches, row factories and `command_timeout`.

A schema that the engine names, in `schema_translate_map={None: "app"}` or first in a `search_path`
in `connect_args`, is the ledger's too, unless you pass `schema=`. But a ledger that is already
where the URL alone leads stays in use, with a warning, because an empty one would know of no
effect. If both places hold a ledger, choose with `schema=`.

On SQLite a ledger takes only the file's path, and sets its own pragmas. It follows a sync engine's
`creator` to its file. It refuses an async engine's `creator`, libsql, SQLCipher, a `file:` URI, and
a `schema_translate_map` that leads to an attached database.
"""

# SQLAlchemy has no public way to ask, so this reads the function that the pool connects with.
# One that it does not recognise counts as the user's own, which errs on the side of looking or
# refusing.

import functools
import inspect
import os
import sqlite3
from typing import Any, NamedTuple, NoReturn

from sqlalchemy import URL, Engine, QueuePool, create_engine, func, select, text

from outlive.base.telemetry import log
from outlive.db import connect_args
from outlive.db.layout import check_schema, schemas_in
from outlive.db.schema import VERSION_TABLE
from outlive.db.tx import Tx
from outlive.errors import ConfigurationError

_ADDRESS = ("host", "hostaddr", "port", "unix_sock", "database", "dbname", "dsn", "service", "user")
_OWN_WAY = "makes its own connections (creator=, async_creator=, pool= or a do_connect listener)"
_PLAIN_SQLITE = ("", "pysqlite", "aiosqlite", "apsw")
_LEDGERS = text(
    "SELECT nspname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace "
    "WHERE relname = :name AND (nspname = :implied OR has_table_privilege(c.oid, 'SELECT'))"
)


class Naming(NamedTuple):
    """How the application's statements find its tables, where the ledger's connections differ."""

    translated: tuple[tuple[str | None, str | None], ...] = ()
    search_path: str | None = None

    @property
    def schema(self) -> str | None:
        """Where the engine would make a table that names none."""
        on_path = schemas_in(self.search_path or "")
        named = (name for name in on_path if name != "$user" and not name.startswith("pg_"))
        schema = dict(self.translated).get(None) or next(named, None)
        return schema and check_schema(schema)


def naming(engine: Engine | None) -> Naming:
    translated = engine and engine.get_execution_options().get("schema_translate_map")
    return Naming(tuple(translated.items()) if translated else ())


def require_plain_sqlite(driver: str) -> None:
    if driver not in _PLAIN_SQLITE:
        raise ConfigurationError(
            f"Outlive opens SQLite files with Python's sqlite3, not with {driver}: the file would "
            "be neither encrypted nor replicated. Give it a plain file's path (encrypt=True "
            "encrypts what it stores), or a PostgreSQL URL."
        )


def sqlite_file(engine: Engine) -> str | None:
    """The file that the engine opens, "" for none, or None if that is as its URL says."""
    advice = "Give the ledger the file's path."
    if (attached := naming(engine).schema) not in (None, "main"):
        raise ConfigurationError(
            f"This SQLite engine's schema_translate_map puts tables in {attached!r}, and a ledger "
            f"cannot be an attached database. {advice}"
        )
    module = getattr(engine.dialect.dbapi, "__name__", "")
    if any(name in module for name in ("cipher", "libsql", "turso")):
        require_plain_sqlite(module)
    if (given := _connect_args(engine)) is not None:
        if given.get("uri") and (engine.url.database or "").startswith("file:"):
            raise ConfigurationError(f"Outlive does not open SQLite URIs (uri=True). {advice}")
        return None
    if engine.dialect.is_async:
        raise ConfigurationError(f"This async SQLite engine {_OWN_WAY}. {advice}")
    try:
        # The creator may hand out a connection that is in use: it is not rolled back or closed.
        link = QueuePool(engine.pool._creator, reset_on_return=None).connect()
        try:
            connection = link.dbapi_connection
            if not isinstance(connection, sqlite3.Connection):
                raise TypeError("they are not the sqlite3 module's")
            cursor = sqlite3.Cursor(connection)
            cursor.row_factory = None
            [(file,)] = cursor.execute(
                "SELECT CAST(file AS BLOB) FROM pragma_database_list WHERE name = 'main'"
            ).fetchall()
        finally:
            link.close()
    except Exception as error:
        raise ConfigurationError(
            f"This SQLite engine {_OWN_WAY}, and its file cannot be found: {error}. {advice}"
        ) from error
    return os.fsdecode(file or b"")


def carried_over(engine: Engine) -> tuple[URL, Naming]:
    """For a PostgreSQL engine whose connections the ledger cannot use: a URL to match it."""

    def refuse(fault: str) -> NoReturn:
        raise ConfigurationError(
            f"This {engine.dialect.driver} engine {fault}. Give the ledger a full URL (TLS goes in "
            "its sslmode, sslrootcert, sslcert and sslkey), or a sync postgresql+psycopg engine."
        ) from None

    if (given := _connect_args(engine)) is None:
        refuse(f"{_OWN_WAY}, so its URL may name another database")
    stated = engine.dialect.create_connect_args(engine.url)[1]
    added = {name: value for name, value in given.items() if value != stated.get(name)}
    if moved := [name for name in _ADDRESS if name in added]:
        refuse(f"has {', '.join(moved)} in its connect_args, so its URL may name another database")
    try:
        parameters, search_path = connect_args.for_libpq(engine.dialect.driver, added)
    except connect_args.NoEquivalent as setting:
        refuse(f"has {setting} in its connect_args, which the ledger cannot take over")
    if "options" in parameters and (earlier := engine.url.query.get("options")):
        parameters["options"] = f"{earlier} {parameters['options']}"
    for listener in engine.pool.dispatch.connect:
        if not (getattr(listener, "__module__", None) or "").startswith("sqlalchemy."):
            _warn_of(getattr(listener, "__qualname__", type(listener).__qualname__))
    url = engine.url.difference_update_query(["ssl"] if "sslmode" in parameters else [])
    return url.update_query_dict(parameters), naming(engine)._replace(search_path=search_path)


@functools.cache
def _warn_of(listener: str) -> None:
    # Most register types with their driver, which is no reason to refuse the engine.
    log.warning(
        "The engine's connect listener %s is for another driver, so the ledger's connections do "
        "not run it. If they need it, give the ledger a sync postgresql+psycopg engine.",
        listener,
    )


def chosen_schema(tx: Tx, implied: str) -> str | None:
    """Whether a ledger goes in the schema that its engine implies, or by the search path.

    An earlier release went by the search path. Its ledger is the one that knows what was sent.
    """
    usual = tx.scalar(select(func.current_schema()))
    if usual == implied:
        return None
    ledgers = {name for (name,) in tx.tuples(_LEDGERS, name=VERSION_TABLE, implied=implied)}
    if usual not in ledgers:
        return implied
    why = f"This engine's schema_translate_map or search_path names the schema {implied!r}"
    if implied in ledgers:
        raise ConfigurationError(
            f"{why}, and both that and {usual!r} hold a ledger. Say with schema= which one has "
            "this application's records: the other would send its effects again."
        )
    log.warning(
        "%s, but there is a ledger in %r already, and that one is used. Pass schema=%r to say so.",
        *(why, usual, usual),
    )
    return None


def _connect_args(engine: Engine) -> dict[str, Any] | None:
    """What the engine passes to its driver, or None if the user's code has a say in that."""
    creator = getattr(engine.pool, "_creator", None)
    if not inspect.isfunction(creator) or creator.__module__ != create_engine.__module__:
        return None
    held = inspect.getclosurevars(creator).nonlocals
    # Another dialect means another engine's pool.
    if held.get("dialect") is not engine.dialect or engine.dialect.dispatch.do_connect:
        return None
    return dict(held["cparams"]) if "cparams" in held else None
