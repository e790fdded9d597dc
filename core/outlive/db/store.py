"""One tenant's view of a database, through which every record is read and written."""

import asyncio
import contextlib
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from outlive import values
from outlive.base.flow import Flow, uninterrupted
from outlive.db import envelope, shard_declarations
from outlive.db.backend import Op
from outlive.db.database import Database, Read, Write
from outlive.db.large import transfers
from outlive.db.large.cargo import Lacking
from outlive.db.large.parts import Handling
from outlive.db.layout import Layout, Where
from outlive.db.tx import Detour, Tx
from outlive.errors import DatabaseError, LeaseLost, OutliveError

T = TypeVar("T")


class Fence(Protocol):
    """The claim on a run that the current task works under."""

    @property
    def store(self) -> "Store": ...

    def check(self, tx: Tx) -> None:
        """Lock the run's row, and fail the transaction with `LeaseLost` unless the claim holds."""

    def lose(self, error: OutliveError) -> None:
        """End the attempt. A framework may swallow the error, but cannot undo this."""


current_fence: ContextVar[Fence | None] = ContextVar("outlive_fence", default=None)


def current_run_key() -> bytes | None:
    """Of the run that the calling code belongs to, for the layers that know no attempt."""
    return getattr(current_fence.get(), "key", None)


@dataclass(frozen=True)
class Store:
    database: Database
    own_tenant: str | None = None
    """None on a ledger that was not scoped: it follows the current run."""
    pinned: Where | None = field(default=None, kw_only=True)
    """The shard that it reads and writes, if that is not its tenant's."""

    @property
    def tenant(self) -> str:
        """Read it before `read` or `write`: operations run on other threads."""
        if self.own_tenant is not None:
            return self.own_tenant
        fence = self._fence()
        return "default" if fence is None else fence.store.tenant

    @property
    def sees_all_tenants(self) -> bool:
        return self.own_tenant is None and self._fence() is None

    def _fence(self) -> Fence | None:
        fence = current_fence.get()
        return fence if fence and fence.store.database.is_same(self.database) else None

    @property
    def where(self) -> Where:
        return self.tenant if self.pinned is None else self.pinned

    def shards(self) -> Flow[list["Store"]]:
        """For work across tenants: a store for each shard that holds any which this one sees."""
        if self.own_tenant is not None:
            return [self]
        count = (yield from self.layout()).count
        return [Store(self.database, pinned=number) for number in range(count)]

    def layout(self) -> Flow[Layout]:
        while not (backend := self.database.backend).is_laid_out:
            yield Read(self.database, lambda _: None, True, 0)
        return backend.layout

    def can_join(self, run: "Store") -> bool:
        """Whether one transaction can write for this store and for that of a run in hand.

        In a sharded ledger another tenant's never can, lest a program work by the luck of a hash.
        """
        is_here = run.database.is_same(self.database)
        return is_here and (not run.database.is_sharded or self.where == run.where)

    def read(self, op: Op[T], *, single: bool = False) -> Flow[T]:
        """Run `op` on one snapshot. Pass `single` if it has only one statement."""
        return _perform(Read(self.database, op, single, self.where), self._fence())

    def reread(self, op: Op[T]) -> Flow[T]:
        """For what a run may have had before. An outage ends its attempt, in whichever ledger."""
        return _guarded(self.read(op), current_fence.get())

    def write(self, op: Op[T], *, fenced: bool = True) -> Flow[T]:
        """Run `op` in a transaction. Inside a run, it commits only while this process owns it."""
        if not fenced or (fence := self._fence()) is None:
            return self._write(op, self.where, None)
        if not self.can_join(fence.store):
            return self._write_apart(op, self.where, fence)

        def checked(tx: Tx) -> T:
            fence.check(tx)
            return op(tx)

        return self.write_for(fence, checked)

    def write_at_once(self, op: Op[T]) -> Flow[T]:
        """An unfenced write that does not wait for an object store that is down.

        Its large values then stay in the database, and one that it reads raises `StoreUnavailable`.
        """
        return self._write(op, self.where, None, waits=False)

    def write_for(self, fence: Fence, op: Op[T]) -> Flow[T]:
        """Like `write`, for an `op` that checks the claim itself."""
        return self._write(op, self.where, fence)

    def _write_apart(self, op: Op[T], where: Where, fence: Fence) -> Flow[T]:
        yield from fence.store.write_for(fence, fence.check)
        return (yield from self._write(op, where, fence))

    def _write(
        self, op: Op[T], where: Where, fence: Fence | None, *, waits: bool = True
    ) -> Flow[T]:
        step = Write(self.database, op, where, tuple(self.database.pending), waits=waits)
        return _guarded(self._declaring(step), fence) if step.pending else _perform(step, fence)

    def _declaring(self, step: Write) -> Flow[Any]:
        if (count := (yield from self.layout()).count) > 1:
            yield from shard_declarations.spread(self.database, step.pending, count)
        return (yield from _perform(step, None))

    def seal(self, data: bytes, what: str, *, tight: bool = False) -> bytes:
        """Put bytes in the envelope. `what` names their place in an error.

        All that a run stores is `tight`: it keeps a text several times, and beside its commits the
        time is small. A store on its own has to be as quick to read as a stock one. And nothing is
        that may be encrypted, since a short value's compressed length says much about it.
        """
        tight = (tight or current_fence.get() is not None) and self.database.encryption.ring is None
        return envelope.seal(data, what, tight=tight)

    def unseal(self, stored: bytes) -> bytes:
        return envelope.unseal(stored)

    def pack(self, value: object, what: str, *, tight: bool = False) -> bytes:
        """Encode a Python value and seal it."""
        return self.seal(values.dumps(value, what), what, tight=tight)

    def unpack(self, stored: bytes | None, *, strict: bool = True) -> Any:
        return None if stored is None else values.loads(self.unseal(stored), strict=strict)


def _perform(step: Read | Write, fence: Fence | None) -> Flow[Any]:
    database, writes = step.database, isinstance(step, Write)
    tenant = step.where if isinstance(step.where, str) else None
    large = step.large = Handling(database.blobs, database.encryption, tenant, writes)
    try:
        try:
            return (yield from _tries(step, large))
        except Lacking:
            rest = _to_the_end(step, large)
        except asyncio.CancelledError:
            # A cancellation waits for a write's end, however many tries that takes.
            if writes and large.lacked:
                with contextlib.suppress(Exception):
                    yield from uninterrupted(_to_the_end(step, large))
            raise
        return (yield from uninterrupted(rest) if writes else rest)
    except (DatabaseError, LeaseLost) as error:
        if fence is not None:
            fence.lose(error)
        raise


def _tries(step: Read | Write, large: Handling) -> Flow[Any]:
    while True:
        try:
            result = yield step
        except Detour as detour:
            step.brought[detour.key] = yield from detour.fetch()
            continue
        except Exception as error:
            if large.writes and large.cargo and not isinstance(error, DatabaseError):
                yield from transfers.tidy(step.database, step.where, large.cargo, committed=False)
            raise
        if large.writes and large.cargo:
            yield from transfers.tidy(step.database, step.where, large.cargo, committed=True)
        return result


def _to_the_end(step: Read | Write, large: Handling) -> Flow[Any]:
    assert large.cargo is not None
    waits = isinstance(step, Read) or step.waits
    while True:
        yield from transfers.bring(step.database, step.where, large.cargo, waits=waits)
        with contextlib.suppress(Lacking):
            return (yield from _tries(step, large))


def _guarded(flow: Flow[T], fence: Fence | None) -> Flow[T]:
    try:
        return (yield from flow)
    except (DatabaseError, LeaseLost) as error:
        if fence is not None:
            fence.lose(error)
        raise
