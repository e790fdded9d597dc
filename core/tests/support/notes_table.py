"""A table of numbers, for tests of the database layer."""

from sqlalchemy import text

from outlive.base import flow


def write(ledger, op):
    return flow.run(ledger._store.write(op))


def sql(statement):
    return lambda tx: tx.execute(text(statement))


def note(number):
    return sql(f"INSERT INTO notes VALUES ({number})")


def notes(ledger):
    query = text("SELECT number FROM notes ORDER BY number")
    return [row.number for row in flow.run(ledger._store.read(lambda tx: tx.all(query)))]
