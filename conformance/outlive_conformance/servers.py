"""Servers that are the suite's alone, so that a case may crash one or put a pooler before it."""

import contextlib
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from sqlalchemy import make_url

from outlive import DatabaseUnavailable
from outlive_conformance import postgres
from outlive_conformance.databases import Schema, Schemas, Site, Sites
from outlive_conformance.points import PATIENCE
from outlive_conformance.protocol import NotApplicable


class Missing(NotApplicable):
    """A case is skipped for want of a program."""


def _binaries() -> Path:
    if binaries := postgres.find_binaries():
        return binaries
    raise Missing("PostgreSQL's server binaries are missing (Debian: apt-get install postgresql).")


@contextlib.contextmanager
def shared_server(shards: int = 1) -> Iterator[Sites]:
    """Schemas for cases that may harm their connections and tables, and leave the server up."""
    with postgres.Server(_binaries()) as server:
        yield Schemas(make_url(server.url), shards)


class OwnServer(Schema):
    """An empty ledger on a server that nothing else uses."""

    def __init__(self, server: postgres.Server, shards: int) -> None:
        super().__init__(make_url(server.url), shards)
        self.server = server

    def faults(self) -> list[str]:
        try:
            return super().faults()
        except DatabaseUnavailable as error:
            return [str(error)]


class OwnServers:
    """As many as there are cases at one time. Each is emptied and lent again."""

    def __init__(self, shards: int = 1) -> None:
        self._binaries, self._shards = _binaries(), shards
        self._free: list[OwnServer] = []
        self._stack = contextlib.ExitStack()

    @contextlib.contextmanager
    def lend(self, folder: Path) -> Iterator[Site]:
        try:
            site = self._free.pop()
        except IndexError:
            site = OwnServer(
                self._stack.enter_context(postgres.Server(self._binaries)), self._shards
            )
            site.create()
        yield site
        with contextlib.suppress(DatabaseUnavailable):  # a case that failed has left it down
            site.empty()
            self._free.append(site)

    def close(self) -> None:
        self._stack.close()


def find_program(name: str, how: str) -> str:
    """Beside this Python, or on the PATH. `how` says how to install it."""
    if found := shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name):
        return found
    raise Missing(f"{name} is missing ({how}).")


def find_pgbouncer() -> str:
    if found := shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin"):
        return found
    raise Missing("PgBouncer is missing (Debian: apt-get install pgbouncer).")


# Few server connections, used in turn, so that clients share them and change between them.
_PGBOUNCER = """
[databases]
{url.database} = host={url.host} port={url.port} user={url.username} connect_query='{prelude}'
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 3
server_round_robin = 1
server_login_retry = 0.2
log_connections = 0
log_disconnections = 0
"""


@contextlib.contextmanager
def pgbouncer(server_url: str, schema: str = "public") -> Iterator[str]:
    """The URL of a PgBouncer in transaction mode, in front of a server that asks no password."""
    program, url = find_pgbouncer(), make_url(server_url)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="outlive-pgbouncer-") as folder:
        settings, log = Path(folder, "pgbouncer.ini"), Path(folder, "log")
        prelude = f"SET search_path = {schema}"
        settings.write_text(_PGBOUNCER.format(url=url, port=port, prelude=prelude))
        settings.chmod(0o644)
        account = postgres.unprivileged(Path(folder))
        with log.open("w") as output:
            pooler = subprocess.Popen([program, settings], stderr=output, **account)
        try:
            deadline = time.monotonic() + PATIENCE
            while "process up" not in log.read_text():
                if pooler.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"PgBouncer did not start: {log.read_text()}")
                time.sleep(0.01)
            yield url.set(host="127.0.0.1", port=port, query={}).render_as_string()
        finally:
            pooler.kill()
            pooler.wait()
