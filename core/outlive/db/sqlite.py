"""SQLite: one writer thread that commits in groups, and readers on connections of their own."""

import contextlib
import queue
import shutil
import sqlite3
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import QueuePool, create_engine, text
from sqlalchemy.dialects import sqlite
from sqlalchemy.exc import DBAPIError, IntegrityError
from sqlalchemy.pool import PoolProxiedConnection

from outlive.db import files, marking, migrations, older_builds, sqlite_scrub, waking
from outlive.db.backend import Backend, Op, check_build
from outlive.db.cipher import Encryption
from outlive.db.layout import Where
from outlive.db.location import SqliteFile
from outlive.db.locks import Locks
from outlive.db.query import SQLITE_CLOCK
from outlive.db.tx import Tx
from outlive.errors import (
    ConfigurationError,
    DatabaseError,
    DatabaseUnavailable,
    UsageError,
    WriteInDoubt,
)

T = TypeVar("T")

_MAX_GROUP = 128
_IDLE_SECONDS = 5
_SCRUB_SECONDS = 5
_META = "SELECT oldest_build, encryption, handlers, large FROM outlive_meta"


class _SqliteTx(Tx):
    dialect = sqlite.dialect(paramstyle="named")

    def _read_clock(self) -> float:
        return time.time()

    def lock(self, key: bytes, *, first: bool = False) -> None:
        """The one writer already excludes all others."""


def _is_set_up(tx: Tx) -> bool:
    # A restored backup has the schema, but may have left WAL mode.
    return migrations.is_current(tx) and tx.scalar(text("PRAGMA journal_mode")) == "wal"


def _check_still_open(cursor: sqlite3.Cursor) -> None:
    if not cursor.connection.in_transaction:
        raise WriteInDoubt("A statement ended the ledger's transaction, which may be stored.")


class _Write(NamedTuple):
    op: Op[Any]
    future: Future[Any]


class _Link(NamedTuple):
    proxied: PoolProxiedConnection
    driver: Any


class Sqlite(Backend):
    def __init__(self, location: SqliteFile, timeout: float, encryption: Encryption) -> None:
        if sqlite3.sqlite_version_info < (3, 35):
            raise ConfigurationError(f"Outlive needs SQLite 3.35, not {sqlite3.sqlite_version}.")
        super().__init__(4, encryption)
        self._path = location.path or Path(tempfile.mkdtemp(prefix="outlive-"), "outlive.db")
        self._discard = weakref.finalize(self, shutil.rmtree, self._path.parent, True)
        if location.path:
            self._discard.detach()
        self._timeout = timeout
        self._engine = create_engine(
            "sqlite://",
            creator=self._connect,
            poolclass=QueuePool,
            max_overflow=-1,
            pool_use_lifo=True,
            pool_reset_on_return=None,
        )
        self._idle: list[_Link] = []  # kept out of the pool, whose bookkeeping outweighs a read
        self._locks: Locks | None = None
        self._ready = False
        self._turn = threading.RLock()
        self._queue: queue.SimpleQueue[_Write | None] = queue.SimpleQueue()
        self._writer: threading.Thread | None = None
        self._guard = threading.RLock()  # the condition's own, and quicker to take directly
        self._state = threading.Condition(self._guard)
        self._users: list[int] = []  # a thread's id for each connection that is in use
        self._forking = False

    def _connect(self) -> sqlite3.Connection:
        files.create(self._path)
        connection = sqlite3.connect(
            self._path,
            timeout=self._timeout,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=512,
        )
        # NORMAL survives a killed process, but loses commits when the power goes.
        connection.execute("PRAGMA synchronous=FULL")
        connection.execute("PRAGMA fullfsync=ON")
        # For a transactional effect's tables. Within its transaction this would do nothing.
        connection.execute("PRAGMA foreign_keys=ON")
        # Otherwise what was deleted or overwritten stays in the file. Builds differ in the default.
        connection.execute("PRAGMA secure_delete=ON")
        connection.create_function(SQLITE_CLOCK, 0, time.time)
        return connection

    def _connected(self, work: Callable[..., T], *args: Any) -> T:
        """Call `work` with a connection, a cursor and `args`, and roll back what it leaves."""
        me = threading.get_ident()
        with self._guard:
            while self._forking and me not in self._users:
                self._state.wait()
            self._users.append(me)
            link = self._idle.pop() if self._idle else None
        try:
            if link is None:
                proxied = self._engine.raw_connection()
                link = _Link(proxied, proxied.driver_connection)
            proxied, driver = link
            try:
                if driver.in_transaction:  # its last user was interrupted while returning it
                    driver.rollback()
                return work(proxied, driver.cursor(), *args)
            finally:
                if driver.in_transaction:
                    driver.rollback()
                self._idle.append(link)
        except (sqlite3.Error, DBAPIError) as error:
            raise self._explain(error) from error
        finally:
            with self._guard:
                self._users.remove(me)
                if self._forking:
                    self._state.notify_all()

    def _explain(self, error: Exception) -> Exception:
        cause = getattr(error, "orig", error)
        code = getattr(cause, "sqlite_errorcode", 0)
        if code == sqlite3.SQLITE_CONSTRAINT_FOREIGNKEY:
            # The ledger has none: a transactional effect has broken a deferred one.
            return IntegrityError("COMMIT", None, cause)
        code &= 0xFF
        if code in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CANTOPEN) and not self._ready:
            return ConfigurationError(f"{self._path} cannot be opened as a ledger: {cause}.")
        if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
            return DatabaseUnavailable(f"{self._path}: {cause}. Clear that, then try again.")
        return DatabaseError(f"{self._path}: {cause}.")

    def _file_locks(self) -> Locks:
        with self._guard:
            if self._locks is None:
                try:
                    self._locks = Locks(self._path, self.owner, self._timeout)
                except OSError as error:
                    raise ConfigurationError(
                        f"Cannot write beside {self._path}: {error.strerror}."
                    ) from error
            return self._locks

    def _open(self) -> None:
        with self._turn:
            if not self._ready:
                if not self._connected(self._snapshot, _is_set_up, False):
                    self.migrate(migrations.upgrade)
                if self.encryption.wanted and not self._connected(
                    self._snapshot, marking.keys_in_use, True
                ):
                    marking.turn_on(self, self._timeout)
                self.has_older_beside = self._connected(
                    self._snapshot, older_builds.may_write, True
                )
                self._ready = True

    def migrate(self, op: Op[T], shard: int = 0) -> T:
        def work(link: PoolProxiedConnection, cursor: sqlite3.Cursor) -> T:
            self._enter_wal(cursor)
            cursor.execute("BEGIN IMMEDIATE")
            result = _SqliteTx(self._engine, link, cursor).run(op)
            cursor.execute("COMMIT")
            return result

        with self._turn, self._file_locks():
            return self._connected(work)

    def _enter_wal(self, cursor: sqlite3.Cursor) -> None:
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                cursor.execute("PRAGMA journal_mode=WAL").fetchall()
                return
            except sqlite3.OperationalError as error:
                # This pragma ignores the busy timeout.
                busy = error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY
                if not busy or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def read(self, op: Op[T], single: bool, where: Where = 0) -> T:
        if not self._ready:
            self._open()
        result: T = self._connected(self._snapshot, op, single)
        return result

    def _snapshot(
        self, link: PoolProxiedConnection, cursor: sqlite3.Cursor, op: Op[T], single: bool
    ) -> T:
        if not single:
            cursor.execute("BEGIN")
        return op(_SqliteTx(self._engine, link, cursor, None, self.encryption))

    def write(self, op: Op[T], where: Where = 0) -> T:
        return self.submit(op).result()

    write_urgently = write

    def submit(self, op: Op[T], where: Where = 0) -> Future[T]:
        if threading.current_thread() is self._writer:
            raise UsageError("Inside a transactional effect, write through its connection only.")
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()  # a queued write cannot be taken back
        with self._guard:
            if self._writer is None:
                writer = threading.Thread(target=self._serve, name="outlive-writer", daemon=True)
                writer.start()
                self._writer = writer
            self._queue.put(_Write(op, future))
        return future

    def _serve(self) -> None:
        while True:
            group: list[_Write] = []
            try:
                write = self._queue.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                write = None
            while write is not None:
                group.append(write)
                is_all = len(group) == _MAX_GROUP or self._queue.empty()
                write = None if is_all else self._queue.get_nowait()
            if group:
                self._settle(group)
                continue
            with self._state:
                if self._queue.empty():
                    self._writer = None
                    return

    def _settle(self, group: list[_Write]) -> None:
        try:
            if not self._ready:
                self._open()
            if self.has_older_beside:
                older_builds.shut_out(self, self._timeout)
            with self._turn, self._file_locks():
                outcomes = self._commit_apart_on_failure(group)
        except BaseException as error:
            outcomes = [(None, error)] * len(group)
        with waking.together():
            for write, (result, failure) in zip(group, outcomes, strict=True):
                if failure is None:
                    write.future.set_result(result)
                else:
                    write.future.set_exception(failure)

    def _commit_apart_on_failure(
        self, group: list[_Write]
    ) -> list[tuple[Any, BaseException | None]]:
        """A failure that takes the transaction with it, like a full disk, is one write's own."""
        try:
            return self._connected(self._commit, group)
        except BaseException as error:
            code = getattr(error.__cause__, "sqlite_errorcode", 0) & 0xFF
            if len(group) == 1 or code == sqlite3.SQLITE_BUSY or isinstance(error, WriteInDoubt):
                return [(None, error)] * len(group)
        return [self._commit_apart_on_failure([write])[0] for write in group]

    def _commit(
        self, link: PoolProxiedConnection, cursor: sqlite3.Cursor, group: list[_Write]
    ) -> list[tuple[Any, BaseException | None]]:
        cursor.execute("BEGIN IMMEDIATE")
        [(oldest_build, keys_in_use, handlers, large)] = cursor.execute(_META).fetchall()
        check_build(oldest_build)
        cipher = self.encryption.writer(keys_in_use)
        outcomes: list[tuple[Any, BaseException | None]] = []
        for write in group:
            tx = _SqliteTx(self._engine, link, cursor, None, self.encryption, cipher)
            tx.handlers, tx.large_record = handlers, large
            if len(group) == 1:
                outcomes.append((tx.run(write.op), None))
                _check_still_open(cursor)
                break
            cursor.execute("SAVEPOINT one_write")
            try:
                outcomes.append((tx.run(write.op), None))
            except (sqlite3.Error, DBAPIError):
                raise
            except BaseException as error:
                _check_still_open(cursor)
                cursor.execute("ROLLBACK TO one_write")
                outcomes.append((None, error))
            _check_still_open(cursor)
            cursor.execute("RELEASE one_write")
        cursor.execute("COMMIT")
        return outcomes

    def scrub(self, rebuild: bool) -> bool:
        self._alone(lambda connection: sqlite_scrub.rebuild(connection, asked=rebuild))
        deadline = time.monotonic() + min(self._timeout, _SCRUB_SECONDS)
        while not (emptied := self._alone(sqlite_scrub.empty_log)) and time.monotonic() < deadline:
            time.sleep(0.05)
        return emptied

    def _alone(self, chore: Callable[[sqlite3.Connection], T]) -> T:
        """In the turn to write, since no checkpoint may overlap a commit.

        It gets a new connection: a result that someone left half read would fail a VACUUM.
        """

        def work(*_: object) -> T:
            with contextlib.closing(self._connect()) as connection:
                return chore(connection)

        with self._turn, self._file_locks():
            return self._connected(work)

    def is_dead(self, owner: str) -> bool:
        return owner != self.owner and self._file_locks().is_dead(owner)

    def close(self) -> None:
        self.threads.shutdown()
        while (writer := self._writer) is not None:
            self._queue.put(None)
            writer.join(0.05)
        with self._turn:  # a write that came too late for the loop above may hold the locks
            self._disconnect()
            locks, self._locks = self._locks, None
            if locks is not None:
                locks.close()
            self._discard()

    def _disconnect(self) -> None:
        with self._state:
            while self._idle:
                self._idle.pop().proxied.close()
        self._engine.dispose()

    def before_fork(self) -> None:
        # A child that inherits an open connection believes that it holds the parent's file locks.
        # The parent could then delete the log under it, so no connection is open during a fork.
        self._state.acquire()
        self._forking = True
        self._state.wait_for(lambda: set(self._users) <= {threading.get_ident()}, self._timeout)
        self._disconnect()

    def after_fork(self, in_child: bool) -> None:
        if not in_child:
            self._forking = False
            self._state.notify_all()
            self._state.release()
            return
        self._discard.detach()
        if self._locks is not None:
            self._locks.close(inherited=True)
