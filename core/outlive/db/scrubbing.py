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


def may_rebuild_unasked(cursor: sqlite3.Cursor) -> bool:
    """Not with the application's tables in it, whose implicit row ids may change."""
    [(pages,)] = cursor.execute("PRAGMA page_count").fetchall()
    [(size,)] = cursor.execute("PRAGMA page_size").fetchall()
    return pages * size <= SMALL_BYTES and not cursor.execute(_FOREIGN).fetchall()


def empty_log(cursor: sqlite3.Cursor) -> bool:
    """The caller has the turn to write, so this waits only a moment for a reader to finish."""
    [(patience,)] = cursor.execute("PRAGMA busy_timeout").fetchall()
    cursor.execute("PRAGMA busy_timeout=100").fetchall()
    try:
        [(busy, _, _)] = cursor.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    finally:
        cursor.execute(f"PRAGMA busy_timeout={patience}").fetchall()
    return not busy
