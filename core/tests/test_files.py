"""Who may read a SQLite ledger's files, and what is left in them after an erasure."""

import contextlib
import os
import random
import sqlite3
import stat
import subprocess

import pytest

from outlive import DatabaseUnavailable, Ledger, UsageError
from outlive.cli import main
from outlive.db import sqlite_scrub

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def umask(mask):
    before = os.umask(mask)
    try:
        yield
    finally:
        os.umask(before)


def modes(folder):
    return {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in folder.rglob("*")}


def test_new_files_are_for_their_owner_alone(tmp_path):
    with umask(0), Ledger(tmp_path / "a.db") as ledger, Ledger(":memory:") as throwaway:
        for one in (ledger, throwaway):
            one.signal("written")
        assert {path.name[4:] for path in tmp_path.iterdir()} == {"", "-wal", "-shm", "-locks"}
        for folder in (tmp_path, throwaway._store.database.backend._path.parent):
            assert modes(folder) == {(False, 0o600), (True, 0o700)}


def test_a_ledger_that_a_group_shares_stays_shared_under_any_umask(tmp_path):
    (path := tmp_path / "a.db").touch()
    path.chmod(0o660)
    with umask(0o077), Ledger(path) as ledger:
        ledger.signal("written")
        assert modes(tmp_path) == {(False, 0o660), (True, 0o770)}


def holds(folder, text):
    files = [file for file in folder.rglob("*") if file.is_file()]
    # Another process reads them: closing a file here would drop this one's locks on it.
    return text.encode() in subprocess.run(["cat", *files], capture_output=True, check=True).stdout


USERS = [f"user{n}x" for n in range(12)]


def churn(ledger):
    """Rows that grow and shrink move between pages, and leave copies behind."""
    dice = random.Random(1)
    for user in dice.choices(USERS, k=600):
        text, ref = f"{user} " * dice.randint(1, 40), str(dice.randint(0, 20))
        ledger.memory.remember(text, user=user, ref=ref)


def test_an_erased_user_is_in_none_of_the_files_of_an_open_ledger(sqlite_ledger, tmp_path):
    churn(sqlite_ledger)
    for user in USERS:
        assert holds(tmp_path, user)
        sqlite_ledger.erase(user=user)
        assert not holds(tmp_path, user)


def test_a_large_file_is_rebuilt_on_request(sqlite_ledger, sqlite_url, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite_scrub, "SMALL_BYTES", 0)
    churn(sqlite_ledger)
    for user in USERS[1:]:
        sqlite_ledger.erase(user=user)
    size = (tmp_path / "outlive.db").stat().st_size
    assert (tmp_path / "outlive.db-wal").stat().st_size == 0
    with pytest.raises(SystemExit, match="0"):
        main(["vacuum", "--url", sqlite_url])
    assert [user for user in USERS if holds(tmp_path, user)] == USERS[:1]
    assert (tmp_path / "outlive.db").stat().st_size < size


def test_an_erasure_leaves_the_row_ids_of_the_applications_tables(sqlite_ledger, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "outlive.db")) as own:
        own.executescript("CREATE TABLE notes (text); INSERT INTO notes (rowid) VALUES (7)")
        sqlite_ledger.erase(user="ann")
        assert own.execute("SELECT rowid FROM notes").fetchall() == [(7,)]


def test_a_long_read_does_not_fail_an_erasure_but_is_reported(tmp_path, caplog):
    with Ledger(path := tmp_path / "a.db", timeout=0.2) as ledger:
        ledger.memory.remember("Takes insulin", user="ann")
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as reader:
            reader.execute("BEGIN").execute("SELECT * FROM outlive_meta").fetchall()
            assert ledger.erase(user="ann").memories == 1
            assert "-wal" in caplog.text
            with pytest.raises(DatabaseUnavailable, match="long read"):
                ledger.vacuum()
        ledger.vacuum()
        assert not holds(tmp_path, "insulin")


def test_postgres_is_left_to_its_own_vacuum():
    with pytest.raises(UsageError, match="VACUUM FULL"):
        Ledger("postgresql://127.0.0.1/unused").vacuum()
