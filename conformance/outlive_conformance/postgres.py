"""A throwaway PostgreSQL server on loopback, and throwaway databases on any server."""

import contextlib
import importlib.util
import os
import pwd
import secrets
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from sqlalchemy import make_url


def find_binaries() -> Path | None:
    """The folder that holds `initdb`: on the PATH, or where Debian keeps it."""
    if found := shutil.which("initdb"):
        return Path(found).resolve().parent
    installed = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    newest = max(installed, key=lambda path: float(path.parents[1].name), default=None)
    return newest.parent if newest else None


def unprivileged(folder: Path) -> dict[str, Any]:
    """`subprocess`'s options for a server that refuses to run as root. It is given the folder."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    os.chown(folder, nobody.pw_uid, nobody.pw_gid)
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


class Server:
    """Runs from entering to leaving. Without `durable` it does not sync, which no kill can show."""

    def __init__(self, binaries: Path, *, durable: bool = False) -> None:
        self._binaries = binaries
        self._durable = durable
        self._folder = Path(tempfile.mkdtemp(prefix="outlive-postgres-"))
        self._account = unprivileged(self._folder)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port: int = free.getsockname()[1]
        self.url = f"postgresql://outlive@127.0.0.1:{self.port}/postgres"

    def _run(self, program: str, *arguments: str) -> None:
        command = [str(self._binaries / program), "-D", "data", *arguments]
        done = subprocess.run(
            command, cwd=self._folder, capture_output=True, text=True, **self._account
        )
        if done.returncode:
            log = self._folder / "log"
            tail = log.read_text()[-2000:] if log.exists() else ""
            raise RuntimeError(f"{program} failed: {done.stderr}{tail}")

    def start(self) -> None:
        options = (
            f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories='' "
            f"-c max_connections=300 -c fsync={'on' if self._durable else 'off'}"
        )
        self._run("pg_ctl", "start", "--wait", "-l", "log", "-o", options)

    def stop(self) -> None:
        """Stop as a crash would: with no goodbye to clients, and recovery on the next start."""
        self._run("pg_ctl", "stop", "--wait", "-m", "immediate")

    def __enter__(self) -> Self:
        try:
            self._run("initdb", "-U", "outlive", "-A", "trust", "-E", "UTF8", "--no-locale", "-N")
            self.start()
        except BaseException:
            shutil.rmtree(self._folder)
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if (self._folder / "data" / "postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self._folder)


@contextlib.contextmanager
def scratch_database(server_url: str, copy_of: str | None = None) -> Iterator[str]:
    """The URL of a new database, which is dropped afterwards.

    It is empty, or a copy of the one at the URL `copy_of`, to which nothing may be connected.
    """
    import psycopg

    name = f"outlive_test_{secrets.token_hex(6)}"
    url = make_url(server_url.strip()).set(drivername="postgresql")

    def execute(statement: str) -> None:
        with psycopg.connect(url.render_as_string(hide_password=False), autocommit=True) as admin:
            admin.execute(statement.encode())

    template = f" TEMPLATE {make_url(copy_of).database}" if copy_of else ""
    execute(f"CREATE DATABASE {name}{template}")
    try:
        yield url.set(database=name).render_as_string(hide_password=False)
    finally:
        execute(f"DROP DATABASE {name} WITH (FORCE)")


def is_available() -> bool:
    """Whether `throwaway_database` has a driver and a server."""
    has_server = os.environ.get("OUTLIVE_TEST_POSTGRES") or find_binaries()
    return bool(has_server and importlib.util.find_spec("psycopg"))


@contextlib.contextmanager
def throwaway_database() -> Iterator[str]:
    """An empty database on $OUTLIVE_TEST_POSTGRES, or else on a server of its own."""
    if given := os.environ.get("OUTLIVE_TEST_POSTGRES"):
        with scratch_database(given) as url:
            yield url
    elif binaries := find_binaries():
        with Server(binaries) as server:
            yield server.url
    else:
        raise FileNotFoundError("PostgreSQL's initdb was not found.")
