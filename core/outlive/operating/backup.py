"""A copy of a SQLite ledger, made while it is in use."""

import os
import tempfile
from pathlib import Path

from outlive.db.location import SqliteFile
from outlive.errors import DatabaseError, UsageError
from outlive.ledger import Ledger
from outlive.operating.opening import connect


def back_up(ledger: Ledger, destination: Path) -> int:
    """Write one checked snapshot to a new file, and return its size. Writers are not held up."""
    location = ledger._store.database.location
    if not isinstance(location, SqliteFile) or location.path is None:
        raise UsageError("Only a SQLite file is backed up this way. For PostgreSQL use pg_dump.")
    if os.path.lexists(destination):
        raise UsageError(f"{destination} exists. Name a new file.")
    if str(destination.resolve()) in (f"{location}-{end}" for end in ("wal", "shm", "journal")):
        raise UsageError(f"SQLite keeps the name {destination.name} for itself. Name another file.")
    try:
        # The destination appears whole or not at all, and only its owner can read it.
        with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".outlive-") as folder:
            partial = Path(folder, "partial").resolve()
            partial.touch(0o600)
            _copy(location.path, partial)
            _sync(partial)
            partial.rename(destination)
        _sync(destination.parent)
        return destination.stat().st_size
    except OSError as error:
        raise UsageError(f"Cannot write {destination}: {error.strerror}.") from None


def _copy(source: Path, copy: Path) -> None:
    with connect(source) as connection:
        # Unlike a copy of pages, this leaves behind what was deleted.
        connection.execute("VACUUM INTO ?", [str(copy)])
    with connect(copy) as connection:
        (verdict,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
    if verdict != "ok":
        raise DatabaseError(f"The copy is damaged ({verdict}), so none was kept.")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
