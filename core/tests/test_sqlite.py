import contextlib
import os
import resource
import signal
import sqlite3
import threading

import pytest
from forking import exit_code, fork
from notes_table import hold_up_writer, note, notes, sql, write
from sqlalchemy import text

from outlive import Ledger
from outlive.errors import (
    DatabaseUnavailable,
    UsageError,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "outlive.db"


@pytest.fixture
def ledger(path):
    with Ledger(path, timeout=0.3) as ledger:
        write(ledger, sql("CREATE TABLE notes (number INTEGER)"))
        yield ledger


def pragma(ledger, name):
    return write(ledger, lambda tx: tx.scalar(text(f"PRAGMA {name}")))


def test_commits_are_fully_synced_to_a_write_ahead_log(ledger):
    assert (pragma(ledger, "synchronous"), pragma(ledger, "journal_mode")) == (2, "wal")


def test_a_restored_backup_gets_its_write_ahead_log_back(ledger, path):
    backup = path.with_name("backup.db")
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.execute("VACUUM INTO ?", [str(backup)])
    with Ledger(backup) as restored:
        assert pragma(restored, "journal_mode") == "wal"


def test_waiting_writes_share_a_commit_and_none_is_acknowledged_before_it(ledger):
    submit, go = hold_up_writer(ledger)
    first = submit(note(1))
    last = submit(lambda tx: (first.done(), notes(ledger)))
    first.cancel()  # too late, and must not upset the writer thread
    go.set()
    assert last.result(60) == (False, [])
    assert notes(ledger) == [1]


def test_a_file_locked_by_another_program_gives_a_clear_error_and_can_be_read(ledger, path):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(DatabaseUnavailable, match=r"outlive\.db: database is locked"):
            write(ledger, note(1))
        assert notes(ledger) == []
    write(ledger, note(2))
    assert notes(ledger) == [2]


def test_a_frozen_writer_gives_a_clear_error_and_finishes_on_waking(ledger, spawn):
    def freeze(tx):
        note(1)(tx)
        signal.raise_signal(signal.SIGSTOP)

    child = spawn(lambda: write(ledger, freeze))
    os.waitpid(child.pid, os.WUNTRACED)
    with pytest.raises(DatabaseUnavailable, match=r"for 0\.3 s\. If it is frozen"):
        write(ledger, note(2))
    os.kill(child.pid, signal.SIGCONT)
    assert exit_code(child) == 0
    write(ledger, note(3))
    assert notes(ledger) == [1, 3]


def test_a_full_disk_fails_only_the_write_that_does_not_fit(ledger, spawn):
    too_big = sql("INSERT INTO notes VALUES (zeroblob(1500000))")

    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, resource.RLIM_INFINITY))
        submit, go = ledger._store.database.backend.submit, threading.Event()
        submit(lambda tx: go.wait())
        before, failing, after = map(submit, [note(1), too_big, note(2)])
        go.set()
        assert isinstance(failing.exception(), DatabaseUnavailable)
        assert before.result() == after.result() == 1

    ledger.close()  # empties the log
    assert exit_code(spawn(fill)) == 0
    assert notes(ledger) == [1, 2]
    assert pragma(ledger, "integrity_check") == "ok"


def test_an_owner_is_dead_only_once_its_process_is(ledger, spawn):
    owners = fork.SimpleQueue()

    def own():
        write(ledger, note(1))
        owners.put(ledger._store.database.backend.owner)
        signal.pause()

    child, is_dead = spawn(own), ledger._store.database.backend.is_dead
    owner = owners.get()
    assert not is_dead(owner)
    assert not is_dead("never-seen")
    child.kill()
    child.join()
    assert is_dead(owner)


def test_a_childs_writes_survive_its_parent_closing(ledger, spawn):
    step = fork.Barrier(2)

    def child():
        write(ledger, note(1))
        step.wait()
        step.wait()
        write(ledger, note(2))
        os.kill(os.getpid(), signal.SIGKILL)

    process = spawn(child)
    step.wait(60)
    ledger.close()
    step.wait(60)
    assert exit_code(process) == -signal.SIGKILL
    assert notes(ledger) == [1, 2]


def test_a_write_inside_a_write_is_an_error_and_not_a_deadlock(ledger):
    with pytest.raises(UsageError, match="its connection only"):
        write(ledger, lambda tx: write(ledger, note(1)))


def test_memory_ledgers_are_separate_and_go_when_closed():
    with Ledger(":memory:") as one, Ledger(":memory:") as other:
        for ledger in (one, other):
            write(ledger, sql("CREATE TABLE notes (number INTEGER)"))
        file = write(one, lambda tx: tx.first(text("PRAGMA database_list")).file)
        assert os.path.exists(file)
    assert not os.path.exists(file)
