"""A ledger connects to whichever of its hosts is the primary, and follows it in a failover.

It tries the host that served last, and each further one 0.3 s later. The first primary to answer
wins. Then:

- **If its server turns read-only,** it discards what it read there, connects anew and repeats the
  call. This holds behind one address too, as with HAProxy, DNS or PgBouncer.
- **If its server is silent and another is the primary,** it moves over within a few seconds of the
  promotion, without waiting for `timeout`.
- **If the old primary wakes up,** it refuses that one, once it has seen the later timeline. So
  restart your processes after you restore an older copy on purpose.
- **If the answer to a commit is lost,** it asks the primary whether the write is there, and repeats
  it only if not.
- **If a commit's wait for its standby is cancelled,** that commit is visible, but does not count
  until a later one has been confirmed.
- **If `synchronous_commit` is `off`, `local` or `remote_write`,** it uses `on` for its writes.

A ledger with one host may be a replica's, for reading. Once that address has led to a primary, or
with `?target_session_attrs=read-write`, only a primary will do. Give that parameter also for a DNS
name that lists several servers. Any other value of it is left to libpq: with `any`, a read-only
server is read.

A process that starts during a failover waits, up to `timeout`, if a host is a standby, is starting,
stopping or full, hangs up or is silent. It fails at once if every host is unknown, has a closed
port, or refuses the password or the database.
"""

# libpq tries hosts in turn, so a silent one costs its whole timeout each time, and nothing
# bounds a name lookup or a user's hook. Here each try has a thread, and the first good
# connection wins.

import contextlib
import contextvars
import functools
import inspect
import math
import os
import queue
import re
import threading
import time
from collections.abc import Callable
from typing import Any

import psycopg
from sqlalchemy import Engine, NullPool, create_engine, exc

from outlive.db.location import PostgresServer
from outlive.db.postgres_link import Link, Pulse, Silent
from outlive.errors import ConfigurationError

CONNECT_TIMEOUT = 10
_DEFAULTS = {
    "connect_timeout": CONNECT_TIMEOUT,
    "keepalives_idle": 15,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
    "client_encoding": "utf8",  # a SQL_ASCII database would otherwise give bytes for text
}
_HEAD_START = 0.3
_AGAIN_IF_FAILED = 0.5
_AGAIN_IF_SILENT = 3.0  # the address may lead to another server by then
_TIMELINE = (
    "SELECT system_identifier, left(pg_walfile_name(pg_current_wal_lsn()), 8) "
    "FROM pg_control_system()"
)
# A failure to connect has no SQLSTATE. These come from a server, or a proxy for one, in transition.
_IN_TRANSITION = re.compile(
    "the database system is|closed the connection unexpectedly|SSL SYSCALL|timeout expired"
    "|session is read-only|hot standby mode|server login has been failing|_timeout$"
)
_IS_FULL = re.compile("too many (clients|connections)|connection slots|no more connections")


def start_thread(work: Callable[[], None], name: str) -> bool:
    """False if there is none to be had, as in an `atexit` handler."""
    try:
        threading.Thread(target=work, name=name, daemon=True).start()
    except RuntimeError:
        return False
    return True


class _NotPrimary(Exception):
    pass


class Unreachable(Exception):
    """No connection was to be had."""

    def __init__(self, why: str, *, may_pass: bool, alive: frozenset[int] = frozenset()) -> None:
        super().__init__(why)
        self.may_pass = may_pass
        """False if a wrong address or password would fail in the same way."""
        self.alive = alive
        """The hosts at which a running server has turned the connection down."""


class Hosts:
    def __init__(self, location: PostgresServer) -> None:
        self._location = location
        try:
            self._source = location.engine or create_engine(location.url, poolclass=NullPool)
            if location.engine is None:
                self._params = dict(self._source.dialect.create_connect_args(location.url)[1])
            else:
                self._params = _params_of(location.engine)
        except exc.ArgumentError as error:
            raise ConfigurationError(f"{location}: {location.scrub(error)}") from None
        self._wanted = _setting(self._params, "target_session_attrs")
        # That one is a preference among all hosts, which only the driver's own order keeps.
        self._hosts = [{}] if self._wanted == "prefer-standby" else _split(self._params)
        self._first = 0
        self._timelines: dict[int, str] | None = {}
        self.needs_primary = self._wanted in ("read-write", "primary") or (
            not self._wanted and len(self._hosts) > 1
        )
        """One address may be a replica's, on purpose, until it has led to a primary."""
        self.primary: float | None = None
        """The `server` of the latest connection, if that must be a primary."""

    def connect(self, until: Callable[[], float]) -> Link:
        """A host that has failed is tried again for as long as another has yet to answer."""
        race, count, began = _Race(self._dial), len(self._hosts), time.monotonic()
        due = {(self._first + n) % count: began + n * _HEAD_START for n in range(count)}
        failures: dict[int, BaseException] = {}
        try:
            while (now := time.monotonic()) < until():
                for host in [host for host, at in due.items() if at <= now]:
                    due[host] = now + _AGAIN_IF_SILENT
                    race.enter(host)
                if (ended := race.next(0.05)) is None:
                    continue
                host, outcome = ended
                if isinstance(outcome, Link):
                    self._first = host
                    self.needs_primary |= not self._wanted and not outcome.is_read_only
                    self.primary = outcome.server if self.needs_primary else None
                    return outcome
                failures[host], due[host] = outcome, time.monotonic() + _AGAIN_IF_FAILED
                if untried := [other for other in due if other not in race.entered]:
                    due[untried[0]] = -math.inf
                elif not race.running:
                    break
        finally:
            race.end()
        silent = Silent("the server does not answer")
        raise self._unreachable({host: failures.get(host, silent) for host in range(count)})

    def try_others_before(self, host: int) -> None:
        self._first = (host + 1) % len(self._hosts)

    def _unreachable(self, failures: dict[int, BaseException]) -> Unreachable:
        reasons, may_pass, alive = [], False, set()
        for host, failure in failures.items():
            error = getattr(failure, "orig", None) or failure
            reason = self._location.scrub(error)
            if isinstance(error, _NotPrimary | Silent) or _IN_TRANSITION.search(reason):
                may_pass = True
            elif not isinstance(error, psycopg.Error):
                may_pass, reason = True, f"{type(error).__name__}: {reason}"  # the user's hook
            else:
                may_pass |= bool(error.sqlstate or _IS_FULL.search(reason))
                if ":  " in str(error):  # libpq puts this after the severity, in any language
                    alive.add(host)
            name = ":".join(filter(None, map(self._hosts[host].get, ("host", "port"))))
            reasons.append(f"{name}: {reason}" if name else reason)
        return Unreachable("; ".join(reasons), may_pass=may_pass, alive=frozenset(alive))

    def _dial(self, host: int) -> Link:
        dialect, pulses = self._source.dialect, []

        def create(record: Any) -> Any:
            args = list(dialect.create_connect_args(self._source.url)[0])
            params = _DEFAULTS | self._params | self._hosts[host]
            made = (hook(dialect, record, args, params) for hook in dialect.dispatch.do_connect)
            connection: Any = next(filter(None, made), None) or dialect.connect(*args, **params)
            pulses.append(Pulse(connection, CONNECT_TIMEOUT))
            return connection

        # A copy of the pool has the listeners of the user's engine, and nothing that it holds.
        pool = self._source.pool.recreate()
        if self._params or self._location.engine is None:
            pool._creator = create  # type: ignore[assignment]
        proxied = pool.connect()
        connection: Any = proxied.driver_connection
        proxied.detach()
        try:
            link = Link(
                connection, pulses[-1] if pulses else Pulse(connection, CONNECT_TIMEOUT), host
            )
            if not link.is_read_only:
                self._refuse_if_deposed(connection)
            elif self.needs_primary:
                raise _NotPrimary("the server is read-only")
        except BaseException:
            connection.close()
            raise
        return link

    def _refuse_if_deposed(self, connection: psycopg.Connection[Any]) -> None:
        """A primary that was frozen through a failover wakes up believing that it still is one."""
        if (latest := self._timelines) is None:
            return
        try:
            [(cluster, timeline)] = connection.execute(_TIMELINE)
        except psycopg.Error as error:
            if connection.closed or isinstance(error, psycopg.errors.QueryCanceled):
                raise
            self._timelines = None  # some hosted servers do not say
            return
        if timeline < latest.get(cluster, ""):
            raise _NotPrimary("the server is on an older timeline than one that has replaced it")
        latest[cluster] = timeline


class _Race:
    """Tries that run side by side. What they bring after the end is closed."""

    def __init__(self, dial: Callable[[int], Link]) -> None:
        self._dial = dial
        self._ended: queue.SimpleQueue[tuple[int, Link | BaseException]] = queue.SimpleQueue()
        self._is_over = False
        self.entered: set[int] = set()
        self.running = 0

    def enter(self, host: int) -> None:
        self.entered.add(host)
        self.running += 1
        run: Any = contextvars.copy_context().run
        attempt = functools.partial(run, self._try, host)
        if not start_thread(attempt, "outlive-connect"):
            attempt()

    def _try(self, host: int) -> None:
        try:
            self._ended.put((host, self._dial(host)))
        except BaseException as error:
            self._ended.put((host, error))
        if self._is_over:
            self.end()

    def next(self, within: float) -> tuple[int, Link | BaseException] | None:
        try:
            ended = self._ended.get(timeout=within)
        except queue.Empty:
            return None
        self.running -= 1
        return ended

    def end(self) -> None:
        self._is_over = True
        with contextlib.suppress(queue.Empty):
            while True:
                if isinstance(late := self._ended.get_nowait()[1], Link):
                    late.connection.close()


def _params_of(engine: Engine) -> dict[str, Any]:
    """What the engine gives its driver. Nothing if it connects in a way of its own."""
    creator = getattr(engine.pool, "_creator", None)
    if not inspect.isfunction(creator) or creator.__module__ != create_engine.__module__:
        return {}
    held = inspect.getclosurevars(creator).nonlocals
    return dict(held.get("cparams", {})) if held.get("dialect") is engine.dialect else {}


def _setting(params: dict[str, Any], name: str) -> str:
    return str(params.get(name) or os.environ.get(f"PG{name.replace('_', '').upper()}", ""))


def _split(params: dict[str, Any]) -> list[dict[str, str]]:
    """The parameters that single out each host. Lists that do not match are left to the driver."""
    if not params or "service" in params or "conninfo" in params:
        return [{}]
    given = {name: _setting(params, name) for name in ("host", "hostaddr", "port")}
    lists = {name: value.split(",") for name, value in given.items() if value}
    count = max(len(lists.get(name, [""])) for name in ("host", "hostaddr"))
    if len(lists.get("port", ())) == 1:
        lists["port"] *= count
    if count == 1 or any(len(values) != count for values in lists.values()):
        return [{}]
    return [{name: values[n] for name, values in lists.items()} for n in range(count)]
