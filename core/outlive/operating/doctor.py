"""Checks of a ledger's connection, schema, database settings, keys and integrity."""

import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sqlalchemy import Select, exists, func, inspect, select, text

from outlive.base import flow
from outlive.db import Store, Tx, marking, migrations, schema
from outlive.db.layout import Layout
from outlive.db.location import SqliteFile
from outlive.db.setup import if_ready
from outlive.effects.tables import calls, effects, trail
from outlive.errors import DatabaseUnavailable, OutliveError
from outlive.ledger import Ledger
from outlive.operating import encryption_check
from outlive.operating.blobs import large_values
from outlive.operating.damage import damage
from outlive.operating.findings import Finding, Findings, Level
from outlive.operating.opening import lay_out, stored_revision
from outlive.operating.replication import replication
from outlive.operating.rights import rights
from outlive.operating.survey import in_each_shard
from outlive.runs.model import ENDED, RunStatus
from outlive.runs.new_rows import NO_PLACE
from outlive.runs.tables import contents, gates, runs, turns
from outlive.waits.model import WaitStatus
from outlive.waits.tables import waits

_LITTLE_SPACE = 256 * 2**20


def examine(ledger: Ledger) -> list[Finding]:
    """Run the checks. It migrates and mends nothing."""
    checks: dict[str, Callable[[Ledger], Findings]] = {
        "connection": _connection,
        "rights": rights,
        "schema": _schema,
        "settings": _settings,
        "replication": replication,
        "integrity": _integrity,
        "keys": _keys,
        "encryption": encryption_check.encryption,
        "damage": damage,
        "large values": large_values,
    }
    findings = []
    for name, check in checks.items():
        try:
            for level, said in check(ledger):
                findings.append(Finding(check=name, level=level, text=said))
        except OutliveError as error:
            findings.append(Finding(check=name, level=Level.FAILED, text=str(error)))
        if name in ("connection", "schema") and any(f.level is Level.FAILED for f in findings):
            break  # the other checks rest on these
    return findings


def _read(ledger: Ledger, op: Callable[[Tx], Any]) -> Any:
    return flow.run(ledger._store.read(op))


def _connection(ledger: Ledger) -> Findings:
    stored_revision(ledger)
    yield Level.OK, str(ledger._store.database.location)


def _schema(ledger: Ledger) -> Findings:
    database, revision = ledger._store.database, stored_revision(ledger)
    layout = lay_out(database)
    # Opening the ledger would finish a setup that was interrupted.
    if revision >= schema.BUILD and not database.backend.migrate(lambda tx: if_ready(tx, None)):
        yield Level.FAILED, "Not all of its shards have been made. Run `outlive migrate`."
        return
    faults = []
    for shard in range(layout.count):
        try:
            fault = database.backend.migrate(lambda tx: _schema_fault(tx, layout), shard)
        except DatabaseUnavailable:
            raise
        except OutliveError as error:
            fault = str(error)
        if fault:
            faults.append(_in_shard(layout, shard, fault))
    yield from ((Level.FAILED, fault) for fault in faults)
    if not faults:
        each = f" in each of {layout.count} shards" if layout.count > 1 else ""
        yield Level.OK, f"Revision {revision}, with every table and column{each}."


def _in_shard(layout: Layout, shard: int, said: str) -> str:
    return f"Shard {shard} ({layout.schema_of(shard)}): {said}" if layout.count > 1 else said


def _schema_fault(tx: Tx, layout: Layout) -> str | None:
    from outlive.db.declared import metadata

    if not (revision := migrations.revision(tx)):
        return "It is missing. Restore it from a backup."
    if not migrations.is_current(tx):
        behind = f"The database has schema {revision}, and this build has {schema.BUILD}."
        return f"{behind} Run `outlive migrate`."
    found = inspect(tx.sqlalchemy()).get_multi_columns(filter_names=list(metadata.tables))
    stored = {table: {c["name"] for c in columns} for (_, table), columns in found.items()}
    missing = [name for name in metadata.tables if name not in stored] + [
        f"{name}.{column.name}"
        for name, columns in stored.items()
        for column in metadata.tables[name].c
        if column.name not in columns
    ]
    if missing:
        return f"These are missing: {', '.join(missing)}. Restore a backup."
    meta = tx.get(schema.meta, id=1)
    if (meta.shards or 1, meta.shard or 0) != (layout.count, tx.shard):
        return "It holds another shard's or another ledger's records. Restore it from a backup."
    return None


def _settings(ledger: Ledger) -> Findings:
    location = ledger._store.database.location
    if isinstance(location, SqliteFile):
        yield Level.OK, f"SQLite {sqlite3.sqlite_version}, in WAL mode and synced at each commit."
        if location.path is not None:
            yield from _file_settings(location.path)
    else:
        yield from _read(ledger, lambda tx: list(_server_settings(tx)))


def _file_settings(path: Path) -> Findings:
    if path.stat().st_mode & 0o004:
        yield Level.WARNING, f"Every user of this machine may read the file: chmod o-r {path}*"
    if (free := shutil.disk_usage(path.parent).free) < _LITTLE_SPACE:
        yield Level.WARNING, f"The disk has only {free // 2**20} MB free."


def _server_settings(tx: Tx) -> Findings:
    def setting(name: str) -> str:
        return str(tx.scalar(text("SELECT current_setting(:name)"), name=name))

    unsafe = [name for name in ("fsync", "full_page_writes") if setting(name) != "on"]
    for name in unsafe:
        yield Level.FAILED, f"{name} is off, so a power cut can lose or damage what was committed."
    if tx.scalar(text("SELECT pg_is_in_recovery()")):
        yield Level.FAILED, "This server is a standby. Point the ledger at the primary."
    elif not unsafe:
        yield Level.OK, f"PostgreSQL {setting('server_version')}, synced at each commit."
    if (skew := abs(tx.now - time.time())) > 60:
        yield Level.WARNING, f"Its clock is {skew:.0f} s from this machine's, so ages will be off."


def _broken_rules() -> dict[str, Select[Any]]:
    is_open = runs.c.status.not_in(sorted(ENDED))
    holder = runs.alias()
    has_holder = exists().where(
        turns.c.key == runs.c.turn,
        holder.c.key == turns.c.holder,
        holder.c.status.not_in(sorted(ENDED)),
    )
    has_turn = exists().where(turns.c.key == runs.c.turn, turns.c.holder == runs.c.key)
    asks = exists().where(waits.c.run == runs.c.key, waits.c.status == WaitStatus.OPEN)
    blocked = exists().where(calls.c.run == runs.c.key, calls.c.blocked)
    is_held = exists().where(gates.c.bucket == runs.c.held)
    child = runs.alias()
    has_open_child = exists().where(
        child.c.parent == runs.c.key, child.c.status.not_in(sorted(ENDED))
    )
    is_parked = runs.c.awaits.is_not(None) & has_open_child
    never_due = select(runs.c.id).where(runs.c.due_at.is_(None))
    return {
        "Open runs without their input": select(runs.c.id).where(
            is_open, ~exists().where(contents.c.run == runs.c.key)
        ),
        "Open runs on a thread where none has the turn": select(runs.c.id).where(
            is_open, runs.c.position != NO_PLACE, ~has_holder
        ),
        "Queued runs that have the turn but are never due": never_due.where(
            runs.c.status == RunStatus.QUEUED, has_turn, ~is_held
        ),
        "Waiting runs that wait for nothing": never_due.where(
            runs.c.status == RunStatus.WAITING, ~asks, ~blocked, ~is_parked
        ),
        "Effects whose trail does not end in their state": select(effects.c.key).where(
            effects.c.call.is_not(None),
            ~exists().where(
                trail.c.effect == effects.c.key,
                trail.c.seq == effects.c.last_seq,
                trail.c.state == effects.c.state,
            ),
        ),
    }


def _integrity(ledger: Ledger) -> Findings:
    def faults(tx: Tx) -> Iterator[str]:
        if tx.dialect.name == "sqlite":
            for (verdict,) in tx.tuples(text("PRAGMA integrity_check(5)")):
                if verdict != "ok":
                    yield f"The file is damaged: {verdict}. Restore a backup."
        for rule, query in _broken_rules().items():
            if count := tx.scalar(select(func.count()).select_from(query.subquery())):
                first = tx.scalar(query.limit(1))
                example = first if isinstance(first, str) else first.hex()
                yield f"{rule}: {count}, such as {example}."

    store = Store(ledger._store.database)
    layout, by_shard = flow.run(store.layout()), in_each_shard(store, lambda tx: list(faults(tx)))
    found = [_in_shard(layout, shard, one) for shard, own in enumerate(by_shard) for one in own]
    yield from ((Level.FAILED, fault) for fault in found)
    if not found:
        yield Level.OK, "No run is stranded, and every effect agrees with its trail."


def _keys(ledger: Ledger) -> Findings:
    records = in_each_shard(Store(ledger._store.database), marking.keys_in_use)
    if len({record and record.writing for record in records}) > 1:
        yield Level.WARNING, "The shards do not all write with one key. Run `outlive keys rotate`."
    for in_use in filter(None, records):
        # Raises as a write would. Unlike the counts, it tells another secret under the same id.
        ledger._store.database.encryption.writer(in_use.text())
    used = ledger.key_usage()
    held = {key.id for key in ledger._keys or ()}
    lacking = {id: count for id, count in used.items() if id is not None and id not in held}
    for id, count in lacking.items():
        yield Level.FAILED, f"{count} stored values need key {id}, which $OUTLIVE_KEYS lacks."
    if not lacking:
        plain = used.get(None, 0)
        yield (
            Level.OK,
            f"{sum(used.values()) - plain} stored values are encrypted, {plain} are not.",
        )
