"""A release's databases as files: how they are made, and put back.

The SQLite one is plain and the PostgreSQL one is encrypted, so that both formats are held.
"""

import contextlib
import gzip
import os
import re
import socket
import sqlite3
import subprocess
import tempfile
from datetime import timedelta
from pathlib import Path

import psycopg
from released_agents import KEYS

from outlive import Ledger
from outlive_conformance import postgres

KINDS = ("sqlite", "postgres")
CENTURY = timedelta(days=36500)
RELEASED = Path(__file__).parents[1] / "released"
RELEASES = sorted(path for path in RELEASED.iterdir() if path.is_dir())


def kind_of(url):
    return "sqlite" if url.startswith("sqlite") else "postgres"


def open_ledger(url):
    return Ledger(url, keys=KEYS, encrypt=kind_of(url) == "postgres")


@contextlib.contextmanager
def dumped_to(path, kind):
    """The URL of an empty database, whose content becomes the file at `path`."""
    os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
    socket.gethostname = lambda: "release"  # effects' trails name their host
    if kind == "sqlite":
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "outlive.db")
            yield f"sqlite:///{file}"
            with contextlib.closing(sqlite3.connect(file)) as connection:
                _make_timeless(connection)
                connection.execute("VACUUM")
            content = file.read_bytes()
    else:
        binaries = postgres.find_binaries()
        with postgres.Server(binaries) as server:
            yield server.url
            with psycopg.connect(server.url) as connection:
                _make_timeless(connection)
            command = [binaries / "pg_dump", "--inserts", "--no-owner", "--no-privileges"]
            dump = subprocess.run([*command, server.url], capture_output=True, check=True).stdout
        # Without psql's own commands, any client can restore it.
        content = re.sub(rb"(?m)^\\(un)?restrict .*\n", b"", dump)
    path.write_bytes(gzip.compress(content, mtime=0))


def _make_timeless(connection):
    """Whenever the tests run, the waits must still be open and the dead owners' leases over."""
    connection.execute(f"UPDATE outlive_waits SET deadline = deadline + {CENTURY.total_seconds()}")
    connection.execute("UPDATE outlive_runs SET due_at = 0 WHERE status = 'running'")
    connection.execute("UPDATE outlive_effects SET due_at = 0 WHERE state = 'started'")
    connection.commit()


def restore(path, url):
    content = gzip.decompress(path.read_bytes())
    if kind_of(url) == "sqlite":
        Path(url.removeprefix("sqlite:///")).write_bytes(content)
    else:
        with psycopg.connect(url) as connection:
            connection.execute(content)
