"""Opening a ledger that must be there already, and bringing its schema up on request."""

import contextlib
import sqlite3
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from sqlalchemy import select

from outlive.db import Tx, leases, migrations, schema, setup
from outlive.db.database import Database
from outlive.db.layout import Layout
from outlive.db.location import SqliteFile
from outlive.db.records import Record
from outlive.effects.tables import effects
from outlive.errors import ConfigurationError, DatabaseError, OutliveError
from outlive.ledger import Ledger
from outlive.runs.tables import runs, workers


class NoLedger(ConfigurationError):
    """The path or URL leads to no database that Outlive has used."""


class StillInUse(OutliveError):
    """Processes of an older build hold leases, so a breaking revision was not applied."""


class Migration(Record):
    before: int
    """0 if the ledger is new."""
    after: int


@contextlib.contextmanager
def connect(path: Path) -> Iterator[sqlite3.Connection]:
    """A bare connection that neither creates the file nor sets it up."""
    try:
        uri = f"{path.as_uri()}?mode=rw"
        with contextlib.closing(sqlite3.connect(uri, uri=True, timeout=30)) as connection:
            yield connection
    except sqlite3.Error as error:
        raise DatabaseError(f"{path}: {error}.") from None


def stored_revision(ledger: Ledger) -> int:
    """The schema's revision, found without creating or migrating anything."""
    database = ledger._store.database
    location, revision = database.location, 0
    if not isinstance(location, SqliteFile):
        revision = database.backend.migrate(migrations.revision)
    elif location.path is not None and location.path.exists():
        with connect(location.path) as connection:
            table = migrations.VERSION_TABLE
            if connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [table]).fetchall():
                (number,) = connection.execute(f"SELECT max(version_num) FROM {table}").fetchone()
                revision = int(number or 0)
    if not revision:
        raise NoLedger(
            f"There is no ledger at {location}. Check --url or $OUTLIVE_URL; "
            "`outlive migrate` makes a new one."
        )
    return revision


def lay_out(database: Database) -> Layout:
    """Let `backend.migrate` reach each shard of a ledger that exists, without opening it."""
    backend, location = database.backend, database.location
    wanted = None if isinstance(location, SqliteFile) else location.shards
    backend.layout = backend.migrate(lambda tx: setup.layout_of(tx, wanted))
    return backend.layout


def live_leases(tx: Tx, database: Database) -> str:
    """How many runs, effects and workers' places a live process holds; empty if none."""
    return _listed(_leases(tx, database))


def live_leases_anywhere(database: Database) -> str:
    """`live_leases`, of all shards together."""

    def count(tx: Tx) -> Counter[str]:
        return _leases(tx, database) if migrations.revision(tx) else Counter()

    shards = range(lay_out(database).count)
    return _listed(sum((database.backend.migrate(count, shard) for shard in shards), Counter()))


def _listed(held: Counter[str]) -> str:
    return ", ".join(f"{name}: {live}" for name, live in held.items() if live)


def _leases(tx: Tx, database: Database) -> Counter[str]:
    held: Counter[str] = Counter()
    for name, table in (("runs", runs), ("effects", effects), ("workers", workers)):
        owned = tx.all(select(table.c.owner, table.c.due_at).where(table.c.owner.is_not(None)))
        held[name] = sum(not leases.owner_gone(tx, database, row) for row in owned)
    return held


def migrate(ledger: Ledger) -> Migration:
    """Apply every missing revision, unless one would shut out a process that is at work."""
    database = ledger._store.database

    def refuse_while_leased(tx: Tx) -> None:
        # This build cannot have connected, so every lease is an older build's.
        if held := held_before or live_leases(tx, database):
            raise StillInUse(
                f"Older processes still hold leases ({held}), and this migration "
                "would shut them out. Nothing was changed. Stop them, then try again."
            )

    backend, location = database.backend, database.location
    before = backend.migrate(migrations.revision)
    # Shards are migrated one by one, so a lease in the last must be known before the first.
    held_before = live_leases_anywhere(database) if 0 < before < schema.BUILD else ""
    wanted = None if isinstance(location, SqliteFile) else location.shards
    setup.bring_up(backend, wanted, refuse_while_leased)
    return Migration(before=before, after=backend.migrate(migrations.revision))
