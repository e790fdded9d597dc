"""A database as one process holds it: opened on first use, and anew after a fork."""

import contextlib
import functools
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from outlive.base.extras import MissingExtra, install_command
from outlive.db import waking
from outlive.db.backend import Backend, Op
from outlive.db.cipher import Encryption
from outlive.db.large.parts import Handling
from outlive.db.large.record import Blobs
from outlive.db.layout import Where
from outlive.db.location import Location, PostgresServer, SqliteFile
from outlive.db.tx import Tx

T = TypeVar("T")


class Database:
    # Its declarations stay its own while it is `replaced_by` another.
    __slots__ = ("__dict__", "__weakref__", "_declared", "pending")

    def __init__(
        self,
        location: Location,
        *,
        lease: float,
        timeout: float,
        encryption: Encryption | None = None,
        blobs: object = None,
    ) -> None:
        self.blobs = Blobs(blobs, timeout)
        self.encryption = encryption or Encryption()
        self.location = location
        self.lease = lease
        self.timeout = timeout
        self._make = _backend_for(location, lease, timeout, self.encryption)
        self._backend: Backend | None = None
        self.pending: list[Op[None]] = []
        """What a declaration has to store, and leaves to the next write. Each may be repeated."""
        self._declared: list[Op[None]] = []
        with _lock:
            _databases.add(self)

    def declare(self, op: Op[None]) -> None:
        self._declared.append(op)
        self.pending.append(op)

    @property
    def backend(self) -> Backend:
        backend = self._backend
        if backend is None:
            with _lock:
                backend = self._backend = self._backend or self._make()
                _backends.add(backend)
        return backend

    @property
    def is_sharded(self) -> bool:
        """As far as is known without connecting."""
        asked = isinstance(self.location, PostgresServer) and self.location.shards
        return (asked or (self._backend.layout.count if self._backend else 1)) > 1

    def by_shard(self, items: Iterable[T], where: Callable[[T], Where]) -> list[list[T]]:
        """In groups that can share a transaction. It connects to nothing."""
        backend, groups = self.backend, defaultdict[Where, list[T]](list)
        shard_of = backend.layout.shard_of if backend.is_laid_out else lambda place: place
        for item in items:
            groups[shard_of(where(item))].append(item)
        return list(groups.values())

    def is_same(self, other: "Database") -> bool:
        if self is other:
            return True
        mine, theirs = self.location, other.location
        if isinstance(mine, PostgresServer) and isinstance(theirs, PostgresServer):
            if (mine.stated or mine.url) != (theirs.stated or theirs.url):
                return False
            if mine.implied_schema == theirs.implied_schema:
                return mine.schema == theirs.schema
            return self.backend.own_schema() == other.backend.own_schema()
        return mine == theirs != SqliteFile(None)

    def _start(self, submit: Callable[[Backend], Future[T]]) -> Future[T]:
        while True:
            backend = self.backend
            try:
                return submit(backend)
            except RuntimeError:
                if backend is self._backend:  # otherwise `close` has just stopped its threads
                    raise

    @contextlib.contextmanager
    def replaced_by(self, other: "Database") -> Iterator[None]:
        """For a while, everything that holds this database reaches `other` instead."""
        own, self.__dict__ = self.__dict__, other.__dict__
        pending, self.pending, before = self.pending, list(self._declared), len(self._declared)
        try:
            yield
        finally:
            self.__dict__, self.pending = own, pending + self._declared[before:]

    def close(self) -> None:
        """Finish pending writes and disconnect. A later operation connects again."""
        with _lock:
            backend, self._backend = self._backend, None
        if backend is not None:
            backend.close()


def _backend_for(
    location: Location, lease: float, timeout: float, encryption: Encryption
) -> Callable[[], Backend]:
    if isinstance(location, SqliteFile):
        from outlive.db.sqlite import Sqlite

        return lambda: Sqlite(location, timeout, encryption)
    try:
        from outlive.db.postgres import Postgres
    except ImportError as error:
        raise MissingExtra(
            f"PostgreSQL needs the psycopg driver ({error}), from Outlive's `postgres` extra. "
            f"Install it: {install_command('postgres')}"
        ) from None
    return lambda: Postgres(location, timeout, lease, encryption)


@dataclass(slots=True)
class Read:
    database: Database
    op: Op[Any]
    single: bool
    where: Where
    brought: dict[Hashable, Any] = field(default_factory=dict)
    large: Handling | None = None

    def run(self) -> Any:
        return self.database.backend.read(self._apply, self.single, self.where)

    async def arun(self) -> Any:
        def submit(backend: Backend) -> Future[Any]:
            return backend.threads.submit(backend.read, self._apply, self.single, self.where)

        return await waking.result(self.database._start(submit), outlast_cancellation=False)

    def _apply(self, tx: Tx) -> Any:
        tx.brought = self.brought
        return self.large.run(tx, self.op) if self.large else self.op(tx)


@dataclass(slots=True)
class Write:
    database: Database
    op: Op[Any]
    where: Where
    pending: tuple[Op[None], ...] = ()
    """Those of the database's that are stored once this has been committed."""
    brought: dict[Hashable, Any] = field(default_factory=dict)
    large: Handling | None = None
    waits: bool = True
    """For an object store that is down."""

    def run(self) -> Any:
        return self._announce(*self.database.backend.write(self._apply, self.where))

    async def arun(self) -> Any:
        pending = self.database._start(lambda to: to.submit(self._apply, self.where))
        # A cancellation waits for the write's end, so that no later write overtakes it.
        return self._announce(*await waking.result(pending, outlast_cancellation=True))

    def _apply(self, tx: Tx) -> tuple[Any, list[Callable[[], None]]]:
        tx.brought = self.brought
        for op in self.pending:
            op(tx)
            tx.once_committed.append(functools.partial(self._stored, op))
        return self.large.run(tx, self.op) if self.large else self.op(tx), tx.once_committed

    def _stored(self, op: Op[None]) -> None:
        with contextlib.suppress(ValueError):
            self.database.pending.remove(op)

    @staticmethod
    def _announce(result: Any, callbacks: list[Callable[[], None]]) -> Any:
        for callback in callbacks:
            callback()
        return result


_lock = threading.RLock()
_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_backends: weakref.WeakSet[Backend] = weakref.WeakSet()  # also those that are still closing
_forking: list[Backend] = []
_inherited: list[Backend] = []  # kept, so that no finalizer touches what the parent still uses


def all_databases() -> list[Database]:
    with _lock:
        return list(_databases)


def _before_fork() -> None:
    _lock.acquire()
    _forking[:] = _backends
    for backend in _forking:
        backend.before_fork()


def _after_fork(in_child: bool) -> None:
    for backend in _forking:
        backend.after_fork(in_child)
    if in_child:
        _inherited.extend(_forking)
        _backends.clear()
        for database in _databases:
            database._backend = None
    _forking.clear()
    # An RLock knows its owner by thread id, which the forking thread keeps in the child.
    _lock.release()


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _after_fork(False),
    after_in_child=lambda: _after_fork(True),
)
