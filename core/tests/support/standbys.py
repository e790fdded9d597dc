"""Servers of a test's own that freeze, and have standbys."""

import contextlib
import os
import shutil
import signal
import time
from pathlib import Path

import psycopg

from outlive_conformance import postgres


def ask(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def until(condition):
    while not (found := condition()):
        time.sleep(0.02)
    return found


def configure(server, name, value):
    ask(server.url, f"ALTER SYSTEM SET {name} = '{value}'")
    ask(server.url, "SELECT pg_reload_conf()")
    until(lambda: ask(server.url, f"SHOW {name}") == [(value,)])


@contextlib.contextmanager
def frozen(server):
    """Every process of the server is stopped, while its kernel goes on answering TCP."""
    first = int((server._folder / "data" / "postmaster.pid").read_text().split()[0])
    os.kill(first, signal.SIGSTOP)
    stopped = [first]
    try:
        for status in Path("/proc").glob("[0-9]*/status"):
            with contextlib.suppress(OSError):
                if f"\nPPid:\t{first}\n" in status.read_text():
                    os.kill(int(status.parent.name), signal.SIGSTOP)
                    stopped.append(int(status.parent.name))
        yield
    finally:
        for pid in reversed(stopped):
            os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def standby_of(primary):
    standby = postgres.Server(primary._binaries)
    try:
        standby._run("pg_basebackup", "-d", primary.url, "-R", "--no-sync", "-c", "fast")
        standby.start()
    except BaseException:
        shutil.rmtree(standby._folder)
        raise
    with contextlib.ExitStack() as stack:
        stack.push(standby)
        yield standby


def promote(standby):
    assert ask(standby.url, "SELECT pg_promote()") == [(True,)]


def url_of(*servers):
    return f"postgresql://outlive@{','.join(f'127.0.0.1:{s.port}' for s in servers)}/postgres"
