import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import Column, Integer, MetaData, NullPool, Table, create_engine, make_url, text

from outlive import Ledger
from outlive.alembic import include_name, include_object

pytestmark = pytest.mark.slow


def test_autogenerate_sees_the_applications_changes_and_none_of_the_ledgers_tables(url):
    is_postgres = url.startswith("postgres")
    with Ledger(url, shards=2 if is_postgres else None) as ledger:
        ledger.runs.list()
    theirs = MetaData()
    Table("orders", theirs, Column("id", Integer))
    engine = create_engine(
        make_url(url).set(drivername="postgresql+psycopg") if is_postgres else url,
        poolclass=NullPool,
    )
    with engine.begin() as connection:

        def changes(**options):
            context = MigrationContext.configure(connection, opts=options)
            return [(change[0], change[1].name) for change in compare_metadata(context, theirs)]

        connection.execute(text("CREATE TABLE carts (id int)"))
        assert ("remove_table", "outlive_effects") in changes()
        own = [("add_table", "orders"), ("remove_table", "carts")]
        assert changes(include_name=include_name) == own
        assert changes(include_name=include_name, include_schemas=True) == own
        connection.execute(text("CREATE TABLE outlive_notes (id int)"))
        Table("outlive_notes", theirs, Column("id", Integer))
        assert changes(include_object=include_object, include_schemas=True) == own
