"""Several hosts, failover, silence and the pool. A wait without end shows as the test's timeout."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from notes_table import note, notes, sql, write
from sqlalchemy import create_engine, event, make_url, text
from standbys import ask, configure, frozen, promote, standby_of, until, url_of

from outlive import Ledger, current_effect
from outlive.db import postgres_hosts, postgres_pool, postgres_watch
from outlive.db.location import locate
from outlive.errors import ConfigurationError, DatabaseUnavailable, WriteInDoubt
from outlive_conformance import servers
from outlive_conformance.proxy import Proxy

slow = pytest.mark.slow
CREATE = sql("CREATE TABLE notes (number INTEGER)")
SECRET = "hunter2"
OTHERS = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"


@pytest.fixture
def brisk(monkeypatch):
    monkeypatch.setattr(postgres_watch, "LEAST", 0.8)


@pytest.fixture
def server(own_postgres_server):
    with Ledger(own_postgres_server.url) as ledger:
        write(ledger, CREATE)
    return own_postgres_server


@pytest.fixture
def standby(server):
    with standby_of(server) as standby:
        yield standby


def engine_for(url):
    return create_engine(make_url(url).set(drivername="postgresql+psycopg"))


def port(ledger):
    return ledger._store.database.backend.read(
        lambda tx: tx.scalar(text("SELECT inet_server_port()")), True
    )


@pytest.mark.parametrize(
    ("typed", "hosts"),
    [
        ("a:1,b:2/db", "a:1,b:2"),
        ("a,b/db", "a,b"),
        ("a:1, b/db", "a:1,b"),
        ("a,b:2/db", "a:2,b:2"),
        ("[::1]:1,[::2],c:3/db", "[::1]:1,[::2],c:3"),
        ("/db?host=a:1&host=[::1]:2", "a:1,[::1]:2"),
        ("/db?host=a:1,b:2", "a:1,b:2"),
        ("/db?host=a,::1&port=1,2", "a:1,[::1]:2"),
        ("/db?host=a&host=b&port=7", "a:7,b:7"),
    ],
)
def test_several_hosts_are_read_as_people_write_them_and_shown_without_the_password(typed, hosts):
    location = locate(f"postgresql://ann:{SECRET},x:1@{typed}")
    assert repr(location) == f"postgresql://ann:***@{hosts}/db"
    assert location.url.password == f"{SECRET},x:1"
    assert location == locate(location.url) == locate(f"postgresql://ann:{SECRET},x:1@{hosts}/db")


@pytest.mark.parametrize(
    "typed",
    [
        "a:1,b:x/db",
        "a:1,,b:2/db",
        "a:1,b:99999/db",
        "a,b/db?host=c",
        "/db?host=a,b&port=1,2,3",
        f"{SECRET}@a:1,b:2/db",
        "a/db?pool=1",
        "a/db?pool=many",
    ],
)
def test_a_bad_list_of_hosts_or_pool_is_refused_without_the_password(typed):
    with pytest.raises(ConfigurationError) as caught:
        Ledger(f"postgresql://ann:{SECRET}@{typed}")
    assert SECRET not in str(caught.value)


def test_wrong_addresses_fail_at_once_and_each_is_named():
    with socket.socket() as one, socket.socket() as two:
        hosts = [f"127.0.0.1:{s.bind(('127.0.0.1', 0)) or s.getsockname()[1]}" for s in (one, two)]
        ledger = Ledger(f"postgresql://ann:{SECRET}@{','.join(hosts)}/db", timeout=3600)
        with ledger, pytest.raises(DatabaseUnavailable) as caught:
            ledger.runs.list()
    assert all(f"{host}: connection" in str(caught.value) for host in hosts)
    assert SECRET not in str(caught.value)


@slow
@pytest.mark.parametrize("given", [str, engine_for])
def test_a_silent_first_host_is_passed_over_and_then_left_alone(postgres_url, given, monkeypatch):
    url = make_url(postgres_url)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hosts = f"host=127.0.0.1:{silent.getsockname()[1]}&host={url.host}:{url.port}"
        with Ledger(given(f"postgresql://{url.username}@/{url.database}?{hosts}")) as ledger:
            write(ledger, CREATE)
            monkeypatch.setattr(postgres_hosts, "_HEAD_START", 3600)
            ask(postgres_url, f"SELECT pg_terminate_backend(pid, 60000) {OTHERS}")
            assert notes(ledger) == []


@slow
def test_calls_leave_a_frozen_primary_for_its_successor_and_do_not_go_back(server, standby):
    configure(server, "synchronous_standby_names", "*")
    with (
        Proxy(server.url) as address,
        Ledger(url_of(server, standby), timeout=3600) as listed,
        Ledger(address.url, timeout=3600) as single,
        Ledger(url_of(standby, server) + "?target_session_attrs=standby") as reader,
        ThreadPoolExecutor() as threads,
    ):
        write(listed, note(1))
        write(single, note(2))
        assert port(reader) == standby.port
        with frozen(server):
            late = Ledger(url_of(server, standby), timeout=3600)
            calls = [threads.submit(write, on, note(3)) for on in (listed, single, late)]
            promote(standby)
            address._server = ("127.0.0.1", standby.port)
            assert [call.result() for call in calls] == [1, 1, 1]
        late.close()
        assert notes(single) == [1, 2, 3, 3, 3]
        standby.stop()
        listed._store.database.backend.hurry(1)
        with pytest.raises(DatabaseUnavailable, match="older timeline"):
            notes(listed)


@slow
@pytest.mark.parametrize("behind_pooler", [False, True])
def test_a_demoted_server_is_neither_read_nor_written_until_it_is_replaced(server, behind_pooler):
    pooler = servers.pgbouncer if behind_pooler else contextlib.nullcontext
    with (
        pooler(server.url) as url,
        Ledger(url, timeout=0.1) as reader,
        Ledger(url, timeout=0.1) as impatient,
        Ledger(url, timeout=3600) as writer,
    ):
        assert notes(reader) == notes(impatient) == notes(writer) == []
        configure(server, "default_transaction_read_only", "on")
        waiting = writer._store.database.backend.submit(note(1))
        with pytest.raises(DatabaseUnavailable, match="read-only"):
            notes(reader)
        with pytest.raises(DatabaseUnavailable, match="read-only"):
            write(impatient, note(2))
        with Ledger(url) as on_a_replica:
            assert notes(on_a_replica) == []
        configure(server, "default_transaction_read_only", "off")
        waiting.result()
        assert notes(reader) == [1]


@slow
def test_a_commit_counts_only_once_a_standby_has_confirmed_it(server, standby, brisk):
    waiting = f"{OTHERS} AND wait_event = 'SyncRep'"
    url = url_of(server, standby) + "?options=-csynchronous_commit%3Dlocal"
    configure(server, "synchronous_standby_names", "*")
    with Ledger(url, timeout=3600) as ledger, Ledger(url, timeout=0) as impatient:
        write(ledger, note(1))
        notes(impatient)
        standby.stop()
        call = ledger._store.database.backend.submit(note(2))
        for _ in ("the commit", "its read-back"):
            [(pid,)] = until(lambda: call.done() or ask(server.url, f"SELECT pid {waiting}"))
            ask(server.url, f"SELECT pg_cancel_backend({pid})")
            until(lambda pid=pid: not ask(server.url, f"SELECT 1 {waiting} AND pid = {pid}"))
        with pytest.raises(WriteInDoubt, match="no synchronous standby"):
            write(impatient, lambda tx: tx.sqlalchemy().execute(text("SET synchronous_commit=off")))
        assert notes(ledger) == [1, 2]
        assert not call.done()
        server.stop()
        standby.start()
        promote(standby)
        call.result()
        assert notes(ledger) == [1, 2]


@slow
def test_a_commit_leaves_a_running_primary_whose_standby_was_promoted(server, standby):
    configure(server, "synchronous_standby_names", "*")
    with Ledger(url_of(server, standby), timeout=3600) as ledger:
        write(ledger, note(1))
        promote(standby)
        write(ledger, note(2))
    assert ask(standby.url, "SELECT number FROM notes ORDER BY 1") == [(1,), (2,)]


@slow
async def test_no_kind_of_call_waits_for_a_frozen_server(server, brisk):
    inside, go = threading.Barrier(3), threading.Event()
    ledger, unopened = Ledger(server.url, timeout=1), Ledger(server.url, timeout=1)

    def pause():
        inside.wait()
        go.wait()

    @ledger.effect(intent="note", transactional=True)
    def effect():
        pause()
        current_effect().connection.execute(text("INSERT INTO notes VALUES (1)"))

    def commits(tx):
        note(2)(tx)
        pause()

    begun = [asyncio.to_thread(effect), asyncio.to_thread(write, ledger, commits)]
    begun = asyncio.gather(*begun, return_exceptions=True)
    await asyncio.to_thread(inside.wait)
    await asyncio.gather(*(ledger.runs.list.aio() for _ in range(8)))
    with frozen(server):
        go.set()
        # Were each to have a timeout of its own, once it had a thread, these would take minutes.
        calls = [on.signal.aio("go") for on in (ledger, unopened) for _ in range(1500)]
        cancelled, *calls = map(asyncio.ensure_future, [*calls, ledger.runs.list.aio()])
        await asyncio.sleep(0)
        cancelled.cancel()
        failures = await asyncio.gather(*calls, return_exceptions=True)
        assert {type(failure) for failure in failures} == {DatabaseUnavailable}
        assert [type(failure) for failure in await begun] == [DatabaseUnavailable, WriteInDoubt]
        with pytest.raises(asyncio.CancelledError):
            await cancelled
        ledger.close()
        unopened.close()
    with ledger:
        assert 1 not in notes(ledger)


@slow
def test_a_connection_that_alone_is_stuck_is_replaced(server, brisk):
    with Ledger(server.url, timeout=3600) as ledger:
        pid = write(ledger, lambda tx: tx.scalar(text("SELECT pg_backend_pid()")))
        os.kill(pid, signal.SIGSTOP)
        try:
            write(ledger, note(1))
        finally:
            os.kill(pid, signal.SIGCONT)
        assert notes(ledger) == [1]


@slow
def test_a_long_statement_outlasts_the_timeout_even_in_the_smallest_pool(postgres_url):
    def slowly(url, lent):
        sleep = text("SELECT 1 FROM pg_sleep(3)")
        with Ledger(url, timeout=0, pool=2) as ledger:
            return write(ledger, lambda tx: (tx.sqlalchemy() if lent else tx).scalar(sleep))

    with Ledger(postgres_url) as ledger:
        ledger.runs.list()
    with servers.pgbouncer(postgres_url) as pooled, ThreadPoolExecutor() as threads:
        cases = [(postgres_url, False), (postgres_url, True), (pooled, False)]
        assert list(threads.map(lambda case: slowly(*case), cases)) == [1, 1, 1]


WORKER = """
import sys, time
from outlive import Ledger, current_run
ledger = Ledger(timeout=3600)

@ledger.job(name="work")
def work():
    print("working", flush=True)
    while True:
        current_run().step("tick", time.sleep, 0.05)
"""


@slow
def test_a_worker_ends_after_its_grace_although_the_server_is_frozen(server, tmp_path):
    (tmp_path / "busy_app.py").write_text(WORKER)
    with Ledger(server.url) as ledger:
        ledger.job(lambda: None, name="work").enqueue_sync()
    command = [sys.executable, "-m", "outlive.cli", "worker", "busy_app.py", "--grace", "1"]
    env = os.environ | {"OUTLIVE_URL": server.url}
    with subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE) as worker:
        try:
            assert worker.stdout.readline() == b"working\n"
            with frozen(server):
                worker.terminate()
                assert worker.wait() == 0
        finally:
            worker.kill()


@slow
async def test_a_pool_bounds_the_connections_and_an_idle_one_shrinks(postgres_url, monkeypatch):
    monkeypatch.setattr(postgres_pool, "_IDLE", 0.2)
    count = f"SELECT count(*) {OTHERS} AND backend_type = 'client backend'"

    def others(tx):
        time.sleep(0.01)
        return tx.scalar(text(count))

    with Ledger(f"{postgres_url}?pool=4") as ledger, ThreadPoolExecutor(20) as threads:
        backend = ledger._store.database.backend
        ways = [backend.write, backend.write_urgently] * 30
        assert max(threads.map(lambda way: way(others), ways)) == 3
        until(lambda: ask(postgres_url, count) == [(1,)])


@slow
def test_the_smallest_pool_serves_a_call_from_within_a_transaction(postgres_url):
    with Ledger(postgres_url, pool=2, timeout=3600) as ledger, ThreadPoolExecutor(6) as threads:
        calls = [threads.submit(write, ledger, lambda tx: ledger.runs.list()) for _ in range(12)]
        assert [list(call.result()) for call in calls] == [[]] * 12


@slow
def test_the_heartbeat_and_a_call_do_not_keep_each_other_from_the_smallest_pool(postgres_url):
    with Ledger(postgres_url, pool=2, timeout=0) as ledger, ThreadPoolExecutor() as threads:
        backend = ledger._store.database.backend
        ways = [backend.write, backend.write_urgently]
        for first, second in (ways, ways[::-1]):
            assert first(lambda _, way=second: threads.submit(way, lambda _: 1).result()) == 1


@slow
def test_a_statement_timeout_and_a_hook_that_fails_are_retried(postgres_url):
    engine, tokens, naps = engine_for(postgres_url), [], [0, 60]

    @event.listens_for(engine, "do_connect")
    def rotate(*_):
        tokens.append(1)
        if len(tokens) == 1:
            raise RuntimeError("the token has expired")

    def op(tx):
        if nap := naps.pop():
            sql("SET LOCAL statement_timeout = 20")(tx)
        return tx.scalar(text(f"SELECT {nap} FROM pg_sleep({nap})"))

    with Ledger(engine) as ledger:
        assert write(ledger, op) == 0


@slow
def test_a_schema_named_after_the_role_does_not_hide_the_ledger(postgres_url):
    with Ledger(postgres_url) as ledger:
        ledger.runs.list()
    ask(postgres_url, "CREATE SCHEMA AUTHORIZATION CURRENT_USER")
    with Ledger(postgres_url) as ledger, pytest.raises(ConfigurationError, match="schema=public"):
        ledger.runs.list()
    with Ledger(postgres_url, schema="public") as ledger:
        assert not ledger.runs.list()


@slow
@pytest.mark.parametrize("given", [str, engine_for])
def test_a_sql_ascii_database_keeps_any_text(postgres_server, given):
    name, word = f"outlive_test_{uuid.uuid4().hex}", "żółw 🐢"
    ask(postgres_server, f"CREATE DATABASE {name} ENCODING SQL_ASCII LOCALE 'C' TEMPLATE template0")
    try:
        with Ledger(given(str(make_url(postgres_server).set(database=name)))) as ledger:
            ledger.job(lambda said: said, name=word).run_sync(word, run_id=word)
            [run] = ledger.runs.list()
            assert (run.id, run.agent, ledger.runs.get(word).output) == (word, word, word)
    finally:
        ask(postgres_server, f"DROP DATABASE {name} WITH (FORCE)")
