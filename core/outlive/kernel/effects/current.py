"""The effect as its body sees it."""

import functools
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection

from outlive.db import Row
from outlive.effects.inner import Noted
from outlive.errors import UsageError
from outlive.kernel.effects.call import Call
from outlive.kernel.effects.inner_sends import InnerSends
from outlive.runs.model import Caller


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
class Merged:
    call: Call
    has_returned: bool = False
    result: Any = None


@dataclass
class Sending:
    """An attempt whose body is running."""

    call: Call
    row: Row
    connection: Connection | None = None
    noted: Sequence[Noted] = ()
    """What earlier attempts' bodies have sent."""
    handed_over: bool = False
    """A guard inside the body has taken this one's place."""
    ended: bool = False
    """A task that the body started still has this object in its context."""
    merged: dict[tuple[int, object], Merged] = field(default_factory=dict)
    """The calls of `merged_guards.py` that may have happened."""
    is_done: bool = False
    """It has returned, so its body will not run again."""
    outer: "Sending | None" = field(default_factory=lambda: open_body())

    @property
    def is_a_function(self) -> bool:
        """And not a guard that an adapter has put around a tool."""
        return self.call.name in self.call.policy._returns

    @property
    def may_have_acted(self) -> bool:
        """By way of an inner guard that counts as this one."""
        merged = tuple(self.merged.values())
        return any(one.has_returned or one.call.intent or self.is_a_function for one in merged)

    @functools.cached_property
    def inner(self) -> InnerSends:
        return InnerSends(self.call, self.row, self.noted)


sending: ContextVar[Sending | None] = ContextVar("outlive_sending", default=None)


def open_body() -> Sending | None:
    """The effect of which a send from here is a part."""
    now = sending.get()
    return None if now is None or now.is_done or now.handed_over else now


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
