"""One tenant's view of a database, through which every record is read and written."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from outlive import values
from outlive.base.flow import Blocking, Flow
from outlive.db import envelope
from outlive.db.backend import Op
from outlive.db.database import Database, Read, Write
from outlive.db.tx import Tx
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


@dataclass(frozen=True)
class Store:
    database: Database
    own_tenant: str | None = None
    """None on a ledger that was not scoped: it follows the current run."""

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

    def read(self, op: Op[T], *, single: bool = False) -> Flow[T]:
        """Run `op` on one snapshot. Pass `single` if it has only one statement."""
        return _perform(Read(self.database, op, single), self._fence())

    def write(self, op: Op[T], *, fenced: bool = True) -> Flow[T]:
        """Run `op` in a transaction. Inside a run, it commits only while this process owns it."""
        return self.write_after(None, op) if fenced else _perform(Write(self.database, op), None)

    def write_after(self, locks: Op[Any] | None, op: Op[T]) -> Flow[T]:
        """Like `write`. `locks` takes those that come before the run's own, as its children's."""
        if (fence := self._fence()) is None:
            return _perform(Write(self.database, op), None)

        def checked(tx: Tx) -> T:
            if locks is not None:
                locks(tx)
            fence.check(tx)
            return op(tx)

        return self.write_for(fence, checked)

    def write_for(self, fence: Fence, op: Op[T]) -> Flow[T]:
        """Like `write`, for an `op` that checks the claim itself."""
        return _perform(Write(self.database, op), fence)

    def seal(self, data: bytes, what: str) -> bytes:
        """Put bytes in the envelope. `what` names their place in an error."""
        return envelope.seal(data, what)

    def unseal(self, stored: bytes) -> bytes:
        return envelope.unseal(stored)

    def pack(self, value: object, what: str) -> bytes:
        """Encode a Python value and seal it."""
        return self.seal(values.dumps(value, what), what)

    def unpack(self, stored: bytes | None, *, strict: bool = True) -> Any:
        return None if stored is None else values.loads(self.unseal(stored), strict=strict)


def _perform(step: Blocking, fence: Fence | None) -> Flow[Any]:
    try:
        return (yield step)
    except (DatabaseError, LeaseLost) as error:
        if fence is not None:
            fence.lose(error)
        raise
