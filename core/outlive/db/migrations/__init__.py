"""Bringing a database's schema up to this build.

Revisions are Alembic's, numbered from "0001". Each sets `additive`. An additive one runs by itself
on connecting, and stops no older build (though the first write may: see `older_builds`). Any other
runs only through `outlive migrate`, and makes its own number the oldest build that may write. A
revision reads nothing from the database, so that `outlive migrate --sql` can print it.
"""

import io
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sqlalchemy import Column, MetaData, Table, Text, func, quoted_name, select, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.schema import CreateSchema

from outlive.db import grants, schema
from outlive.db.backend import check_build
from outlive.db.layout import schemas_in
from outlive.db.query import Query
from outlive.db.tx import Tx
from outlive.errors import ConfigurationError, DatabaseError, SchemaMismatch

if TYPE_CHECKING:
    from alembic.runtime.migration import RevisionStep

VERSION_TABLE = schema.VERSION_TABLE
SCRIPTS = Path(__file__).parent
_NOT_ALLOWED = "42501"

_alembic = threading.Lock()  # Alembic keeps the running migration in module globals


def _forget_other_threads() -> None:
    global _alembic
    _alembic = threading.Lock()


os.register_at_fork(after_in_child=_forget_other_threads)


_versions = Table(VERSION_TABLE, MetaData(), Column("version_num", Text))


# A schema that the role may not use drops out of its search path. A ledger there must not be
# passed over, or an empty one would be made in the next schema.
_LISTED = Query(
    text(
        """
        SELECT nspname, usable AND has_table_privilege(c.oid, 'SELECT') FROM pg_class c
        JOIN pg_namespace n ON n.oid = relnamespace, has_schema_privilege(n.oid, 'USAGE') usable
        WHERE relname = :name AND (nspname = coalesce(:schema, current_schema()) OR (
            NOT usable AND CAST(:schema AS text) IS NULL))
        """
    )
)


def revision(tx: Tx) -> int:
    """The database's revision, or 0 if Outlive has never used it."""
    if tx.dialect.name == "sqlite":
        listed = text("SELECT 1 FROM sqlite_master WHERE name = :name")
        exists = bool(tx.scalar(listed, name=VERSION_TABLE))
    else:
        exists = _is_on_postgres(tx)
    return int(tx.scalar(select(func.max(_versions.c.version_num)))) if exists else 0


def _is_on_postgres(tx: Tx) -> bool:
    readable = dict(tx.tuples(_LISTED, name=VERSION_TABLE, schema=tx.schema))
    if readable and not any(readable.values()):
        settings = func.current_setting("search_path"), func.current_schema(), func.current_user()
        [(path, current, role)] = tx.tuples(select(*settings))
        named = [role if name == "$user" else name for name in schemas_in(path)]
        for name in [tx.schema] if tx.schema else named:
            if name in readable:
                raise DatabaseError(grants.advice(tx, name))
            if name == current:
                break
    return any(readable.values())


def is_current(tx: Tx) -> bool:
    if revision(tx) < schema.BUILD:
        return False
    check_build(tx.scalar(select(schema.meta.c.oldest_build)))
    return True


def _refuse_to_hide_another(tx: Tx) -> None:
    """A schema that is named after the role comes first in the search path once it is made."""
    visible = text(
        "SELECT nspname::text, current_schema()::text FROM pg_namespace "
        "WHERE oid = (SELECT relnamespace FROM pg_class WHERE oid = to_regclass(:name)) "
        "AND current_schema() = current_user"
    )
    for theirs, first in tx.tuples(visible, name=VERSION_TABLE):
        raise ConfigurationError(
            f"The search path starts with the schema {first!r}, and has a ledger further on, in "
            f"{theirs!r}. Add schema={theirs} to the URL for that one, or schema={first} for a "
            "new one, which knows of no earlier effect."
        )


def upgrade(tx: Tx, before_breaking: Callable[[Tx], None] | None = None) -> list[str]:
    """Apply the missing revisions and name them. Only `before_breaking` admits a breaking one."""
    if is_current(tx):
        return []
    current = revision(tx)
    try:
        return _upgrade(tx, current, before_breaking)
    except DBAPIError as error:
        if getattr(error.orig, "sqlstate", None) != _NOT_ALLOWED:
            raise
        state = f"has schema {current}" if current else "has no ledger"
        raise SchemaMismatch(
            f"The database {state}, this build needs schema {schema.BUILD}, and this role may not "
            f"migrate it ({str(error.orig).splitlines()[0]}). Have its owner review and run what "
            "`outlive migrate --sql --grant ROLE` prints."
        ) from None


def _upgrade(tx: Tx, current: int, before_breaking: Callable[[Tx], None] | None) -> list[str]:
    if tx.dialect.name == "postgresql" and tx.scalar(select(func.current_schema())) is None:
        # Not IF NOT EXISTS, which would need the right to create one even if it is there.
        known = text("SELECT 1 FROM pg_namespace WHERE nspname = :name")
        if tx.schema is None or tx.scalar(known, name=tx.schema):
            raise SchemaMismatch(
                "The database has no ledger, and this role may not use the schema for it. Have its "
                "owner review and run what `outlive migrate --sql --grant ROLE` prints."
            )
        tx.sqlalchemy().execute(CreateSchema(quoted_name(tx.schema, quote=True)))
    if not current and tx.dialect.name == "postgresql":
        _refuse_to_hide_another(tx)
    with _alembic:
        missing = _missing(current)
        if (oldest := _oldest_build(missing)) and current:
            if before_breaking is None:
                raise SchemaMismatch(
                    f"The database has schema {current}, and this build needs {schema.BUILD}. "
                    "Stop the older processes, then run `outlive migrate`."
                )
            if tx.dialect.name == "postgresql":
                # Every write reads this table first: those under way end, and new ones wait.
                tx.sqlalchemy().execute(text(f"LOCK TABLE {schema.meta.name}"))
            before_breaking(tx)
        connection = tx.sqlalchemy()
        connection.begin()  # Alembic leaves a transaction that it did not begin open
        _run(missing, connection=connection)
    if oldest:
        tx.insert(schema.meta, "update", id=1, oldest_build=oldest)
    return [step.revision.revision for step in missing]


def as_sql(dialect: str, current: int) -> str:
    """The statements of `upgrade` from that revision, without a transaction around them."""
    written = io.StringIO()
    with _alembic:
        missing = _missing(current)
        _run(
            missing,
            dialect_name=dialect,
            dialect_opts={"paramstyle": "named"},  # or each % would be doubled
            as_sql=True,
            literal_binds=True,
            transactional_ddl=False,
            output_buffer=written,
            starting_rev=f"{current:04}" if current else None,
        )
    if (oldest := _oldest_build(missing)) and current:
        written.write(f"UPDATE {schema.meta.name} SET oldest_build = {oldest};")
    elif oldest:
        written.write(f"INSERT INTO {schema.meta.name} (id, oldest_build) VALUES (1, {oldest});")
    return "\n".join(line.rstrip() for line in written.getvalue().strip().splitlines())


def breaks_older_builds(current: int) -> bool:
    with _alembic:
        return _oldest_build(_missing(current)) is not None


def _missing(current: int) -> list["RevisionStep"]:
    from alembic.runtime.migration import MigrationStep
    from alembic.script import ScriptDirectory

    scripts = ScriptDirectory(SCRIPTS)
    missing = [s for s in scripts.walk_revisions() if int(s.revision) > current][::-1]
    return [MigrationStep.upgrade_from_script(scripts.revision_map, s) for s in missing]


def _oldest_build(steps: list["RevisionStep"]) -> int | None:
    breaking = [int(step.revision.revision) for step in steps if not step.revision.module.additive]
    # The first revision is among them, so no older build ever writes to a new ledger.
    return max(*breaking, schema.OLDEST_BESIDE) if breaking else None


def _run(steps: list["RevisionStep"], **options: Any) -> None:
    from alembic.config import Config
    from alembic.runtime.environment import EnvironmentContext
    from alembic.script import ScriptDirectory

    with EnvironmentContext(Config(), ScriptDirectory(SCRIPTS), fn=lambda *_: steps) as environment:
        environment.configure(version_table=VERSION_TABLE, **options)
        environment.run_migrations()
