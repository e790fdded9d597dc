"""A throwaway Patroni cluster on loopback: etcd, and three PostgreSQL servers that can fail."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self, TypeVar

from sqlalchemy import make_url

from outlive_conformance import harnesses, postgres
from outlive_conformance.databases import Schema, Site
from outlive_conformance.lent_python import copy_python
from outlive_conformance.points import PATIENCE
from outlive_conformance.servers import Missing, find_program

T = TypeVar("T")

TTL = 20
"""Seconds after which a silent primary loses its place. Patroni takes no less."""
_PATRONI = ("patroni", "python-etcd")


def find_etcd() -> str:
    """Raises `Missing` unless all that a cluster needs is here."""
    if not postgres.find_binaries():
        raise Missing("PostgreSQL's server is missing (Debian: apt-get install postgresql).")
    if not harnesses.has(*_PATRONI):
        raise Missing("Patroni is missing (pip install 'patroni[etcd3]').")
    return find_program("etcd", "Debian: apt-get install etcd-server")


def _ask(port: int, method: str, path: str, body: object = None) -> tuple[int, str]:
    """The status is 0 if nothing answers."""
    link = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    try:
        link.request(method, path, None if body is None else json.dumps(body))
        reply = link.getresponse()
        return reply.status, reply.read().decode()
    except (OSError, http.client.HTTPException):
        return 0, ""
    finally:
        link.close()


def _signal(processes: Iterable[Any], number: int) -> None:
    import psutil

    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):  # also if its id is now another's
            process.send_signal(number)


def _stopped(process: Any) -> list[Any]:
    """A process and its descendants. It is stopped first, so that it makes no more."""
    import psutil

    _signal([process], signal.SIGSTOP)
    try:
        family = [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []
    _signal(family, signal.SIGSTOP)
    return family


def _await_end(processes: list[Any]) -> None:
    import psutil

    deadline = time.monotonic() + PATIENCE
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"Process {process.pid} did not end.")
                time.sleep(0.02)


class Node:
    """One machine: a Patroni and its PostgreSQL."""

    def __init__(self, folder: Path, port: int, api: int) -> None:
        self.name, self.folder, self.port, self.api = folder.name, folder, port, api
        self.url = f"postgresql://outlive@127.0.0.1:{port}/postgres"
        self.is_up = False
        """It is neither dead nor frozen, so it may be asked things."""
        self._patroni: Any = None
        self._frozen_patroni: list[Any] = []
        self._frozen_server: list[Any] = []

    def start(self, python: Path, **options: Any) -> None:
        import psutil

        with (self.folder / "log").open("a") as log:
            self._patroni = psutil.Popen(
                [python, "-m", "patroni", "patroni.json"],
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is the suite's to handle
                **options,
            )
        self.is_up = True

    def has_role(self, role: str) -> bool:
        """As its Patroni says: `primary`, `replica` or `synchronous`."""
        if self.is_up and self._patroni.poll() is not None:
            raise ChildProcessError(f"The Patroni of {self.name} has ended.")
        if not self.is_up or _ask(self.api, "GET", f"/{role}")[0] != 200:
            return False
        # Patroni calls it the primary as soon as it has asked for the promotion.
        return role != "primary" or self.query("SELECT pg_is_in_recovery()") == [(False,)]

    def query(self, statement: str, *params: object) -> list[tuple[Any, ...]] | None:
        """None if the server takes no connections."""
        import psycopg

        try:
            with psycopg.connect(self.url, autocommit=True, connect_timeout=PATIENCE) as link:
                return link.execute(statement.encode(), params or None).fetchall()
        except psycopg.OperationalError:
            return None

    def _postmaster(self) -> Any:
        """Patroni disowns it, so it is known by its file, which a crash leaves behind."""
        import psutil

        data = self.folder / "data"
        with contextlib.suppress(OSError, ValueError, psutil.Error):
            found = psutil.Process(int((data / "postmaster.pid").read_text().partition("\n")[0]))
            if str(data) in found.cmdline():
                return found
        return None

    def hold_back_wal(self) -> None:
        """From now until `thaw_server`, no standby hears of a commit."""
        import psutil

        senders = self.query("SELECT pid FROM pg_stat_replication") or []
        self._frozen_server += [psutil.Process(pid) for (pid,) in senders]
        _signal(self._frozen_server, signal.SIGSTOP)

    def freeze(self) -> None:
        self.is_up = False
        if self._patroni is not None:
            self._frozen_patroni += _stopped(self._patroni)
        if postmaster := self._postmaster():
            self._frozen_server += _stopped(postmaster)

    def thaw_server(self) -> None:
        _signal(self._frozen_server, signal.SIGCONT)
        self._frozen_server = []

    def thaw_patroni(self) -> None:
        _signal(self._frozen_patroni, signal.SIGCONT)
        self._frozen_patroni, self.is_up = [], True

    def crash(self) -> None:
        """SIGKILL for all at once, so that none can say goodbye."""
        self.freeze()
        self._end(signal.SIGKILL)

    def stop(self) -> None:
        """Unlike a crash, this lets the server give back its shared memory."""
        self.freeze()
        self._end(signal.SIGQUIT)

    def _end(self, for_server: int) -> None:
        everyone = self._frozen_patroni + self._frozen_server
        _signal(self._frozen_patroni, signal.SIGKILL)
        _signal(self._frozen_server, for_server)
        self.thaw_server()
        _await_end(everyone)
        if self._patroni is not None:
            self._patroni.wait()
        self._patroni, self._frozen_patroni = None, []


class Cluster:
    """Runs from entering to leaving. The first node begins as the primary.

    Replication is strictly synchronous, or with `synchronous=False` as Patroni has it by default.
    A third node lets a new primary commit while the old one is away.
    """

    def __init__(self, *, synchronous: bool = True) -> None:
        self.synchronous = synchronous
        self.nodes: list[Node] = []
        self._etcd = find_etcd()
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with self._stack:
            self._start()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _start(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="outlive-cluster-"))
        self._stack.callback(shutil.rmtree, self.folder)
        # Patroni and etcd take settings from the environment, which may name a real cluster.
        self._environment = {"PATH": os.environ.get("PATH", os.defpath)}
        self._python, self._account = Path(sys.executable), postgres.unprivileged(self.folder)
        found_at: dict[str, str] = {}
        if self._account:
            needed = (*_PATRONI, "psycopg", "psycopg-binary", "psycopg-c")
            self._python, found_at = copy_python(self.folder / "python", needed)
        etcd, peers, *ports = self._reserve_ports(8)
        self._start_etcd(etcd, peers)
        self._environment |= found_at
        for number in range(3):
            node = Node(self.folder / f"node{number + 1}", ports.pop(), ports.pop())
            node.folder.mkdir()
            postgres.unprivileged(node.folder)
            settings = node.folder / "patroni.json"
            settings.write_text(json.dumps(self._settings(node, etcd)))
            settings.chmod(0o644)
            self.nodes.append(node)
            self._stack.callback(node.stop)
            self.start(node)
            if not number:
                self.primary()
        self.await_whole()

    def _reserve_ports(self, count: int) -> list[int]:
        """Bound without listening, so that no other socket gets one while its server is down."""
        holders = [self._stack.enter_context(socket.socket()) for _ in range(count)]
        for holder in holders:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
        ports = [holder.getsockname()[1] for holder in holders]
        if sys.platform != "linux":  # elsewhere a server cannot bind beside its holder
            for holder in holders:
                holder.close()
        return ports

    def _start_etcd(self, port: int, peer_port: int) -> None:
        clients, peers = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{peer_port}"
        command = [
            self._etcd,
            f"--data-dir={self.folder / 'etcd'}",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        ]
        with (self.folder / "log").open("w") as log:
            etcd = subprocess.Popen(
                command, env=self._environment, stdout=log, stderr=log, start_new_session=True
            )
        self._stack.callback(etcd.wait)
        self._stack.callback(etcd.kill)
        self.until(
            lambda: etcd.poll() is not None or _ask(port, "GET", "/health")[0] == 200, "etcd"
        )
        if etcd.poll() is not None:
            raise RuntimeError(f"etcd did not start.{self._logs()}")

    def _settings(self, node: Node, etcd: int) -> dict[str, Any]:
        api, server = f"127.0.0.1:{node.api}", f"127.0.0.1:{node.port}"
        shared = {
            "ttl": TTL,
            "loop_wait": 1,
            "retry_timeout": 9,
            "synchronous_mode": self.synchronous,
            "synchronous_mode_strict": self.synchronous,
            "postgresql": {
                "use_pg_rewind": True,
                "parameters": {"max_connections": 200, "wal_log_hints": "on"},
            },
        }
        return {
            "scope": "outlive",
            "name": node.name,
            "etcd3": {"host": f"127.0.0.1:{etcd}"},
            "restapi": {"listen": api, "connect_address": api},
            "watchdog": {"mode": "off"},
            "bootstrap": {"dcs": shared, "initdb": [{"encoding": "UTF8"}, "no-locale", "no-sync"]},
            "postgresql": {
                "listen": server,
                "connect_address": server,
                "bin_dir": str(postgres.find_binaries()),
                "data_dir": str(node.folder / "data"),
                "pgpass": str(node.folder / "pgpass"),
                "authentication": {
                    "superuser": {"username": "outlive"},
                    "replication": {"username": "replicator"},
                },
                "pg_hba": [f"host {to} all 127.0.0.1/32 trust" for to in ("all", "replication")],
                "basebackup": [{"checkpoint": "fast"}, "no-sync"],
                "parameters": {
                    "fsync": "off",  # which no kill can show
                    "shared_buffers": "32MB",
                    "unix_socket_directories": "",
                    "dynamic_shared_memory_type": "mmap",  # so a kill leaves none in /dev/shm
                    "wal_retrieve_retry_interval": "500ms",
                },
            },
        }

    def start(self, node: Node) -> None:
        node.start(self._python, env=self._environment, **self._account)

    def until(self, find: Callable[[], T | None], what: str) -> T:
        """Wait for something that only polling shows."""
        deadline = time.monotonic() + PATIENCE
        try:
            while not (found := find()):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"Waited {PATIENCE} s for {what}.")
                time.sleep(0.2)
        except (TimeoutError, ChildProcessError) as error:
            error.add_note(self._logs())
            raise
        return found

    def _logs(self) -> str:
        logs = [self.folder / "log", *(node.folder / "log" for node in self.nodes)]
        return "".join(f"\n{log}:\n{log.read_text(errors='replace')[-1500:]}" for log in logs)

    def primary(self, *, other_than: Node | None = None) -> Node:
        nodes = [node for node in self.nodes if node is not other_than]
        return self.until(
            lambda: next((n for n in nodes if n.has_role("primary")), None), "a primary"
        )

    def heir(self) -> Node:
        """A standby that Patroni would promote."""
        role = "synchronous" if self.synchronous else "replica"
        return self.until(
            lambda: next((n for n in self.nodes if n.has_role(role)), None), "an heir"
        )

    def await_whole(self) -> None:
        """Every node that is up follows the primary and has all its commits."""
        primary, standbys = self.primary(), sum(node.is_up for node in self.nodes) - 1
        [(now,)] = self.until(lambda: primary.query("SELECT pg_current_wal_lsn()::text"), "its WAL")
        level = "SELECT 1 FROM pg_stat_replication WHERE replay_lsn >= %s::pg_lsn"
        self.until(lambda: len(primary.query(level, now) or ()) == standbys, "the standbys")
        self.heir()

    def switch_over(self) -> None:
        """What `patronictl switchover` asks for. It returns once Patroni has done it."""
        old, new = self.primary(), self.heir()
        status, said = _ask(
            old.api, "POST", "/switchover", {"leader": old.name, "candidate": new.name}
        )
        # It gives up watching after a few seconds, and says so, while the switchover goes on.
        if status != 200 and "status unknown" not in said:
            raise RuntimeError(f"Patroni refused the switchover: {said}{self._logs()}")
        self.primary(other_than=old)


class Replicated(Schema):
    """An empty ledger on a cluster that nothing else uses. Its URL names all three servers."""

    def __init__(self, cluster: Cluster, shards: int) -> None:
        first = make_url(cluster.nodes[0].url)
        super().__init__(first, shards)
        self.cluster = cluster
        ports = [str(node.port) for node in cluster.nodes]
        self._before, _, self._after = self.url.partition(f"127.0.0.1:{first.port}")
        self.url = self.url_at(*cluster.nodes)
        # The suite's own SQL goes through libpq alone, which wants them as two lists.
        lists = {"host": ",".join("127.0.0.1" for _ in ports), "port": ",".join(ports)}
        self._server = first.update_query_dict({**lists, "target_session_attrs": "read-write"})

    def url_at(self, *nodes: Node) -> str:
        return self._before + ",".join(f"127.0.0.1:{node.port}" for node in nodes) + self._after


class Clusters:
    """A new one for each case."""

    def __init__(self, shards: int = 1, *, synchronous: bool = True) -> None:
        find_etcd()
        self._shards, self._synchronous = shards, synchronous

    @contextlib.contextmanager
    def lend(self, folder: Path) -> Iterator[Site]:
        with Cluster(synchronous=self._synchronous) as cluster:
            site = Replicated(cluster, self._shards)
            site.create()
            yield site

    def close(self) -> None:
        """Each has gone with its case."""
