"""PostgreSQL: transactions that ride out a restart or a failover, and leave no commit in doubt.

Nothing outlives a transaction (no session settings, locks or LISTEN), so a pooler in transaction
mode can sit in between.
"""

import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import psycopg
from psycopg import errors, pq
from sqlalchemy import exc

from outlive.base.names import digest
from outlive.db import engines, marking, older_builds, setup, shard_activity
from outlive.db.backend import Backend, Op, ShardAway
from outlive.db.cipher import Encryption
from outlive.db.guessing import Experience, Guesses
from outlive.db.guessing_tx import GuessingTx
from outlive.db.layout import Layout, Where, quoted
from outlive.db.location import PostgresServer
from outlive.db.lock_order import LockOrder
from outlive.db.postgres_hosts import Hosts, Unreachable
from outlive.db.postgres_link import Link, Silent
from outlive.db.postgres_pool import Pool, Rank
from outlive.db.postgres_tx import LAST_COMMIT, PostgresTx, was_not_plain
from outlive.db.postgres_watch import Vigil, Watch
from outlive.db.query import IN_SCHEMA, POSTGRES_CLOCK
from outlive.errors import DatabaseError, DatabaseUnavailable, WriteInDoubt

T = TypeVar("T")
X = TypeVar("X", bound=PostgresTx)

_POOL = 17
_THREADS = 8
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
_DURABLY = (
    "CASE WHEN current_setting('synchronous_commit') <> 'remote_apply' "
    "THEN set_config('synchronous_commit', 'on', true) END"
)
_SWEEP = (
    f"DELETE FROM {IN_SCHEMA}outlive_commits WHERE writer IN (SELECT writer FROM "
    f"{IN_SCHEMA}outlive_commits WHERE at < {POSTGRES_CLOCK} - 86400 FOR UPDATE SKIP LOCKED)"
)
_TRANSIENT = (
    errors.DeadlockDetected,
    errors.SerializationFailure,
    errors.LockNotAvailable,
    errors.DiskFull,
    errors.QueryCanceled,
)


def _milliseconds(seconds: float) -> int:
    return min(max(int(seconds * 1000), 1000), 2**31 - 1)


def _is_lost(error: object) -> bool:
    """Whether a proxy or a coordinator says that it has lost the server behind it."""
    return str(getattr(error, "sqlstate", "")).startswith("08")


class _Retry(Exception):
    """The operation may well work next time."""

    def __init__(self, why: str, *, is_outage: bool, has_begun: bool = True) -> None:
        super().__init__(why)
        self.is_outage, self.has_begun = is_outage, has_begun


class _Stale(Exception):
    """What was known before the operation no longer holds: a connection, or how to write."""


class _Demoted(Exception):
    """What was read may be out of date."""


class _Threads(ThreadPoolExecutor):
    """Remembers when each call was made, since its timeout runs while it waits for a thread."""

    def __init__(self, count: int) -> None:
        super().__init__(count, thread_name_prefix="outlive")
        self._call = threading.local()

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        def call(at: float) -> T:
            self._call.at = at
            return fn(*args, **kwargs)

        return super().submit(call, time.monotonic())

    def called_at(self) -> float:
        return getattr(self._call, "at", None) or time.monotonic()


class Postgres(Backend):
    threads: _Threads

    def __init__(
        self, location: PostgresServer, timeout: float, lease: float, encryption: Encryption
    ) -> None:
        super().__init__(_THREADS, encryption)
        self.threads = _Threads(max((location.pool or 0) - 1, _THREADS))
        self._location = location
        self._timeout = timeout
        self._pool = Pool(Hosts(location), location.pool or _POOL)
        self._watch = Watch(self._pool, timeout)
        # The first keeps an owner that is frozen in a transaction from holding its run's row.
        self._settings = (
            f"SELECT set_config('idle_in_transaction_session_timeout', '{_milliseconds(lease)}', "
            f"true), set_config('lock_timeout', '{_milliseconds(timeout + lease)}', true), "
            f"{_DURABLY}"
        )
        self._were_plain: set[int] = set()  # the shards that were so at their last write
        self._experience = Experience()
        self.layout, self.is_laid_out = Layout(location.schema), False
        self._stirring = shard_activity.ShardActivity(self._stir)
        self._outage: tuple[float, str] | None = None  # its latest sign, until something works
        self._has_connected = self._ready = False
        self._opening = threading.Lock()
        self._implied, self._choosing = location.implied_schema, threading.Lock()
        self._schema = location.schema

    def _shard(self, where: Where, since: float) -> int:
        while not self._ready:
            if self._opening.acquire(timeout=0.1):
                try:
                    if not self._ready:
                        self._open(since)
                finally:
                    self._opening.release()
            else:
                self._deadline(since)
        return self.layout.shard_of(where)

    def own_schema(self) -> str | None:
        if (implied := self._implied) is not None:  # threads that race here find the same
            choose = self._snapshot(lambda tx: engines.chosen_schema(tx, implied), False, 0)
            chosen = self._persist(choose, self.threads.called_at())
            with self._choosing:
                if self._implied is not None:
                    self._schema, self.layout, self._implied = chosen, Layout(chosen), None
        return self._schema

    def _open(self, since: float) -> None:
        self.own_schema()
        wanted = self._location.shards
        ready = self._snapshot(lambda tx: setup.if_ready(tx, wanted), False, 0)
        while (layout := self._persist(ready, since)) is None:
            try:
                setup.bring_up(self, wanted)
                break
            except DatabaseUnavailable:  # it can be taken up wherever it has stopped
                if time.monotonic() >= min(since + self._timeout, self._watch.last_moment):
                    raise
                time.sleep(0.1)
        self.layout = layout or self.layout
        marked = self._snapshot(marking.keys_in_use, True, 0)
        if self.encryption.wanted and not self._persist(marked, since):
            marking.turn_on(self, self._timeout)
        older = self._snapshot(older_builds.may_write, True, 0)
        self.has_older_beside = self._persist(older, since)
        self._ready = self.is_laid_out = True

    def _tx(self, kind: type[X], link: Link, shard: int) -> X:
        tx = kind(self._pool.engine, link.proxied, link.cursor, None, self.encryption)
        return tx.place(self, shard)

    def migrate(self, op: Op[T], shard: int = 0) -> T:
        def attempt(link: Link) -> T:
            cursor = link.cursor
            tx = PostgresTx(self._pool.engine, link.proxied, cursor).place(self, shard)
            cursor.queue(_BEGIN)
            cursor.queue("SET LOCAL idle_in_transaction_session_timeout = 60000")
            cursor.queue(f"SELECT {_DURABLY}")
            if tx.schema is not None:  # a revision names no schema
                path = {"path": quoted(tx.schema)}
                cursor.queue("SELECT set_config('search_path', %(path)s, true)", path)
            tx.lock(digest("migrations"))
            cursor.flush()
            result = tx.run(op)
            tx.check_before_commit()
            cursor.execute("COMMIT")
            link.require_replicated()
            return result

        self.own_schema()
        return self._persist(attempt, self.threads.called_at(), repeats=False)

    def read(self, op: Op[T], single: bool, where: Where = 0) -> T:
        since = self.threads.called_at()
        shard = self._shard(where, since)
        attempt = self._snapshot(op, single, shard)
        if shard and where == shard:  # not a tenant's read: it has other shards to go to
            attempt = self._unless_away(attempt, shard)
        return self._persist(attempt, since)

    def _unless_away(self, attempt: Callable[[Link], T], shard: int) -> Callable[[Link], T]:
        def impatient(link: Link) -> T:
            try:
                return attempt(link)
            except psycopg.Error as error:
                if link.connection.closed or not _is_lost(error):
                    raise
                schema, why = self.layout.schema_of(shard), self._location.scrub(error)
                raise ShardAway(f"The shard {schema} is not available: {why}") from None

        return impatient

    def _snapshot(self, op: Op[T], single: bool, shard: int) -> Callable[[Link], T]:
        def attempt(link: Link) -> T:
            tx, cursor = self._tx(PostgresTx, link, shard), link.cursor
            if not single:
                cursor.queue("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            link.ask_if_read_only()
            try:
                result = op(tx)
                if not single:
                    cursor.queue("COMMIT")
                cursor.flush()
            except Exception:  # "not found" is an answer too
                self._require_current(link)
                raise
            self._require_current(link)
            return result

        return attempt

    def _require_current(self, link: Link) -> None:
        if link.is_read_only and self._pool.hosts.needs_primary:
            raise _Demoted("the server is read-only")

    def write(self, op: Op[T], where: Where = 0) -> T:
        since = self.threads.called_at()
        shard = self._shard(where, since)
        if self.layout.count == 1:
            return self._write(Rank.ORDINARY, op, shard, since)
        with self._stirring.writing(shard):
            return self._write(Rank.ORDINARY, op, shard, since)

    def write_urgently(self, op: Op[T], where: Where = 0) -> T:
        since = time.monotonic()
        return self._write(Rank.HEARTBEAT, op, self._shard(where, since), since)

    def submit(self, op: Op[T], where: Where = 0) -> Future[T]:
        return self.threads.submit(self.write, op, where)

    def _stir(self, shard: int) -> None:
        def attempt(link: Link) -> None:
            cursor = link.cursor
            cursor.use_schema(self.layout.schema)
            cursor.queue("SELECT set_config('synchronous_commit', 'off', true)")
            cursor.queue("SELECT set_config('lock_timeout', '1000', true)")
            cursor.execute(shard_activity.STIR, {"number": shard})

        self._persist(attempt, self.threads.called_at(), repeats=False)

    def _write(self, rank: Rank, op: Op[T], shard: int, since: float) -> T:
        if self.has_older_beside:
            older_builds.shut_out(self, self._timeout)
        doubt: list[tuple[str, int, T]] = []
        order, guesses = LockOrder(), Guesses(self._experience)

        def attempt(link: Link) -> T:
            try:
                return self._transact(op, shard, doubt, order, guesses, link)
            except errors.LockNotAvailable as error:
                if order.has_yielded(error):
                    raise _Stale from None
                raise
            except Exception as error:
                if guesses.explain(error, link.cursor):
                    raise _Stale from None
                raise

        # The heartbeat has other shards to see to, and comes again by itself.
        repeats = rank is not Rank.HEARTBEAT or self.layout.count == 1
        try:
            return self._persist(attempt, since, rank, repeats=repeats)
        except DatabaseError as error:
            if not doubt:
                raise
            time.sleep(max(guesses.too_late_at - time.monotonic(), 0))
            raise WriteInDoubt(
                f"The connection was lost during a commit, which may have been stored. {error}"
            ) from None

    def _transact(
        self,
        op: Op[T],
        shard: int,
        doubt: list[tuple[str, int, T]],
        order: LockOrder,
        guesses: Guesses,
        link: Link,
    ) -> T:
        tx, cursor, writer = self._tx(GuessingTx, link, shard), link.cursor, link.writer
        tx.guesses = guesses.begin()
        if doubt:
            lost_writer, number, result = doubt[0]
            # A commit that can be seen may still lack its standby's word. The read-back is a write
            # that comes later in the log, so its own synchronous commit speaks for both.
            cursor.queue(f"SELECT set_config('lock_timeout', '1000', true), {_DURABLY}")
            lost = {"writer": lost_writer, "number": number}
            [(stored,)] = cursor.execute(LAST_COMMIT, lost).fetchall()
            link.require_replicated()
            doubt.clear()
            if stored == number:
                return result
        cursor.queue(_BEGIN)
        cursor.queue(self._settings)
        if shard not in writer.swept:
            writer.swept.add(shard)
            cursor.queue(_SWEEP)
        writer.number += 1
        if shard in self._were_plain:
            tx.start_if_plain(writer.id, writer.number)
        else:
            tx.start(writer.id, writer.number)
            if not tx.encrypts and tx.handlers is None:
                self._were_plain.add(shard)
        tx.keep_to(order)
        result = tx.run(op)
        tx.check_before_commit()
        if tx.is_lent:  # its borrower may have changed the setting
            cursor.queue(f"SELECT {_DURABLY}")
        doubt.append((writer.id, writer.number, result))
        link.is_spent = True  # while in doubt: another write of this writer's would hide the answer
        try:
            cursor.execute("COMMIT")
        except psycopg.Error as error:
            has_answered = cursor.status in (
                pq.TransactionStatus.IDLE,
                pq.TransactionStatus.INERROR,
            )
            if has_answered and not _is_lost(error):
                doubt.clear()
                link.is_spent = False
            raise
        link.require_replicated()
        link.is_spent = False
        return result

    def _deadline(self, since: float) -> float:
        """A call's wait in a queue counts against it only if the server was away meanwhile."""
        now, outage, last_moment = time.monotonic(), self._outage, self._watch.last_moment
        if outage is None or (outage[0] < since and now < last_moment):
            return now + self._timeout
        if now >= min(since + self._timeout, last_moment):
            raise self._unavailable(outage[1])
        return since + self._timeout

    def _unavailable(self, why: object) -> DatabaseUnavailable:
        return DatabaseUnavailable(f"PostgreSQL at {self._location} is not available: {why}")

    def _persist(
        self,
        attempt: Callable[[Link], T],
        since: float,
        rank: Rank = Rank.ORDINARY,
        *,
        repeats: bool = True,
    ) -> T:
        """Without `repeats`, it is tried again only if it had not begun."""
        deadline, watch, pause = self._deadline(since), self._watch, 0.005
        started = time.monotonic()
        answer_by = deadline - self._timeout + watch.tolerance

        def until() -> float:
            return min(answer_by, max(watch.last_moment, started + 1))

        while True:
            try:
                result = self._once(attempt, rank, started, until)
            except _Stale:
                continue
            except _Retry as retry:
                now = time.monotonic()
                if retry.is_outage:
                    self._outage = now, str(retry)
                    deadline = min(deadline, watch.last_moment)
                if now >= deadline or (retry.has_begun and not repeats):
                    raise self._unavailable(retry) from None
            else:
                self._outage = None
                return result
            time.sleep(pause * random.uniform(0.5, 1))
            pause = min(pause * 2, 0.5)

    def _once(
        self, attempt: Callable[[Link], T], rank: Rank, started: float, until: Callable[[], float]
    ) -> T:
        try:
            link = self._pool.take(rank, until)
        except Unreachable as failure:
            if failure.may_pass or self._has_connected:
                raise _Retry(str(failure), is_outage=True, has_begun=False) from None
            raise self._unavailable(failure) from None  # a wrong address should fail at once
        try:
            self._has_connected = True
            link.pulse.judge = Vigil(self._watch, link, rank, until)
            self._pool.adopt(link)
            return attempt(link)
        except (psycopg.Error, exc.DBAPIError, _Demoted) as error:
            cause, why = getattr(error, "orig", error), self._location.scrub(error)
            if was_not_plain(error):
                self._were_plain.clear()
                raise _Stale from None
            if isinstance(cause, Silent):
                raise _Retry(why, is_outage=True) from None
            is_demoted = isinstance(cause, _Demoted) or self._was_refused_as_read_only(link, cause)
            if is_demoted or link.connection.closed or _is_lost(cause):
                link.is_spent = True
                if link.made < started:
                    raise _Stale from None
                raise _Retry(why, is_outage=True, has_begun=not is_demoted) from None
            if isinstance(cause, _TRANSIENT):
                raise _Retry(why, is_outage=False) from None
            raise DatabaseError(f"PostgreSQL refused: {why}") from error
        finally:
            self._pool.give_back(link)

    @staticmethod
    def _was_refused_as_read_only(link: Link, error: BaseException) -> bool:
        """By the server, that is, and not by a transaction that was begun so."""
        return isinstance(error, errors.ReadOnlySqlTransaction) and (
            link.is_read_only or not link.is_told
        )

    def is_dead(self, owner: str) -> bool:
        return False

    def hurry(self, within: float) -> None:
        self._watch.last_moment = time.monotonic() + within

    def close(self) -> None:
        self.threads.shutdown()
        self._pool.close()

    def before_fork(self) -> None:
        """The child leaves these connections alone and makes its own."""

    def after_fork(self, in_child: bool) -> None:
        """Nothing was held."""
