"""The ledger's `timeout` bounds the wait for a server, and not a statement that is running.

Counted from the call, it is how long the call waits for a server that is away, frozen or read-only,
and how long it is repeated after a deadlock or a `statement_timeout`. Then it raises
`DatabaseUnavailable`, or `WriteInDoubt` if its commit had been sent. A silent server is given two
seconds at least. Cancelling an async write, and `close()`, wait for the writes in hand, so no
longer than that.

A frozen server's kernel still answers TCP, and a healthy statement can take an hour. So after a
second of silence, another connection looks the session up in `pg_stat_activity`:

| The session | The call |
|---|---|
| Is working | Waits on |
| Waits for a lock | Waits on: a write for up to `timeout` plus `lease` |
| Is idle or gone | Is repeated on a new connection |
| Waits for a synchronous standby | Raises `WriteInDoubt` after `timeout` |
| Cannot be looked up, as nothing answers | Fails after `timeout` |

A session that waits for a standby stays on the server, outside the pool's count, until one confirms
it. A single server process that is stopped in the middle of a statement, on a server that is
otherwise well, looks as if it were working.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import psycopg

from outlive.db.postgres_hosts import CONNECT_TIMEOUT, Unreachable, start_thread
from outlive.db.postgres_link import SERVER, Link, Silent
from outlive.db.postgres_pool import Pool, Rank

LEAST = 2.0
"""The shortest silence that counts as one, whatever the timeout."""

# A session whose state is hidden from this role, or is not tracked, counts as busy.
_SESSIONS = f"""
SELECT {SERVER}, pid, wait_event = 'SyncRep',
    usename = session_user AND coalesce(
        least(xact_start, query_start) < statement_timestamp() - interval '0.4 s', true)
FROM pg_stat_activity
WHERE datname = current_database() AND (pid = pg_backend_pid() OR coalesce(
    state NOT LIKE 'idle%' AND wait_event_type IS DISTINCT FROM 'Client', true))
"""


@dataclass
class _Report:
    asked: float
    server: float | None = None
    """None if no session was to be had."""
    sessions: list[tuple[int, bool, bool]] = field(default_factory=list)
    """Of each busy one: its pid, whether it waits for a standby, and is an old one of ours."""
    alive: frozenset[int] = frozenset()


class Watch:
    def __init__(self, pool: Pool, timeout: float) -> None:
        self.pool = pool
        self.tolerance = max(timeout, LEAST)
        self.quiet = min(1.0, self.tolerance / 4)
        self.last_moment = math.inf
        """After it, the process is on its way out, and shows the least patience."""
        self.report = _Report(-math.inf)
        self._probing = threading.Lock()
        self._probed = -math.inf

    def probe(self) -> None:
        if time.monotonic() - self._probed < self.quiet or not self._probing.acquire(False):
            return
        if not start_thread(self._probe, "outlive-probe"):
            self._probe()

    def _probe(self) -> None:
        began = time.monotonic()
        try:
            with contextlib.suppress(psycopg.Error):
                self.report = self._ask(lambda: began + CONNECT_TIMEOUT)
        except Unreachable as failure:
            self.report = _Report(time.monotonic(), alive=failure.alive)
        finally:
            self._probed = time.monotonic()
            self._probing.release()

    def _ask(self, until: Callable[[], float]) -> _Report:
        link = self.pool.take(Rank.PROBE, until)
        try:
            asked = time.monotonic()
            rows = link.connection.execute(_SESSIONS).fetchall()
            return _Report(asked, rows[0][0], [row[1:] for row in rows])
        finally:
            self.pool.give_back(link)


class Vigil:
    """Judges the silences of one try of an operation."""

    __slots__ = ("_began", "_link", "_misses", "_rank", "_seen", "_until", "_watch", "_why")

    def __init__(self, watch: Watch, link: Link, rank: Rank, until: Callable[[], float]) -> None:
        self._watch, self._link, self._rank, self._until = watch, link, rank, until
        self._began = self._seen = time.monotonic()
        self._misses: list[float] = []
        self._why = "the server does not answer"

    def __call__(self, now: float) -> None:
        try:
            self._judge(now)
        except Silent:
            self._watch.pool.drop_idle()  # each would be as slow to find out
            raise

    def _judge(self, now: float) -> None:
        watch, pulse = self._watch, self._link.pulse
        if now - pulse.heard < watch.quiet:
            return
        if (report := watch.report).asked > max(self._seen, pulse.heard):
            self._seen = report.asked
            if self._is_busy(report):
                pulse.heard = now
                return
        watch.probe()
        silence = now - pulse.heard
        if silence >= LEAST and self._rank is Rank.HEARTBEAT and watch.pool.keeps_a_probe_waiting:
            raise Silent(self._why)  # a renewal is never long, and its place is the probe's too
        # Work that has gone well for long is not thrown away for a short silence.
        earned = min(pulse.heard - self._began, watch.tolerance) if now < watch.last_moment else 0
        if now >= self._until() and silence >= max(earned, LEAST):
            raise Silent(self._why)

    def _is_busy(self, report: _Report) -> bool:
        """Raises if there is proof that no answer will come."""
        link = self._link
        if report.server is None:
            return link.is_direct and link.host in report.alive
        if link.is_direct and report.server != link.server:
            if self._watch.pool.hosts.needs_primary:
                raise Silent("the server does not answer, and another has taken its place")
            return False
        # Behind a pooler, any session of this role may be the one.
        awaits_standby = [
            waits
            for pid, waits, is_old in report.sessions
            if (pid == link.pid if link.is_direct else is_old)
        ]
        if not all(awaits_standby):
            return True
        if awaits_standby:
            self._why = "no synchronous standby has confirmed the commit"
            self._watch.pool.hosts.try_others_before(link.host)  # it may have been promoted
            return False
        # The first time, the answer may be on its way.
        self._misses = [at for at in self._misses if at > link.pulse.heard] + [report.asked]
        if len(self._misses) > 1 and report.asked - link.pulse.heard >= LEAST:
            raise Silent("the server is well, but nothing passes on this connection")
        return False
