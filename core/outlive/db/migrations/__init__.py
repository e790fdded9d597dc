"""Bringing a database's schema up to this build.

Revisions are Alembic's, numbered from "0001". Each sets `additive`. An additive one leaves older
builds working, and runs by itself on connecting. Any other runs only through `outlive migrate`, and
makes its own number the oldest build that may write.
"""

import os
import threading
from collections.abc import Callable
from pathlib import Path

from sqlalchemy import Column, MetaData, Table, Text, func, quoted_name, select, text
from sqlalchemy.schema import CreateSchema

from outlive.db import schema
from outlive.db.backend import check_build
from outlive.db.tx import Tx
from outlive.errors import ConfigurationError, SchemaMismatch

VERSION_TABLE = "outlive_schema_version"
SCRIPTS = Path(__file__).parent

_alembic = threading.Lock()  # Alembic keeps the running migration in module globals


def _forget_other_threads() -> None:
    global _alembic
    _alembic = threading.Lock()


os.register_at_fork(after_in_child=_forget_other_threads)


_versions = Table(VERSION_TABLE, MetaData(), Column("version_num", Text))


def revision(tx: Tx) -> int:
    """The database's revision, or 0 if Outlive has never used it."""
    if tx.dialect.name == "sqlite":
        listed = text("SELECT 1 FROM sqlite_master WHERE name = :name")
    else:
        listed = text(
            "SELECT 1 FROM pg_tables "
            "WHERE tablename = :name AND schemaname = coalesce(:schema, current_schema())"
        )
    if not tx.scalar(listed, name=VERSION_TABLE, schema=tx.schema):
        return 0
    return int(tx.scalar(select(func.max(_versions.c.version_num))))


def is_current(tx: Tx) -> bool:
    if revision(tx) < schema.BUILD:
        return False
    check_build(tx.scalar(select(schema.meta.c.oldest_build)))
    return True


def _refuse_to_hide_another(tx: Tx) -> None:
    """A schema that is named after the role comes first in the search path once it is made."""
    visible = text(
        "SELECT nspname::text, current_schema()::text FROM pg_namespace "
        "WHERE oid = (SELECT relnamespace FROM pg_class WHERE oid = to_regclass(:name))"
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
    from alembic.config import Config
    from alembic.runtime.environment import EnvironmentContext
    from alembic.script import ScriptDirectory

    with _alembic:
        current = revision(tx)
        # IF NOT EXISTS would need the right to create one.
        if tx.schema is not None and tx.scalar(select(func.current_schema())) is None:
            tx.sqlalchemy().execute(CreateSchema(quoted_name(tx.schema, quote=True)))
        if not current and tx.dialect.name == "postgresql":
            _refuse_to_hide_another(tx)
        scripts = ScriptDirectory(SCRIPTS)
        missing = [s for s in scripts.walk_revisions() if int(s.revision) > current][::-1]
        breaking = [int(script.revision) for script in missing if not script.module.additive]
        if breaking and current:
            if before_breaking is None:
                raise SchemaMismatch(
                    f"The database has schema {current}, and this build needs {schema.BUILD}. "
                    "Stop the older processes, then run `outlive migrate`."
                )
            if tx.dialect.name == "postgresql":
                # Every write reads this table first: those under way end, and new ones wait.
                tx.execute(text(f"LOCK TABLE {schema.meta.name}"))
            before_breaking(tx)

        from alembic.runtime.migration import MigrationStep

        steps = [MigrationStep.upgrade_from_script(scripts.revision_map, s) for s in missing]
        with EnvironmentContext(Config(), scripts, fn=lambda *_: steps) as environment:
            connection = tx.sqlalchemy()
            connection.begin()  # Alembic leaves a transaction that it did not begin open
            environment.configure(connection=connection, version_table=VERSION_TABLE)
            environment.run_migrations()
        if breaking:
            tx.insert(schema.meta, "update", id=1, oldest_build=max(breaking))
        return [script.revision for script in missing]
