"""One connection to PostgreSQL: who is at its other end, and how long that has been quiet."""

import functools
import math
import threading
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any

import psycopg
from sqlalchemy.pool import PoolProxiedConnection

from outlive.base.names import new_id
from outlive.db.pipeline import Pipeline

SERVER = "extract(epoch FROM pg_postmaster_start_time())::float8"
"""Tells two servers apart, also behind one address."""
_READ_ONLY = "pg_is_in_recovery() OR current_setting('default_transaction_read_only')::bool"
_REPORTED = (b"in_hot_standby", b"default_transaction_read_only")


class Silent(psycopg.OperationalError):
    """The wait for an answer was given up, and the connection closed."""


class Pulse:
    """Hears of every wait on a connection, psycopg's own too, and lets `judge` end it."""

    def __init__(self, connection: psycopg.Connection[Any], limit: float) -> None:
        self.heard = self._ticked = time.monotonic()
        self.judge: Callable[[float], None] = self._within_limit
        """Is told the time, several times a second, while nothing comes. It may raise `Silent`."""
        self._limit = limit
        wait = connection.wait

        def watched(steps: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return wait(self._following(steps), *args, **kwargs)
            except Silent:
                connection.close()
                raise

        vars(connection)["wait"] = watched

    def __call__(self, has_moved: bool) -> None:
        now = time.monotonic()
        # After a long gap it was this process that stood still, and the server was not asked.
        if has_moved or now - self._ticked > 2:
            self.heard = now
        self._ticked = now
        if not has_moved:
            self.judge(now)

    def rest(self) -> None:
        self.judge = self._within_limit

    def _within_limit(self, now: float) -> None:
        if now - self.heard > self._limit:
            raise Silent("the server does not answer")

    def _following(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        self(True)
        try:
            wanted = next(steps)
            while True:
                ready = yield wanted
                self(bool(ready))
                wanted = steps.send(ready)
        except StopIteration as end:
            return end.value


@dataclass
class Writer:
    """A row of `outlive_commits`. Only one connection at a time counts in it."""

    id: str = field(default_factory=new_id)
    number: int = 0
    swept: set[int] = field(default_factory=set)


class Link:
    """While it is idle, its connection must not lead back to it.

    SQLAlchemy holds that until `proxied` is collected, so a dropped ledger would never close it.
    """

    proxied: PoolProxiedConnection
    """As SQLAlchemy holds it. The pool sets this."""

    def __init__(self, connection: psycopg.Connection[Any], pulse: Pulse, host: int) -> None:
        self.connection, self.pulse, self.host = connection, pulse, host
        self.writer = Writer()
        self.made = time.monotonic()
        self.returned = math.inf
        self.is_spent = False
        """If so, it is closed once it is returned."""
        self._unconfirmed = threading.Event()
        connection.rollback()
        connection.autocommit = True
        connection.row_factory = psycopg.rows.tuple_row
        connection.cursor_factory = psycopg.Cursor
        connection.add_notice_handler(functools.partial(_notice, self._unconfirmed))
        [(self.pid, self.server, self._is_read_only)] = connection.execute(
            f"SELECT pg_backend_pid(), {SERVER}, {_READ_ONLY}", prepare=False
        )
        # A pooler greets its clients with a made-up process id, and mixes up prepared statements.
        self.is_direct: bool = self.pid == connection.info.backend_pid
        prepare = self.is_direct and connection.prepare_threshold is not None
        # Otherwise psycopg would deallocate the pipeline's statements with its own, at a rollback.
        connection.prepare_threshold = None
        self.cursor = Pipeline(connection, pulse, prepare=prepare)
        reported = map(connection.pgconn.parameter_status, _REPORTED)
        self.is_told = self.is_direct and None not in reported

    @property
    def is_read_only(self) -> bool:
        """As of the last round trip that followed `ask_if_read_only`."""
        if self.is_told and not self.connection.closed:
            return b"on" in map(self.connection.pgconn.parameter_status, _REPORTED)
        return bool(self._is_read_only)

    def ask_if_read_only(self) -> None:
        """From version 14 a server says so unasked. A pooler can change servers without a word."""

        def note() -> None:
            [(self._is_read_only,)] = self.cursor.fetchall()

        if not self.is_told:
            self.cursor.queue(f"SELECT {_READ_ONLY}", {}, note)

    def require_replicated(self) -> None:
        """A commit whose wait for a standby is cancelled succeeds, with only a warning."""
        if self._unconfirmed.is_set():
            self.connection.close()
            raise psycopg.OperationalError("no synchronous standby has confirmed the commit")


def _notice(unconfirmed: threading.Event, notice: psycopg.errors.Diagnostic) -> None:
    # The message is translated, and its SQLSTATE is that of any warning.
    if notice.source_function == "SyncRepWaitForLSN":
        unconfirmed.set()
