"""PostgreSQL: pooled connections that ride out a restart and never leave a commit in doubt.

Nothing outlives a transaction (no session settings, locks or LISTEN), so a pooler in transaction
mode can sit in between.
"""

import functools
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import psycopg
from psycopg import errors, pq
from sqlalchemy import Engine, NullPool, create_engine, exc
from sqlalchemy.pool import PoolProxiedConnection

from outlive.base.names import digest, new_id
from outlive.db import marking, setup, stirring
from outlive.db.backend import Backend, Op
from outlive.db.cipher import Encryption
from outlive.db.layout import Layout, Where, quoted
from outlive.db.location import PostgresServer
from outlive.db.lock_order import LockOrder
from outlive.db.pipeline import Pipeline
from outlive.db.postgres_tx import LAST_COMMIT, PostgresTx, was_not_plain
from outlive.db.query import IN_SCHEMA, POSTGRES_CLOCK
from outlive.errors import ConfigurationError, DatabaseError, DatabaseUnavailable, WriteInDoubt

T = TypeVar("T")

_POOL = 8
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
_SWEEP = (
    f"DELETE FROM {IN_SCHEMA}outlive_commits WHERE writer IN (SELECT writer FROM "
    f"{IN_SCHEMA}outlive_commits WHERE at < {POSTGRES_CLOCK} - 86400 FOR UPDATE SKIP LOCKED)"
)
_TRANSIENT = (
    errors.DeadlockDetected,
    errors.SerializationFailure,
    errors.LockNotAvailable,
    errors.DiskFull,
)
_NETWORK_DEFAULTS = {
    "connect_timeout": 10,
    "keepalives_idle": 15,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
}


def _milliseconds(seconds: float) -> int:
    return min(max(int(seconds * 1000), 1000), 2**31 - 1)


class _Retry(Exception):
    """The operation had no effect, and may well work next time."""


class _Stale(Exception):
    """What was known before the operation no longer holds: a connection, or how to write."""


class Postgres(Backend):
    def __init__(
        self, location: PostgresServer, timeout: float, lease: float, encryption: Encryption
    ) -> None:
        super().__init__(_POOL, encryption)
        self._location = location
        self._timeout = timeout
        options = {k: v for k, v in _NETWORK_DEFAULTS.items() if k not in location.url.query}
        try:
            self._source = location.engine or create_engine(
                location.url, poolclass=NullPool, connect_args=options
            )
        except exc.ArgumentError as error:
            raise ConfigurationError(f"{location}: {location.scrub(error)}") from None
        self._engine = self._pool(_POOL)
        self._urgent = self._pool(1)
        # The first keeps an owner that is frozen in a transaction from holding its run's row.
        self._settings = (
            f"SELECT set_config('idle_in_transaction_session_timeout', '{_milliseconds(lease)}', "
            f"true), set_config('lock_timeout', '{_milliseconds(timeout + lease)}', true)"
        )
        self._force_sync = False
        self._were_plain: set[int] = set()  # the shards that were so at their last write
        self.layout, self.is_laid_out = Layout(location.schema), False
        self._stirring = stirring.Stirring(self._stir)
        self._ready = False
        self._opening = threading.Lock()

    def _pool(self, size: int) -> Engine:
        return create_engine(
            "postgresql+psycopg://",
            creator=self._connect,
            isolation_level="AUTOCOMMIT",
            pool_size=size,
            max_overflow=size,
            pool_timeout=self._timeout,
            pool_use_lifo=True,
            pool_reset_on_return=None,
            use_native_hstore=False,
        )

    def _connect(self) -> psycopg.Connection[Any]:
        # A copy of the pool connects as the user's engine does, and takes nothing that it holds.
        link = self._source.pool.recreate().connect()
        connection: Any = link.driver_connection
        link.detach()
        connection.rollback()
        connection.autocommit = True
        connection.row_factory = psycopg.rows.tuple_row
        connection.cursor_factory = psycopg.Cursor
        return connection  # type: ignore[no-any-return]

    def _pipeline(self, connection: psycopg.Connection[Any]) -> Pipeline:
        [(pid, sync)] = connection.execute(
            "SELECT pg_backend_pid(), current_setting('synchronous_commit')", prepare=False
        )
        self._force_sync |= sync == "off"
        # A pooler greets its clients with a made-up process id, and mixes up prepared statements.
        prepare = pid == connection.info.backend_pid and connection.prepare_threshold is not None
        # Otherwise psycopg would deallocate the pipeline's statements with its own, at a rollback.
        connection.prepare_threshold = None
        return Pipeline(connection, prepare=prepare)

    def _open(self) -> None:
        with self._opening:
            if self._ready:
                return
            wanted = self._location.shards
            # No patience yet: a wrong address should fail at once.
            ready = self._snapshot(lambda tx: setup.if_ready(tx, wanted), False, 0)
            if (layout := self._persist(self._engine, ready, 0)) is None:
                setup.bring_up(self, wanted)
            else:
                self.layout = layout
            marked = self._snapshot(marking.keys_in_use, True, 0)
            if self.encryption.wanted and not self._persist(self._engine, marked, 0):
                marking.turn_on(self, self._timeout)
            self._ready = self.is_laid_out = True

    def _shard(self, where: Where) -> int:
        if not self._ready:
            self._open()
        return self.layout.shard_of(where)

    def migrate(self, op: Op[T], shard: int = 0) -> T:
        def attempt(link: PoolProxiedConnection, cursor: Any) -> T:
            tx = PostgresTx(self._engine, link, cursor).place(self, shard)
            cursor.queue(_BEGIN)
            cursor.queue("SET LOCAL idle_in_transaction_session_timeout = 60000")
            if tx.schema is not None:  # a revision names no schema
                path = {"path": quoted(tx.schema)}
                cursor.queue("SELECT set_config('search_path', %(path)s, true)", path)
            tx.lock(digest("migrations"))
            cursor.flush()
            result = tx.run(op)
            tx.check_before_commit()
            cursor.execute("COMMIT")
            return result

        return self._persist(self._engine, attempt, 0)

    def read(self, op: Op[T], single: bool, where: Where = 0) -> T:
        attempt = self._snapshot(op, single, self._shard(where))
        return self._persist(self._engine, attempt, self._timeout)

    def _snapshot(
        self, op: Op[T], single: bool, shard: int
    ) -> Callable[[PoolProxiedConnection, Any], T]:
        def attempt(link: PoolProxiedConnection, cursor: Any) -> T:
            tx = PostgresTx(self._engine, link, cursor, None, self.encryption).place(self, shard)
            if not single:
                cursor.queue("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            result = op(tx)
            if not single:
                cursor.queue("COMMIT")
            cursor.flush()
            return result

        return attempt

    def write(self, op: Op[T], where: Where = 0) -> T:
        shard = self._shard(where)
        if self.layout.count == 1:
            return self._write(self._engine, op, shard)
        with self._stirring.writing(shard):
            return self._write(self._engine, op, shard)

    def write_urgently(self, op: Op[T], where: Where = 0) -> T:
        return self._write(self._urgent, op, self._shard(where))

    def submit(self, op: Op[T], where: Where = 0) -> Future[T]:
        return self.threads.submit(self.write, op, where)

    def _stir(self, shard: int) -> None:
        def attempt(link: PoolProxiedConnection, cursor: Any) -> None:
            cursor.use_schema(self.layout.schema)
            cursor.queue("SELECT set_config('synchronous_commit', 'off', true)")
            cursor.queue("SELECT set_config('lock_timeout', '1000', true)")
            cursor.execute(stirring.STIR, {"number": shard})

        self._persist(self._engine, attempt, 0)

    def _write(self, engine: Engine, op: Op[T], shard: int) -> T:
        doubt: list[tuple[str, int, T]] = []
        try:
            attempt = functools.partial(self._transact, engine, op, shard, doubt, LockOrder())
            return self._persist(engine, attempt, self._timeout)
        except DatabaseError as error:
            if not doubt:
                raise
            raise WriteInDoubt(
                f"The connection was lost during a commit, which may have been stored. {error}"
            ) from None

    def _transact(
        self,
        engine: Engine,
        op: Op[T],
        shard: int,
        doubt: list[tuple[str, int, T]],
        order: LockOrder,
        link: PoolProxiedConnection,
        cursor: Pipeline,
    ) -> T:
        tx = PostgresTx(engine, link, cursor, None, self.encryption).place(self, shard)
        if doubt:
            writer, number, result = doubt[0]
            [(stored,)] = cursor.execute(LAST_COMMIT, {"writer": writer}).fetchall()
            doubt.clear()
            if stored == number:
                return result
        cursor.queue(_BEGIN)
        cursor.queue(self._settings)
        if self._force_sync:
            cursor.queue("SET LOCAL synchronous_commit = on")
        if "writer" not in link.info:
            link.info.update(writer=new_id(), number=0, swept=set())
        if shard not in link.info["swept"]:
            link.info["swept"].add(shard)
            cursor.queue(_SWEEP)
        link.info["number"] += 1
        writer, number = link.info["writer"], link.info["number"]
        if shard in self._were_plain:
            tx.start_if_plain(writer, number)
        else:
            tx.start(writer, number)
            if not tx.encrypts and tx.handlers is None:
                self._were_plain.add(shard)
        tx.keep_to(order)
        result = tx.run(op)
        tx.check_before_commit()
        doubt.append((writer, number, result))
        try:
            cursor.execute("COMMIT")
        except psycopg.Error:
            if cursor.status in (pq.TransactionStatus.IDLE, pq.TransactionStatus.INERROR):
                doubt.clear()  # the server has answered, with a refusal
            raise
        return result

    def _persist(
        self, engine: Engine, attempt: Callable[[PoolProxiedConnection, Any], T], patience: float
    ) -> T:
        started = time.monotonic()
        pause = 0.005
        while True:
            try:
                return self._once(engine, attempt, started)
            except _Stale:
                continue
            except _Retry as retry:
                if time.monotonic() >= started + patience:
                    raise DatabaseUnavailable(
                        f"PostgreSQL at {self._location} is not available: {retry}"
                    ) from None
            time.sleep(pause * random.uniform(0.5, 1))
            pause = min(pause * 2, 0.5)

    def _once(
        self, engine: Engine, attempt: Callable[[PoolProxiedConnection, Any], T], started: float
    ) -> T:
        try:
            link = engine.raw_connection()
        except (psycopg.Error, exc.DBAPIError, exc.TimeoutError) as error:
            raise _Retry(self._location.scrub(error)) from None
        connection: Any = link.driver_connection
        since = link.info.setdefault("since", time.monotonic())
        try:
            if connection.pgconn.transaction_status != pq.TransactionStatus.IDLE:
                connection.rollback()  # its last user was interrupted while returning it
            if "pipeline" not in link.info:
                link.info["pipeline"] = self._pipeline(connection)
            link.info["pipeline"].discard()
            return attempt(link, link.info["pipeline"])
        except (psycopg.Error, exc.DBAPIError) as error:
            if was_not_plain(error):
                self._were_plain.clear()
                raise _Stale from None
            if connection.closed and since < started:
                raise _Stale from None
            if connection.closed or isinstance(getattr(error, "orig", error), _TRANSIENT):
                raise _Retry(self._location.scrub(error)) from None
            raise DatabaseError(f"PostgreSQL refused: {self._location.scrub(error)}") from error
        finally:
            self._release(link, connection)

    @staticmethod
    def _release(link: PoolProxiedConnection, connection: psycopg.Connection[Any]) -> None:
        if connection.pgconn.transaction_status != pq.TransactionStatus.IDLE:
            try:
                connection.rollback()
            except psycopg.Error:
                if link.is_valid:
                    link.invalidate()
                return
        pipeline = link.info.get("pipeline")
        if pipeline is not None:
            pipeline.discard()
        if pipeline is not None and pipeline.is_worn:
            link.invalidate()
        else:
            link.close()

    def is_dead(self, owner: str) -> bool:
        return False

    def close(self) -> None:
        self.threads.shutdown()
        self._engine.dispose()
        self._urgent.dispose()

    def before_fork(self) -> None:
        """The child leaves these connections alone and makes its own."""

    def after_fork(self, in_child: bool) -> None:
        """Nothing was held."""
