"""Whether a user's SQLAlchemy engine connects to the database that its URL names.

SQLAlchemy has no public way to ask, so this reads the function that the pool connects with. One
that it does not recognise counts as the user's own, which errs on the side of looking or refusing.
"""

import inspect
import os
import sqlite3
from typing import Any

from sqlalchemy import Engine, QueuePool, create_engine

from outlive.errors import ConfigurationError

_ADDRESS = ("host", "hostaddr", "port", "unix_sock", "database", "dbname", "dsn", "service")
_OWN_WAY = "makes its own connections (creator=, async_creator=, pool= or a do_connect listener)"


def sqlite_file(engine: Engine) -> str | None:
    """The file that the engine opens, "" for none, or None if that is as its URL says."""
    if _connect_args(engine) is not None:
        return None
    advice = "Give the ledger the file's path."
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


def require_url_suffices(engine: Engine) -> None:
    """For a PostgreSQL engine whose connections the ledger cannot use."""
    given = _connect_args(engine)
    if given is None:
        fault = _OWN_WAY
    else:
        stated = engine.dialect.create_connect_args(engine.url)[1]
        names = _ADDRESS if engine.url.database else (*_ADDRESS, "user")  # it names the default
        if not (moved := [name for name in names if given.get(name) != stated.get(name)]):
            return
        fault = f"has {', '.join(moved)} in its connect_args"
    raise ConfigurationError(
        f"This {engine.dialect.driver} engine {fault}, so its URL may name another database. "
        "Give the ledger a full URL, or a sync postgresql+psycopg engine."
    )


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
