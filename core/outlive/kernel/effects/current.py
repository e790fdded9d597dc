"""The effect as its body sees it."""

import functools
from contextvars import ContextVar
from dataclasses import dataclass, field

from sqlalchemy import Connection

from outlive.base.flow import Flow
from outlive.base.names import digest
from outlive.db import Row, Tx
from outlive.effects import first_calls
from outlive.effects.first_calls import FirstCall
from outlive.effects.tables import effects
from outlive.errors import UsageError
from outlive.kernel.attempt import Attempt
from outlive.kernel.effects.call import Call, being_undone, sending_for
from outlive.kernel.places import Place
from outlive.runs.model import Caller
from outlive.runs.tables import run_key


@dataclass(frozen=True)
class CurrentEffect:
    """The effect as its own body sees it, from `current_effect()`.

    A framework's own pause, such as `interrupt()`, makes the body run again from its top, so pause
    before you act. Do not use the waits of `current_run()`, or an effect that needs approval,
    inside a body: they leave the outer effect unknown. An async body that has started is not
    interrupted when its caller is cancelled.

    If the database stays away or full for longer than the ledger's `timeout` just after the body
    has returned, the caller gets `DatabaseUnavailable`. The process keeps the result for as long as
    it lives, and stores it within about a second of the database's return. Until then the effect
    may show as unknown.
    """

    id: str
    name: str
    intent: str | None
    key: str
    """Hand it to the service as the idempotency key. It is the same on every attempt."""
    attempt: int
    """The number of this attempt to send, from 1."""
    run: Caller
    """On whose behalf it is sent."""
    _connection: Connection | None = field(default=None, repr=False)

    @property
    def connection(self) -> Connection:
        """In a transactional effect, the transaction that also stores the effect's record."""
        if self._connection is None:
            raise UsageError("Only an effect with transactional=True has a connection.")
        return self._connection


@dataclass
class Sending:
    """An attempt whose body is running."""

    call: Call
    row: Row
    connection: Connection | None = None
    handed_over: bool = False
    """A guard inside the body has taken this one's place."""
    ended: bool = False
    """A task that the body started still has this object in its context."""

    @functools.cached_property
    def first_call(self) -> FirstCall:
        call, own = self.call, self.row.service_key
        run_id = call.attempt.run_id if call.attempt else own
        return FirstCall.of(self.row) or FirstCall(run_id, call.key or own)

    @functools.cached_property
    def _place(self) -> Place:
        return Place(self.first_call.key)

    def lasting_key(self, *what: str) -> bytes:
        """Outside a run: for the next such thing in the body, the same whoever resends it."""
        return _owned_key(run_key(self.row.tenant, self.first_call.run_id), self._place.key(*what))

    def begin_to_send(self) -> Flow[None]:
        """Call before the body sends something of its own. A transaction takes that back itself."""
        if self.row.first_call or self.connection is not None:
            return

        def note(tx: Tx) -> str | None:
            row = tx.get(effects, key=self.row.key, lock=True)
            if row is None or row.first_call is not None:
                return None
            packed = first_calls.REMOVED if row.call is None else self.first_call.pack()
            return str(tx.change(effects, row, first_call=packed).first_call)

        noted = yield from self.call.store.write(note)
        self.row = self.row._replace(first_call=noted or self.first_call.pack())


sending: ContextVar[Sending | None] = ContextVar("outlive_sending", default=None)


def open_body() -> Sending | None:
    now = sending.get()
    return None if now is None or now.ended or now.handed_over else now


def is_in_a_shared_body() -> bool:
    """Whether another run may execute this code: any number may try one undo or one effect."""
    return sending.get() is not None or being_undone.get() is not None


def lasting_key(attempt: Attempt, key: str) -> bytes:
    """The same for each run that executes this code."""
    owner = being_undone.get() or run_key(attempt.tenant, sending_for.get() or attempt.run_id)
    return _owned_key(owner, key)


def _owned_key(owner: bytes, key: str) -> bytes:
    return digest(owner.hex(), key)


def current_effect() -> CurrentEffect:
    """The effect whose body is running. Anywhere else this raises `UsageError`."""
    now = sending.get()
    if now is None:
        raise UsageError("There is no current effect here. Call this inside a @ledger.effect body.")
    call, row = now.call, now.row
    return CurrentEffect(
        row.key.hex(),
        call.name,
        call.intent,
        row.service_key,
        row.attempt,
        call.caller,
        now.connection,
    )
