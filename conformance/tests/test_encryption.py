"""A search of an encrypted database's files, or of its dump, finds nothing that was stored."""

import contextlib
import re
import sqlite3
import subprocess
from pathlib import Path

import pytest
from agent_framework import AgentSession, Message, WorkflowCheckpoint
from every_record import fill, found_in, read

import outlive_agent_framework as stores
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
            assert search(url), "Old pages stay, as docs/encryption.md warns."
            with contextlib.closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as file:
                file.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")
        assert search(url) == set()


async def test_agent_frameworks_stores_are_encrypted_too_and_are_erased_with_their_user(url):
    def opened(ledger):
        kinds = stores.OutliveHistoryProvider, stores.OutliveSessionStore
        return [kind(ledger, user="ann") for kind in (*kinds, stores.OutliveCheckpointStorage)]

    async def write(ledger, id, suffix):
        history, sessions, checkpoints = opened(ledger)
        session = AgentSession(session_id=id)
        session.state["note"] = f"XQ_session{suffix}_QX"
        state = {"long": f"XQ_piece{suffix}_QX" + "." * 600, "short": f"XQ_inline{suffix}_QX"}
        await history.save_messages(id, [Message("user", [f"XQ_message{suffix}_QX"])])
        await sessions.set(id, session)
        await checkpoints.save(WorkflowCheckpoint("w", "graph", id, state=state))

    with Ledger(url) as ledger:
        await write(ledger, "plain", "")
        plain = search(url)
        assert plain == {f"XQ_{name}_QX" for name in ("session", "piece", "inline", "message")}
    with Ledger(url, keys=OLD, encrypt=True) as ledger:
        await write(ledger, "t", "_hidden")
        assert search(url) <= plain
    with Ledger(url, keys=[NEW, OLD]) as ledger:
        ledger.reencrypt()
    with Ledger(url, keys=NEW) as ledger:
        history, sessions, checkpoints = opened(ledger)
        assert (await history.get_messages("t"))[0].text == "XQ_message_hidden_QX"
        assert (await sessions.get("t")).state == {"note": "XQ_session_hidden_QX"}
        assert (await checkpoints.load("t")).state["short"] == "XQ_inline_hidden_QX"
        ledger.erase(user="ann")
        assert ledger.key_usage() == {}
