"""Why an attempt cannot go on. Once it has a reason, no handler in between can change its fate."""

import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple, TypeAlias

from outlive.base import scopes
from outlive.errors import OutliveError
from outlive.kernel.marks import Mark
from outlive.kernel.places import Place
from outlive.kernel.trail import Spot
from outlive.runs.model import Halt, OutOfBounds, RunReason

inside_effect: ContextVar[bool] = ContextVar("outlive_inside_effect", default=False)

_unwinding: ContextVar["Halts | None"] = ContextVar("outlive_unwinding", default=None)


class Pause(NamedTuple):
    reason: RunReason
    until: float | None


class Rivalry(NamedTuple):
    """A step has found a record of its request, but with another hint."""

    place: Place
    request: bytes
    hint: str


class Doubt(NamedTuple):
    """The error that failed the run, and what was sent after it: by a sibling, or as a fallback."""

    place: Place
    name: str
    pins: list[Mark]

    def unmet(self) -> Mark | None:
        return next((mark for mark in self.pins if mark.owed), None)


Aside: TypeAlias = Spot | Rivalry | Doubt


class Halts:
    def __init__(self) -> None:
        self.lost: OutliveError | None = None
        """The run has another owner, or the database is out of reach."""
        self.fault: OutliveError | None = None
        """The run fails with this."""
        self.pauses: list[Pause] = []
        self.aside: list[Aside] = []
        """What could not wait for the record. The attempt's end says whether that was met."""
        self.standing: dict[str, Mark] = {}
        """By key, errors that stand only because the replay did not come to this without them."""
        self.draining = False
        self.drained = False
        self.on_drain: Callable[[], None] = lambda: None
        self.effects_in_flight = 0
        self._lock = threading.Lock()

    @property
    def is_over(self) -> bool:
        """Whether there is no point in waiting for anything else in this attempt."""
        return bool(self.lost or self.fault or self.drained)

    @property
    def any(self) -> bool:
        return self.is_over or bool(self.pauses or self.aside)

    @property
    def was_swallowed(self) -> bool:
        """Whether the calling code is running on after a halt was raised to it."""
        return _unwinding.get() is self

    def halt(self, place: Place | None) -> Halt:
        """The exception to raise. It is noted on the place, so that catching it changes nothing."""
        for each in place.and_outers() if place else ():
            each.halted = True
        _unwinding.set(self)
        return Halt()

    def bars(self, *, pauses_too: bool = True) -> bool:
        """Whether new work must not start."""
        is_spared = isinstance(self.fault, OutOfBounds) and inside_effect.get()
        if self.lost or (self.fault and not is_spared):
            return True
        # An effect's body is left to finish, or the pause of a sibling would make it unknown.
        if inside_effect.get():
            return False
        self.drained = self.drained or self.draining
        return self.any if pauses_too or self.was_swallowed else self.drained

    @scopes.scope
    def effect_in_flight(self) -> Iterator[None]:
        with self._lock:
            self.effects_in_flight += 1
        try:
            yield
        finally:
            with self._lock:
                self.effects_in_flight -= 1
