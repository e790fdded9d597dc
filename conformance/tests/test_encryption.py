"""A search of an encrypted database's files, or of its dump, finds nothing that was stored."""

import contextlib
import re
import sqlite3
import subprocess
from pathlib import Path

import pytest
from every_record import Markers, fill, fill_agent_framework, found_in, read

from outlive import Ledger, generate_key
from outlive_conformance import postgres

OLD, NEW = generate_key("old"), generate_key("new")


def search(url):
    """The markers in a dump, or in the files of a database that may be open."""
    if url.startswith("sqlite"):
        path = Path(url.removeprefix("sqlite:///"))
        files = [file for file in path.parent.rglob("*") if file.is_file()]
        # Another process reads them: closing a file here would drop this one's locks on it.
        return found_in(subprocess.run(["cat", *files], capture_output=True, check=True).stdout)
    if not (binaries := postgres.find_binaries()):
        pytest.skip("This test needs pg_dump.")
    dump = subprocess.run([binaries / "pg_dump", url], capture_output=True, check=True).stdout
    assert b"COPY public.outlive_items" in dump
    return found_in(re.sub(rb"\\\\x([0-9a-f]*)", lambda m: bytes.fromhex(m[1].decode()), dump))


async def test_a_search_of_an_encrypted_database_finds_nothing(url):
    with Ledger(url, keys=OLD, encrypt=True) as ledger:
        markers = await fill(ledger)
        assert await read(ledger) == markers
        assert search(url) == set()
        (count,) = ledger.key_usage().values()
    with Ledger(url, keys=[NEW, OLD]) as ledger:
        assert ledger.reencrypt() == count
    with Ledger(url, keys=NEW) as ledger:
        assert await read(ledger) == markers
        assert ledger.key_usage() == {"new": count}
    assert search(url) == set()


async def test_the_same_search_finds_everything_until_a_plain_database_is_encrypted(url):
    with Ledger(url, keys=OLD) as ledger:
        markers = await fill(ledger)
        assert search(url) == markers - {"XQ_secret_QX"}
        assert ledger.key_usage() == {"old": 1, None: ledger.reencrypt()}
        assert await read(ledger) == markers
        if url.startswith("sqlite"):
            assert search(url), "Old pages stay, as `Ledger.reencrypt` warns."
            with contextlib.closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as file:
                file.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")
        assert search(url) == set()


async def test_agent_frameworks_stores_are_erased_with_their_user(url):
    with Ledger(url, keys=OLD, encrypt=True) as ledger:
        await fill_agent_framework(ledger, Markers())
        assert ledger.key_usage() != {}
        ledger.erase(user="ann")
        assert ledger.key_usage() == {}
