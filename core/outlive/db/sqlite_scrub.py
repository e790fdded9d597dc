"""Taking what was deleted out of a SQLite file and its log.

`secure_delete` overwrites a row where it lies, but not the copies that were left behind when rows
moved between pages. Only rebuilding the file removes those.
"""

import sqlite3

SMALL_BYTES = 32 * 2**20
"""Rebuilding this much holds up writers for a fraction of a second."""

_FOREIGN = (
    "SELECT 1 FROM sqlite_master WHERE type = 'table' "
    "AND name NOT GLOB 'outlive_*' AND name NOT GLOB 'sqlite_*'"
)


def rebuild(connection: sqlite3.Connection, *, asked: bool) -> None:
    """Unless `asked`, not with the application's tables in it, whose row ids may change."""
    [(pages,)] = connection.execute("PRAGMA page_count").fetchall()
    [(size,)] = connection.execute("PRAGMA page_size").fetchall()
    if asked or (pages * size <= SMALL_BYTES and not connection.execute(_FOREIGN).fetchall()):
        connection.execute("VACUUM")


def empty_log(connection: sqlite3.Connection) -> bool:
    """The caller has the turn to write, so this waits only a moment for a reader to finish."""
    connection.execute("PRAGMA busy_timeout=100").fetchall()
    [(busy, _, _)] = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    return not busy
