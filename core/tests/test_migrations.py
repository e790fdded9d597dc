import contextlib
import shutil

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import inspect

from outlive import Ledger
from outlive.base import flow
from outlive.db import backend, migrations, schema
from outlive.db.declared import metadata
from outlive.errors import SchemaMismatch

pytestmark = pytest.mark.unmigrated

REVISION = """
import sqlalchemy as sa
from alembic import op

revision, down_revision, additive = "{number:04}", "{previous:04}", {additive}


def upgrade():
    op.create_table("outlive_novelty", sa.Column("id", sa.Integer))
    {then}
"""
NEXT = schema.BUILD + 1


def write(ledger, op):
    return flow.run(ledger._store.write(op))


def tables(ledger):
    """Whatever state the schema is in."""
    return ledger._store.database.backend.migrate(
        lambda tx: inspect(tx.sqlalchemy()).get_table_names()
    )


@pytest.fixture
def newer_build(tmp_path, monkeypatch):
    """While this is entered, the process is a build with one more revision."""

    @contextlib.contextmanager
    def newer_build(additive, then="pass"):
        scripts = shutil.copytree(migrations.SCRIPTS, tmp_path / "scripts")
        (scripts / "versions" / "next.py").write_text(
            REVISION.format(number=NEXT, previous=NEXT - 1, additive=additive, then=then)
        )
        with monkeypatch.context() as patch:
            patch.setattr(migrations, "SCRIPTS", scripts)
            patch.setattr(schema, "BUILD", NEXT)
            patch.setattr(backend, "BUILD", NEXT)
            yield

    return newer_build


def test_the_migrated_schema_is_the_declared_one(ledger):
    def differences(tx):
        options = {"version_table": migrations.VERSION_TABLE, "compare_server_default": True}
        return compare_metadata(MigrationContext.configure(tx.sqlalchemy(), opts=options), metadata)

    assert write(ledger, differences) == []
    assert write(ledger, migrations.revision) == schema.BUILD
    assert all(name.startswith("outlive_") for name in tables(ledger))


def test_an_additive_revision_runs_by_itself_and_older_builds_carry_on(ledger, url, newer_build):
    write(ledger, migrations.revision)
    with newer_build(additive=True), Ledger(url) as newer:
        assert write(newer, migrations.revision) == NEXT
    assert "outlive_novelty" in tables(ledger)
    assert write(ledger, migrations.revision) == NEXT
    ledger.close()
    assert write(ledger, migrations.revision) == NEXT


def test_a_breaking_revision_waits_to_be_asked_and_then_shuts_older_builds_out(
    ledger, url, newer_build
):
    write(ledger, migrations.revision)
    with newer_build(additive=False), Ledger(url) as newer:
        with pytest.raises(SchemaMismatch, match="outlive migrate"):
            write(newer, migrations.revision)
        assert "outlive_novelty" not in tables(newer)
        migrate = newer._store.database.backend.migrate
        assert migrate(lambda tx: migrations.upgrade(tx, lambda _: None)) == [f"{NEXT:04}"]
        assert write(newer, migrations.revision) == NEXT
    with pytest.raises(SchemaMismatch, match="Upgrade Outlive"):
        write(ledger, migrations.revision)  # on the connection that was already open
    ledger.close()
    with pytest.raises(SchemaMismatch, match="Upgrade Outlive"):
        flow.run(ledger._store.read(migrations.revision))


def test_a_revision_that_fails_leaves_nothing(ledger, url, newer_build):
    write(ledger, migrations.revision)
    with newer_build(True, then="1 / 0"), Ledger(url) as newer, pytest.raises(ZeroDivisionError):
        write(newer, migrations.revision)
    assert write(ledger, migrations.revision) == NEXT - 1
    assert "outlive_novelty" not in tables(ledger)


def test_alembic_commits_nothing_by_itself(ledger):
    with pytest.raises(ZeroDivisionError):
        ledger._store.database.backend.migrate(lambda tx: (migrations.upgrade(tx), 1 / 0))
    assert tables(ledger) == []
