"""`pool` is the most connections that one ledger holds in one process, over all its shards.

It is 17 by default and at least 2, and changes nothing on SQLite. Connections are made when they
are needed, and all but one are closed after five idle seconds.

One is kept for the heartbeat, for looking up a silent session, and for calls from within a
transactional effect. Other calls take turns at the rest, in order, and fail if their turn has not
come within `timeout`.

Behind PgBouncer the ledger keeps nothing in a session and prepares no statements. While all of
PgBouncer's server connections are taken, the look-up gets no answer, so a statement that is silent
for longer than `timeout` is given up.
"""

import enum
import math
import threading
import time
from collections.abc import Callable

import psycopg
from psycopg import pq
from sqlalchemy import NullPool, create_engine

from outlive.db.postgres_hosts import Hosts, Unreachable, start_thread
from outlive.db.postgres_link import Link, Writer

_IDLE = 5.0
_LEAST_TO_CONNECT = 0.5


class Rank(enum.IntEnum):
    """Who is served first. The last place in the pool is never an ordinary call's."""

    PROBE = 0
    HEARTBEAT = 1
    NESTED = 2
    """A call from within a transaction, which would otherwise wait for itself."""
    ORDINARY = 3


class _Thread(threading.local):
    def __init__(self) -> None:
        self.places: list[Rank] = []
        self.connection: psycopg.Connection[object] | None = None


class Pool:
    def __init__(self, hosts: Hosts, size: int) -> None:
        self.hosts, self._size = hosts, size
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._places_taken = self._ordinary = 0
        self._waiting: list[tuple[Rank, object]] = []
        self._idle: list[Link] = []
        self._writers: list[Writer] = []  # of closed connections, so that their rows stay few
        self._is_trimming = False
        self._closed = threading.Event()
        self._thread = thread = _Thread()
        self.engine = create_engine(
            "postgresql+psycopg://",
            creator=lambda: thread.connection,
            isolation_level="AUTOCOMMIT",
            poolclass=NullPool,
            pool_reset_on_return=None,
            use_native_hstore=False,
        )

    @property
    def keeps_a_probe_waiting(self) -> bool:
        with self._lock:
            return any(rank is Rank.PROBE for rank, _ in self._waiting)

    def take(self, rank: Rank, until: Callable[[], float]) -> Link:
        """A probe's connection is always a new one: only that shows where the address leads now."""
        if rank is Rank.ORDINARY and self._thread.places:
            rank = Rank.NESTED
        with self._lock:
            if self._waiting or not self._has_room(rank):
                self._wait(rank, until)
            self._places_taken += 1
            self._ordinary += rank is Rank.ORDINARY
            self._thread.places.append(rank)
            if rank is Rank.PROBE:
                self._retire(self._places_taken + len(self._idle) - self._size)
            while self._idle and rank is not Rank.PROBE:
                link = self._idle.pop()
                if self.hosts.primary in (None, link.server):
                    return link
                self._close(link)
        try:
            soonest = time.monotonic() + _LEAST_TO_CONNECT
            return self.hosts.connect(lambda: max(until(), soonest))
        except BaseException:
            self._leave(None)
            raise

    def adopt(self, link: Link) -> None:
        """Finish a new connection. SQLAlchemy queries the first one, so it must be watched."""
        if not hasattr(link, "proxied"):
            self._thread.connection = link.connection
            link.proxied = self.engine.raw_connection()
            self._thread.connection = None
            with self._lock:
                link.writer = self._writers.pop() if self._writers else link.writer

    def _has_room(self, rank: Rank) -> bool:
        is_within_share = rank is not Rank.ORDINARY or self._ordinary < self._size - 1
        return is_within_share and self._places_taken < self._size

    def _wait(self, rank: Rank, until: Callable[[], float]) -> None:
        ticket = (rank, object())
        self._waiting.append(ticket)
        try:
            self._waiting.sort(key=lambda waiter: waiter[0])
            while self._waiting[0] is not ticket or not self._has_room(rank):
                if time.monotonic() >= until():
                    why = f"all of the ledger's connections are in use (pool={self._size})"
                    raise Unreachable(why, may_pass=True)
                self._changed.wait(0.1)
        finally:
            self._waiting.remove(ticket)
            self._changed.notify_all()

    def give_back(self, link: Link) -> None:
        is_clean = False
        try:
            connection = link.connection
            if connection.pgconn.transaction_status != pq.TransactionStatus.IDLE:
                connection.rollback()
            link.cursor.discard()
            link.pulse.rest()
            is_clean = not link.is_spent and not link.cursor.is_worn and hasattr(link, "proxied")
        except psycopg.Error:
            pass
        finally:
            try:
                if not is_clean:
                    self._close(link)
            finally:
                self._leave(link if is_clean else None)

    def _leave(self, link: Link | None) -> None:
        with self._lock:
            self._places_taken -= 1
            self._ordinary -= self._thread.places.pop() is Rank.ORDINARY
            if self._waiting:
                self._changed.notify_all()
            if link is None:
                return
            link.returned = time.monotonic()
            self._idle.append(link)
            if self._closed.is_set():
                self._retire(len(self._idle))
            elif len(self._idle) > 1 and not self._is_trimming:
                self._is_trimming = start_thread(self._trim, "outlive-pool")

    def _trim(self) -> None:
        """The last one stays. The latest to return is the first to be taken, so the others age."""
        while not self._closed.wait(_IDLE / 4):
            with self._lock:
                long_ago = time.monotonic() - _IDLE
                self._retire(sum(link.returned < long_ago for link in self._idle[:-1]))
                if len(self._idle) <= 1:
                    self._is_trimming = False
                    return

    def _retire(self, count: float) -> None:
        while self._idle and count > 0:
            link, count = self._idle.pop(0), count - 1
            self._writers.append(link.writer)
            self._close(link)

    @staticmethod
    def _close(link: Link) -> None:
        """It does not wait for the server."""
        link.connection.close()
        if hasattr(link, "proxied") and link.proxied.is_valid:
            link.proxied.invalidate()

    def drop_idle(self) -> None:
        with self._lock:
            self._retire(math.inf)

    def close(self) -> None:
        self._closed.set()
        self.drop_idle()
