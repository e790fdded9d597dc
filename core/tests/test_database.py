"""What holds on both databases."""

import asyncio
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from forking import exit_code, fork
from notes_table import hold_up_writer, note, notes, sql, write
from sqlalchemy import text
from sqlalchemy.orm import Session

from outlive import Ledger
from outlive.base import flow
from outlive.db import envelope
from outlive.errors import (
    DatabaseError,
    UnstorableValue,
    UsageError,
    WriteInDoubt,
)


@pytest.fixture
def ledger(ledger):
    write(ledger, sql("CREATE TABLE notes (number INTEGER)"))
    return ledger


def test_four_processes_open_one_empty_database_at_once(url, spawn):
    together = fork.Barrier(4)

    def start():
        together.wait()
        write(Ledger(url), sql("UPDATE outlive_meta SET id = id + 1"))

    assert [exit_code(child) for child in [spawn(start) for _ in range(4)]] == [0] * 4
    with Ledger(url) as ledger:
        assert write(ledger, lambda tx: tx.tuples(text("SELECT id FROM outlive_meta"))) == [(5,)]


def raises(tx):
    raise KeyError


def is_interrupted(tx):
    raise KeyboardInterrupt


def commits_then_raises(tx):
    with Session(tx.sqlalchemy()) as session:
        session.execute(text("INSERT INTO notes VALUES (98)"))
        session.commit()
    raise KeyError


def rolls_back(tx):
    connection = tx.sqlalchemy()
    connection.execute(text("INSERT INTO notes VALUES (98)"))
    connection.rollback()


@pytest.mark.parametrize(
    ("fail", "error"),
    [
        (raises, KeyError),
        (is_interrupted, KeyboardInterrupt),
        (sql("INSERT INTO nowhere VALUES (1)"), DatabaseError),
        (commits_then_raises, KeyError),
        (rolls_back, UsageError),
    ],
)
def test_a_failing_write_stores_nothing_and_spares_its_neighbours(ledger, fail, error):
    submit, entered, go = (
        ledger._store.database.backend.submit,
        threading.Event(),
        threading.Event(),
    )
    submit(lambda tx: (entered.set(), go.wait()))  # on SQLite the next three queue up as one group
    entered.wait()
    before, failing, after = map(submit, [note(1), lambda tx: (note(99)(tx), fail(tx)), note(2)])
    go.set()
    assert isinstance(failing.exception(), error)
    assert before.result() == after.result() == 1
    assert notes(ledger) == [1, 2]


def test_a_write_that_commits_by_itself_doubles_nothing(ledger):
    submit, go = hold_up_writer(ledger)
    before, rogue = map(submit, [note(1), lambda tx: (note(2)(tx), sql("COMMIT")(tx))])
    go.set()
    assert isinstance(rogue.exception(), WriteInDoubt)
    before.exception()
    assert notes(ledger) == [1, 2]


def test_a_process_killed_as_a_write_is_acknowledged_has_stored_it(ledger, spawn):
    def die_at_the_first_acknowledgement():
        submit, go = ledger._store.database.backend.submit, threading.Event()
        first = submit(lambda tx: (go.wait(), note(1)(tx)))
        first.add_done_callback(lambda _: os.kill(os.getpid(), signal.SIGKILL))
        submit(note(2))
        go.set()
        threading.Event().wait()

    assert exit_code(spawn(die_at_the_first_acknowledgement)) == -signal.SIGKILL
    assert 1 in notes(ledger)


def test_a_process_killed_inside_a_write_leaves_none_of_it(ledger, spawn):
    def half(tx):
        note(1)(tx)
        os.kill(os.getpid(), signal.SIGKILL)

    assert exit_code(spawn(lambda: write(ledger, half))) == -signal.SIGKILL
    write(ledger, note(2))
    assert notes(ledger) == [2]


async def test_a_cancelled_write_is_stored_before_the_cancellation_is_raised(ledger):
    entered, go = threading.Event(), threading.Event()
    slow = ledger._store.write(lambda tx: (entered.set(), go.wait(), note(1)(tx)))
    task = asyncio.create_task(flow.arun(slow))
    await asyncio.to_thread(entered.wait)
    for _ in range(5):
        task.cancel()
        await asyncio.sleep(0)
    ended_early = task.done()
    go.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not ended_early
    assert notes(ledger) == [1]


def hammer(ledger, numbers):
    async def write_together():
        await asyncio.gather(*(flow.arun(ledger._store.write(note(n))) for n in numbers[1:]))
        return await flow.arun(ledger._store.read(lambda tx: tx.now))

    write(ledger, note(numbers[0]))
    asyncio.run(write_together())


def test_one_ledger_serves_many_threads_and_loops(ledger):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda n: hammer(ledger, range(n, n + 10)), range(0, 240, 10)))
    assert notes(ledger) == list(range(240))


def test_closing_while_others_write_loses_and_fails_nothing(ledger):
    with ThreadPoolExecutor(4) as threads:
        for _ in threads.map(lambda n: hammer(ledger, range(n, n + 5)), range(0, 60, 5)):
            ledger.close()
    assert notes(ledger) == list(range(60))


async def test_a_read_that_meets_a_backend_just_closed_gets_a_new_one(ledger, monkeypatch):
    threads = ledger._store.database.backend.threads
    submit = threads.submit
    monkeypatch.setattr(threads, "submit", lambda *call: (ledger.close(), submit(*call)))
    assert await flow.arun(ledger._store.read(lambda tx: tx.scalar(text("SELECT 7")))) == 7


def test_forking_while_others_write_leaves_parent_and_children_working(ledger, spawn):
    owner = ledger._store.database.backend.owner

    def child():
        write(ledger, note(-1))
        assert ledger._store.database.backend.owner != owner
        ledger.close()

    with ThreadPoolExecutor(2) as threads:
        writing = threads.map(lambda n: write(ledger, note(n)), range(200))
        assert [exit_code(spawn(child)) for _ in range(3)] == [0] * 3
        list(writing)
    write(ledger, note(200))
    assert notes(ledger) == [-1] * 3 + list(range(201))


def test_a_read_sees_one_snapshot(ledger):
    def count_twice(tx):
        count = text("SELECT count(*) FROM notes")
        before = tx.scalar(count)
        write(ledger, note(1))
        return before, tx.scalar(count)

    assert flow.run(ledger._store.read(count_twice)) == (0, 0)


def test_a_value_of_64_megabytes_comes_back(ledger):
    value = random.Random(0).randbytes(64 * 2**20)
    stored = b"\x01" + value  # as `seal` leaves it, after seconds of trying to compress it
    write(ledger, sql("CREATE TABLE blobs (content BYTEA)"))
    write(ledger, lambda tx: tx.execute(text("INSERT INTO blobs VALUES (:blob)"), blob=stored))
    read = ledger._store.read(lambda tx: tx.scalar(text("SELECT content FROM blobs")))
    same = ledger._store.unseal(flow.run(read)) == value
    assert same


def test_the_limit_on_a_value_is_above_64_megabytes_and_its_error_names_the_place():
    store = Ledger(":memory:")._store
    same = store.unpack(store.pack("a" * 64 * 2**20, "result")) == "a" * 64 * 2**20
    assert same
    with pytest.raises(UnstorableValue, match=r"item 3 takes .* the limit"):
        store.seal(bytes(envelope.MAX_BYTES + 1), "item 3")


def test_a_very_long_lease_and_timeout_work(url):
    with Ledger(url, lease=1e9, timeout=1e10) as ledger:
        assert write(ledger, lambda tx: tx.scalar(text("SELECT 7"))) == 7
