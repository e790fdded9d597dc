"""A table of numbers, for tests of the database layer."""

import threading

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


def hold_up_writer(ledger):
    """Returns what submits a write, and the event at which the one that is under way ends."""
    submit = ledger._store.database.backend.submit
    entered, go = threading.Event(), threading.Event()
    submit(lambda tx: (entered.set(), go.wait()))
    entered.wait()
    return submit, go
