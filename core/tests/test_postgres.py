import contextlib
import gc
import signal
import threading

import psycopg
import pytest
from notes_table import note, notes, sql, write
from sqlalchemy import StaticPool, create_engine, event, make_url, text

from outlive import Ledger
from outlive.errors import (
    DatabaseError,
    DatabaseUnavailable,
    WriteInDoubt,
)
from outlive.ledger import as_ledger

CREATE = sql("CREATE TABLE notes (number INTEGER)")


@pytest.fixture
def ledger(proxy):
    with Ledger(proxy.url) as ledger:
        write(ledger, CREATE)
        yield ledger


def fill_pool(ledger):
    together = threading.Barrier(8, timeout=60)
    for future in [
        ledger._store.database.backend.submit(lambda _: together.wait()) for _ in "12345678"
    ]:
        future.result()


@pytest.mark.parametrize(("fault", "runs"), [("drop_commit_reply", 1), ("drop_commit", 2)])
def test_a_write_whose_commit_or_reply_is_lost_is_stored_once(ledger, proxy, fault, runs):
    calls = []

    def op(tx):
        calls.append(note(1)(tx))
        return len(calls)

    struck = getattr(proxy, fault)()
    assert write(ledger, op) == runs
    assert struck.is_set()
    assert notes(ledger) == [1]


def test_a_lost_reply_from_a_server_that_stays_away_is_reported_as_doubt(ledger, proxy):
    with Ledger(proxy.url, timeout=0.2) as impatient:
        notes(impatient)
        proxy.drop_commit_reply(then_refuse=True)
        with pytest.raises(WriteInDoubt):
            write(impatient, note(1))
        with pytest.raises(DatabaseUnavailable) as caught:
            write(impatient, note(2))
    assert not isinstance(caught.value, WriteInDoubt)
    proxy.refusing = False
    assert notes(ledger) == [1]


def test_a_commit_that_the_server_refuses_is_not_in_doubt(ledger):
    write(ledger, sql("ALTER TABLE notes ADD UNIQUE (number) INITIALLY DEFERRED"))
    with pytest.raises(DatabaseError, match="duplicate key") as caught:
        write(ledger, lambda tx: (note(1)(tx), note(1)(tx)))
    assert not isinstance(caught.value, WriteInDoubt)


def test_a_write_that_ignores_a_failed_statement_is_not_acknowledged(ledger):
    def careless(tx):
        note(1)(tx)
        with contextlib.suppress(psycopg.Error):
            sql("SELECT 1 / 0")(tx)

    with pytest.raises(DatabaseError, match="nothing was stored"):
        write(ledger, careless)
    assert notes(ledger) == []


def test_a_pool_of_dead_connections_fails_nothing_even_without_patience(ledger, proxy):
    with Ledger(proxy.url, timeout=0) as impatient:
        fill_pool(impatient)
        proxy.cut()
        fill_pool(impatient)
        proxy.cut()
        write(impatient, note(1))
        assert notes(impatient) == [1]


def test_writes_ride_out_a_crash_of_the_server(own_postgres_server):
    server = own_postgres_server
    with Ledger(server.url, timeout=120) as ledger:
        write(ledger, CREATE)
        fill_pool(ledger)
        writes = [ledger._store.database.backend.submit(note(n)) for n in range(300)]
        writes[20].result()
        server.stop()
        writes.append(ledger._store.database.backend.submit(note(300)))
        server.start()
        assert [future.result() for future in writes] == [1] * 301
        assert notes(ledger) == list(range(301))


def test_a_deadlock_is_retried(ledger):
    both_hold_one, waited = threading.Barrier(2, timeout=60), set()

    def crossing(first, second):
        def op(tx):
            tx.lock(first)
            if first not in waited:
                waited.add(first)
                both_hold_one.wait()
            tx.lock(second)
            note(1)(tx)

        return ledger._store.database.backend.submit(op)

    for future in [crossing(b"a", b"b"), crossing(b"b", b"a")]:
        future.result()
    assert notes(ledger) == [1, 1]


def test_a_writer_frozen_past_its_lease_loses_its_locks(ledger, proxy):
    holding, wake = threading.Event(), threading.Event()
    with Ledger(proxy.url, lease=1) as frozen:
        late = frozen._store.database.backend.submit(
            lambda tx: (tx.lock(b"run"), note(1)(tx), holding.set(), wake.wait())
        )
        holding.wait()
        try:
            write(ledger, lambda tx: (tx.lock(b"run"), note(2)(tx)))
            assert notes(ledger) == [2]
        finally:
            wake.set()
        late.result()
    assert notes(ledger) == [1, 2]


def test_ctrl_c_during_a_statement_stores_nothing_and_leaves_the_ledger_working(ledger):
    def interrupt_once_it_waits():
        waiting = text("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND pid = :pid")
        while not write(ledger, lambda tx: tx.scalar(waiting, pid=pids[0])):
            pass
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def op(tx):
        note(1)(tx)
        pids.append(tx.scalar(text("SELECT pg_backend_pid()")))
        threading.Thread(target=interrupt_once_it_waits, daemon=True).start()
        sql("SELECT pg_sleep(120)")(tx)

    pids = []
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            write(ledger, op)
    finally:
        signal.signal(signal.SIGINT, previous)
    write(ledger, note(2))
    assert notes(ledger) == [2]


def test_ctrl_c_before_the_rollback_does_not_let_the_next_write_commit_half(ledger, monkeypatch):
    def interrupted(connection):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(psycopg.Connection, "rollback", interrupted)
        write(ledger, lambda tx: (note(1)(tx), 1 / 0))
    write(ledger, note(2))
    assert notes(ledger) == [2]


def test_commits_are_synchronous_whatever_the_default(postgres_url):
    url = make_url(postgres_url).update_query_dict({"options": "-c synchronous_commit=off"})
    with Ledger(url) as ledger:
        assert write(ledger, lambda tx: tx.scalar(text("SHOW synchronous_commit"))) == "on"


@pytest.mark.parametrize(
    "pool", [{"pool_size": 1, "max_overflow": 0, "pool_timeout": 1}, {"poolclass": StaticPool}]
)
def test_a_users_engine_and_its_open_transaction_are_left_as_they_were(postgres_url, pool):
    engine = create_engine(make_url(postgres_url).set(drivername="postgresql+psycopg"), **pool)
    with Ledger(engine) as ledger:
        with engine.connect() as theirs:
            transaction = theirs.scalar(text("SELECT txid_current()"))
            write(ledger, CREATE)
            assert theirs.scalar(text("SELECT txid_current()")) == transaction
        ledger.close()
        with engine.connect() as theirs:
            theirs.execute(text("INSERT INTO notes VALUES (1)"))
            theirs.rollback()
        assert notes(ledger) == []
    engine.dispose()


def test_engines_with_one_url_and_different_settings_get_different_ledgers(postgres_url):
    def engine_in(name):
        engine = create_engine(make_url(postgres_url).set(drivername="postgresql+psycopg"))
        options = {"options": f"-c search_path={name}"}
        event.listen(engine, "do_connect", lambda _, __, ___, params: params.update(options))
        with engine.begin() as connection:
            connection.execute(text(f"CREATE SCHEMA {name}"))
        engine.dispose()
        return engine

    for name in ("red", "blue"):
        with as_ledger(engine_in(name)) as ledger:
            assert write(ledger, lambda tx: tx.scalar(text("SELECT current_schema()"))) == name


def test_a_ledger_that_is_dropped_unclosed_leaves_no_connection(postgres_url, monkeypatch):
    dropped = "SELECT FROM pg_stat_activity WHERE application_name = %s"
    with psycopg.connect(postgres_url, autocommit=True) as watcher:
        monkeypatch.setenv("PGAPPNAME", name := watcher.info.dbname)
        ledger = Ledger(postgres_url)
        ledger.signal("s")
        assert watcher.execute(dropped, [name]).rowcount
        del ledger
        while watcher.execute(dropped, [name]).rowcount:
            gc.collect()
