"""A copy of a SQLite ledger, made while it is in use."""

import os
import tempfile
from pathlib import Path

from outlive.base.names import new_id
from outlive.base.telemetry import log
from outlive.db import files
from outlive.db.large.record import Record
from outlive.db.location import SqliteFile
from outlive.errors import DatabaseError, DatabaseUnavailable, UsageError
from outlive.ledger import Ledger
from outlive.operating.opening import connect

_TRIES = 10
_STILL_NAMED = "SELECT 1 FROM outlive_parts WHERE key = ? AND object = ?"
_TAKE_IN = "UPDATE outlive_parts SET content = ?, object = NULL WHERE key = ?"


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
            _snapshot(ledger, location.path, partial)
            _check(partial)
            files.sync(partial)
            partial.rename(destination)
        files.sync(destination.parent)
        return destination.stat().st_size
    except OSError as error:
        raise UsageError(f"Cannot write {destination}: {error.strerror}.") from None


def _snapshot(ledger: Ledger, source: Path, copy: Path) -> None:
    for _ in range(_TRIES):
        os.truncate(copy, 0)
        with connect(source) as connection:
            # Unlike a copy of pages, this leaves behind what was deleted.
            connection.execute("VACUUM INTO ?", [str(copy)])
        if _take_in_objects(ledger, source, copy):
            return
    raise DatabaseUnavailable("Objects were removed faster than they could be copied. Try again.")


def _take_in_objects(ledger: Ledger, source: Path, copy: Path) -> bool:
    """The copy then shares nothing with the ledger. False if one has been released meanwhile."""
    with connect(copy) as file, connect(source) as live:
        if not file.execute("SELECT 1 FROM sqlite_master WHERE name = 'outlive_parts'").fetchone():
            return True
        [(stored,)] = file.execute("SELECT large FROM outlive_meta")
        if stored is None or (now := Record.parse(stored)).location is None:
            return True
        store = ledger._store.database.blobs.of(now)
        named = file.execute("SELECT key, object FROM outlive_parts WHERE object IS NOT NULL")
        # Kept beside the copy, so that another try has to fetch only what is new.
        fetched = {key: copy.with_name(f"object-{name}") for key, name in named.fetchall()}
        is_whole = True
        for key, path in fetched.items():
            name = path.name.removeprefix("object-")
            if path.exists():
                continue
            if (content := store.get(now.prefix, name)) is not None:
                path.write_bytes(content)
            elif live.execute(_STILL_NAMED, [key, name]).fetchall():
                log.warning("Object %s is missing, so the backup lacks it too.", name)
            else:
                is_whole = False
        if not is_whole:
            return False
        file.execute("BEGIN")
        for key, path in fetched.items():
            file.execute(_TAKE_IN, [path.read_bytes() if path.exists() else None, key])
        file.execute("DELETE FROM outlive_loose_objects")
        file.execute("UPDATE outlive_meta SET large = ?", [Record(new_id()).text()])
        file.execute("COMMIT")
    return True


def _check(copy: Path) -> None:
    with connect(copy) as connection:
        (verdict,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
    if verdict != "ok":
        raise DatabaseError(f"The copy is damaged ({verdict}), so none was kept.")
