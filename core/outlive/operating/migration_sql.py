"""What `outlive migrate` would do, as SQL for the database's owner to review and run.

It follows `db/setup.py` step by step, and a test compares what the two leave behind.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

from sqlalchemy import func, select, text

from outlive.base.names import check_name, digest
from outlive.db import Tx, grants, migrations, setup
from outlive.db.backend import Backend
from outlive.db.layout import Layout, quoted
from outlive.db.location import SqliteFile
from outlive.db.query import POSTGRES_CLOCK
from outlive.db.schema import BUILD, VERSION_TABLE, meta, shards
from outlive.errors import ConfigurationError, DatabaseUnavailable, SchemaMismatch, UsageError
from outlive.ledger import Ledger
from outlive.operating.opening import NoLedger, stored_revision

# A schema that is named after a role comes first on that role's search path.
_WOULD_HIDE = (
    "current_schema() IS NULL AND has_table_privilege(\n"
    "        to_regrole(current_setting('search_path')),\n"
    f"        to_regclass('public.{VERSION_TABLE}'), 'SELECT')"
)


class _Shard(NamedTuple):
    revision: int = 0
    has_schema: bool = False


class _Found(NamedTuple):
    layout: Layout
    shards: list[_Shard]
    is_listed: bool = False


def script(ledger: Ledger, *, role: str | None = None, new: bool = False) -> str:
    """It changes nothing. With `new` it connects to nothing, and takes the database to be empty."""
    database = ledger._store.database
    if isinstance(location := database.location, SqliteFile):
        if role is not None:
            raise UsageError(f"--grant needs PostgreSQL, and {location} is a file.")
        return "\n\n".join(_for_sqlite(ledger, new))
    if role is not None and len(check_name(role, "The role").encode()) > 63:
        raise UsageError("The role's name is too long: PostgreSQL's limit is 63 bytes.")
    if new:
        layout = Layout(location.schema or "public", location.shards or 1)
        first = _Shard(has_schema=layout.schema == "public")
        found = _Found(layout, [first, *[_Shard()] * (layout.count - 1)])
    else:
        try:
            found = _survey(database.backend, location.shards)
        except DatabaseUnavailable as error:
            hint = "For a new ledger, --new needs no connection."
            raise DatabaseUnavailable(f"{error} {hint}") from None
    return "\n\n".join(_for_postgres(found, role))


def _heading(revision: int, how: str) -> str:
    what = f"Brings a ledger from schema {revision} to" if revision else "Makes a ledger with"
    return f"-- {what} Outlive's schema {BUILD}.\n-- Run it with: {how}"


def _nothing(revision: int) -> str:
    return f"-- The ledger has schema {revision}: there is nothing to migrate."


def _for_sqlite(ledger: Ledger, new: bool) -> Iterator[str]:
    revision = 0
    with contextlib.suppress(NoLedger):
        revision = 0 if new else stored_revision(ledger)
    if revision >= BUILD:
        yield _nothing(revision)
        return
    yield _heading(revision, "sqlite3 -bail FILE, while no process has the file open")
    yield "PRAGMA journal_mode = WAL;"
    yield "BEGIN IMMEDIATE;"
    yield migrations.as_sql("sqlite", revision)
    yield "COMMIT;"


def _survey(backend: Backend, wanted: int | None) -> _Found:
    def shard(tx: Tx) -> _Shard:
        migrations.is_current(tx)  # which refuses a ledger that has shut this build out
        named = text("SELECT 1 FROM pg_namespace WHERE nspname = coalesce(:name, current_schema())")
        return _Shard(migrations.revision(tx), bool(tx.scalar(named, name=tx.schema)))

    def first(tx: Tx) -> _Found:
        own = shard(tx)
        count = setup.layout_of(tx, wanted).count if own.revision else wanted or 1
        # Whoever runs the script has another search path.
        if (schema := tx.schema or tx.scalar(select(func.current_schema()))) is None:
            raise ConfigurationError("This role's search path has no schema. Add ?schema=NAME.")
        if not own.revision and tx.scalar(select(func.to_regclass(VERSION_TABLE))):
            raise ConfigurationError(
                f"The search path has a ledger after {schema!r}, which a new one would hide. "
                "Add ?schema=NAME."
            )
        rows = own.revision and count > 1 and tx.scalar(select(func.count()).select_from(shards))
        return _Found(Layout(schema, count), [own], bool(rows))

    def other(number: int, tx: Tx) -> _Shard:
        if not (own := shard(tx)).revision:
            if found.is_listed:
                raise SchemaMismatch(f"The shard {tx.schema} is missing. Restore it from a backup.")
        elif own.revision < 2 or tx.first(select(meta.c.shards, meta.c.shard)) != (count, number):
            raise ConfigurationError(f"The schema {tx.schema} holds another ledger.")
        return own

    found = backend.migrate(first)
    if (count := found.layout.count) > 1:
        backend.layout = found.layout
    found.shards.extend(backend.migrate(functools.partial(other, n), n) for n in range(1, count))
    return found


def _for_postgres(found: _Found, role: str | None) -> Iterator[str]:
    steps, revision = list(_steps(found, role)), found.shards[0].revision
    how = "psql -v ON_ERROR_STOP=1 -f FILE"
    yield _nothing(revision) if not any(_steps(found, None)) else _heading(revision, how)
    for place, (number, statements) in enumerate(steps):
        key = int.from_bytes(digest("migrations")[:8], signed=True) ^ number
        yield "BEGIN;"
        if place:
            # By default psql goes on after an error, and would list a shard that was never made.
            passed = f"current_setting('outlive.step', true) IS DISTINCT FROM '{place}'"
            yield _refuse_if(passed, "An earlier transaction of this script has failed.")
        yield f"DO $$ BEGIN PERFORM pg_advisory_xact_lock({key}); END $$;"
        yield f"SET LOCAL search_path = {quoted(str(found.layout.schema_of(number)))};"
        yield from statements
        if len(steps) > 1:
            yield f"SET outlive.step = {place + 1};"
        yield "COMMIT;"


def _steps(found: _Found, role: str | None) -> Iterator[tuple[int, list[str]]]:
    """A shard's number and its statements, for each transaction."""
    layout, is_new = found.layout, not found.shards[0].revision
    as_sql = functools.cache(functools.partial(migrations.as_sql, "postgresql"))

    def bring_up(number: int) -> Iterator[str]:
        schema, (revision, has_schema) = str(layout.schema_of(number)), found.shards[number]
        if not has_schema:
            if not number:
                yield _refuse_if(
                    _WOULD_HIDE, "A schema of this name would hide a ledger in public."
                )
            yield f"CREATE SCHEMA IF NOT EXISTS {quoted(schema)};"
        if 0 < revision < BUILD:
            moved_on = f"(SELECT max(version_num) FROM {VERSION_TABLE}) <> '{revision:04}'"
            yield _refuse_if(moved_on, "This script is for another revision. Print it again.")
            if migrations.breaks_older_builds(revision):
                yield from _shut_out()
        if revision < BUILD:
            yield as_sql(revision)
        if not revision and layout.count > 1:
            yield f"{setup.marking_as_shard(layout, number)};"
        for column in setup.generated_columns() if number and not revision else ():
            sequence = f"pg_get_serial_sequence('{column.table.name}', '{column.name}')"
            yield f"SELECT setval({sequence}, {(number << 40) + 1}, false);"  # see `space_ids`
        if role is not None:
            yield from grants.statements(role, schema, grants.needs(), gap="\n    ")

    if is_new:
        yield 0, list(bring_up(0))
    for number in range(1, layout.count):
        if statements := list(bring_up(number)):
            yield number, statements
    last = [] if is_new else list(bring_up(0))
    if layout.count > 1 and not found.is_listed:
        numbers = f"SELECT generate_series(0, {layout.count - 1}), 0"
        last.append(f"INSERT INTO {shards.name} (number, stirred_until) {numbers};")
    if last:
        yield 0, last


def _shut_out() -> Iterator[str]:
    yield f"LOCK TABLE {meta.name};"
    for name in ("runs", "effects", "workers"):
        leased = f"FROM outlive_{name} WHERE owner IS NOT NULL AND due_at > {POSTGRES_CLOCK}"
        yield _refuse_if(f"EXISTS (SELECT {leased})", "Older processes hold leases. Stop them.")


def _refuse_if(condition: str, why: str) -> str:
    return f"DO $$ BEGIN\n    IF {condition} THEN\n        RAISE '{why}';\n    END IF;\nEND $$;"
