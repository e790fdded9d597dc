"""Statements that PostgreSQL gets together with the next statement, or with the commit."""

import contextlib

import pytest
from notes_table import write
from sqlalchemy import Column, Integer, LargeBinary, MetaData, Table, func, literal, select, text

from outlive import Ledger, SchemaMismatch, WrongKey, generate_key
from outlive.base import flow
from outlive.db import Query, pipeline
from outlive.errors import DatabaseError, WriteInDoubt

notes = Table(
    "notes",
    MetaData(),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("body", LargeBinary),
)
PREPARED = text("SELECT count(*) FROM pg_prepared_statements")


def numbers(ledger):
    return sorted(row.number for row in flow.run(ledger._store.read(lambda tx: tx.find(notes))))


@pytest.fixture
def ledger(proxy):
    with Ledger(proxy.url) as ledger:
        write(ledger, lambda tx: notes.create(tx.sqlalchemy()))
        yield ledger


def test_later_statements_see_held_writes_also_on_the_lent_connection(ledger):
    count = select(func.count()).select_from(notes)

    def op(tx):
        tx.insert(notes, number=1)
        seen = [tx.scalar(count)]
        tx.insert(notes, number=2)
        lent = tx.sqlalchemy()
        seen.append(lent.scalar(count))
        tx.insert(notes, number=3)
        return [*seen, lent.scalar(count)]

    assert write(ledger, op) == [1, 2, 3]


def test_a_held_write_that_fails_or_is_abandoned_stores_nothing_and_is_not_in_doubt(ledger):
    for _ in range(5):  # from the third time on, the statement is a prepared one
        with pytest.raises(DatabaseError, match="duplicate key") as caught:
            write(ledger, lambda tx: [tx.insert(notes, number=n) for n in (1, 1, 2)])
        assert not isinstance(caught.value, WriteInDoubt)
        with pytest.raises(ZeroDivisionError):
            write(ledger, lambda tx: (tx.insert(notes, number=3), 1 / 0))
    write(ledger, lambda tx: tx.insert(notes, number=4))
    assert numbers(ledger) == [4]


@pytest.mark.parametrize(("fault", "runs"), [("drop_commit_reply", 1), ("drop_commit", 2)])
def test_writes_that_travel_with_a_lost_commit_are_stored_once(ledger, proxy, fault, runs):
    calls = []
    struck = getattr(proxy, fault)()
    write(ledger, lambda tx: calls.append(tx.insert(notes, number=len(calls))))
    assert struck.is_set()
    assert numbers(ledger) == [runs - 1]


def test_a_batch_larger_than_the_sockets_buffers_goes_through(ledger):
    rows = [{"number": n, "body": bytes(2**22 if n % 5000 == 0 else 1)} for n in range(15_000)]
    write(ledger, lambda tx: tx.insert_many(notes, rows))
    stored = flow.run(ledger._store.read(lambda tx: tx.find(notes)))
    assert sorted(stored) == [tuple(row.values()) for row in rows]


def test_prepared_statements_outlive_a_rollback_and_do_not_pile_up(ledger, monkeypatch):
    def use(tx, label):
        query = Query(select(literal("100%").label(label), text("7 % 4")))
        assert [tuple(tx.first(query)) for _ in range(4)] == [("100%", 3)] * 4
        return tx.scalar(PREPARED)

    before = write(ledger, lambda tx: use(tx, "first"))
    with pytest.raises(ZeroDivisionError):
        write(ledger, lambda tx: 1 / 0)
    assert write(ledger, lambda tx: use(tx, "first")) >= before > 0
    monkeypatch.setattr(pipeline, "_MOST_STATEMENTS", 20)
    held = [write(ledger, lambda tx, n=n: use(tx, f"n{n}")) for n in range(40)]
    assert max(held) <= 22


def test_a_read_that_can_wait_sees_its_own_point_in_the_transaction(ledger):
    def op(tx):
        before = tx.get_soon(notes, number=1)
        tx.insert(notes, number=1, body=b"first")
        after = tx.get_soon(notes, number=1)
        tx.update(notes, {"number": 1}, body=b"second")
        found = [tx.get(notes, number=1).body, after().body, before()]
        tx.delete(notes, number=1)
        return found

    for _ in range(5):  # preparing a statement adds a result of its own
        assert write(ledger, op) == [b"second", b"first", None]


def refuse(row):
    raise LookupError("refused")


def swallow_the_refusal(tx):
    with contextlib.suppress(LookupError):
        tx.get(notes, number=1)


@pytest.mark.parametrize(
    "then",
    [lambda tx: None, lambda tx: tx.insert(notes, number=1), swallow_the_refusal],
    ids=["nothing is read", "a later statement fails", "the operation catches it"],
)
def test_a_held_check_that_fails_is_the_error_and_nothing_is_stored(ledger, then):
    def op(tx):
        tx.expect(refuse, Query(select(notes)))
        tx.insert(notes, number=1)
        then(tx)

    with pytest.raises(LookupError, match="refused"):
        write(ledger, op)
    assert numbers(ledger) == []


@pytest.mark.parametrize("change", ["oldest_build", "encryption"])
def test_the_server_runs_nothing_of_a_write_that_this_process_may_no_longer_make(
    ledger, postgres_url, change
):
    write(ledger, lambda tx: tx.execute(text("CREATE SEQUENCE witness")))
    if change == "encryption":
        with Ledger(postgres_url, keys=generate_key(), encrypt=True) as other:
            other.signal("encrypted")
    else:
        write(ledger, lambda tx: tx.execute(text("UPDATE outlive_meta SET oldest_build = 999")))
    with pytest.raises(WrongKey if change == "encryption" else SchemaMismatch):
        write(ledger, lambda tx: tx.scalar(text("SELECT nextval('witness')")))
    was_called = text("SELECT is_called FROM witness")  # which no rollback undoes
    assert flow.run(ledger._store.read(lambda tx: tx.scalar(was_called))) is False
