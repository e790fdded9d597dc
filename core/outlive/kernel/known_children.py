"""What one attempt knows of its run's children. `child_waits.py` acts on it."""

import asyncio
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, Protocol

from outlive.base import scopes

enclosing: ContextVar[tuple[object, ...]] = ContextVar("outlive_enclosing", default=())
"""The recorded work that the calling code is part of."""


class Stoppable(Protocol):
    @property
    def is_sending(self) -> bool: ...

    def drain(self) -> None: ...

    def hand_back_now(self) -> None: ...


class Guest(NamedTuple):
    """A child that its parent's process is executing."""

    execution: Stoppable
    is_awaited: bool
    is_inside_effect: bool


class KnownChildren:
    def __init__(self) -> None:
        self.kin: list[Any] = []
        """The children that code has come to, in that order."""
        self.ended: dict[bytes, Any] = {}
        """By key, with its `Ending` if it ended here."""
        self.guests: dict[bytes, Guest] = {}
        self.awaited: set[bytes] = set()
        """Those on which the attempt has parked."""
        self.waits_by_loop: dict[asyncio.AbstractEventLoop, Any] = {}
        self.is_patient = False
        """Parking would free no slot, of a worker or of a limit."""
        self.under_way: Counter[str] = Counter()
        self.work: set[object] = set()
        """The parent's steps, calls and effects that are under way. Parking would cut them off."""
        self.worked_at = 0.0
        self._lock = threading.Lock()

    @scopes.scope
    def doing(self, what: Literal["start", "wait"]) -> Iterator[None]:
        with self._lock:
            self.under_way[what] += 1
        try:
            yield
        finally:
            with self._lock:
                self.under_way[what] -= 1

    @scopes.scope
    def working(self) -> Iterator[None]:
        self.work.add(work := object())
        token = enclosing.set((*enclosing.get(), work))
        try:
            yield
        finally:
            enclosing.reset(token)
            self.worked_at = time.monotonic()
            self.work.discard(work)

    def drain(self) -> None:
        """An effect's body is left to finish, and so is a child that it waits for."""
        for guest in tuple(self.guests.values()):
            if not guest.is_inside_effect:
                guest.execution.drain()

    def hand_back_now(self) -> None:
        for guest in tuple(self.guests.values()):
            guest.execution.hand_back_now()

    async def see_off(self, *, has_ended: bool, has_caller: bool) -> None:
        """After the attempt. Once the run has ended, its started children are left to workers.

        A caller may exit when this returns, so it waits at least for their effects in flight.
        """
        started = [guest for guest in tuple(self.guests.values()) if not guest.is_awaited]
        for guest in started if has_ended else ():
            guest.execution.drain()

        def is_busy() -> bool:
            if has_ended and has_caller:
                return any(guest.execution.is_sending for guest in started)
            return bool(self.guests)

        while is_busy():
            await asyncio.sleep(0.01)
