"""Where in a run the current code stands, in terms that are the same on every replay."""

import asyncio
import itertools
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, TypeAlias

from outlive.base import scopes
from outlive.base.names import digest
from outlive.base.names import place_id as place_id
from outlive.runs.model import Caller

Claims: TypeAlias = tuple[tuple[str, str, str | None], ...]
"""The key, the request and the hint of each unfinished step or task that a place is inside."""


def strand() -> object:
    """The task or thread that is running."""
    try:
        return asyncio.current_task()
    except RuntimeError:
        return threading.current_thread()


def tool_call_key(caller: Caller, call_id: str) -> bytes:
    return digest("tool call", caller.tenant, caller.thread, caller.user, call_id)


class Place:
    """One execution of a tool call, a graph node, a step or a job.

    It counts what happens in it. Make a new one, with the same name, each time that code starts
    over, so that the counts start over too, and what it did before is expected again.

    Args:
        name: Unique in the run, and derived only from what is already committed.
        call_id: The id of the model's tool call, under which the transcript knows it.
        in_order: The calling task or thread replays from the top, so a change of order in it is
            noticed at once.
        outer: The place around it, which has not met its record until this one has.
        anchored: The record itself leads here, as a recorded reply leads to each of its calls.
            So what it sends waits only for its own record, and not for its siblings'.
    """

    def __init__(
        self,
        name: str,
        *,
        call_id: str | None = None,
        in_order: bool = False,
        outer: "Place | None" = None,
        anchored: bool = False,
    ) -> None:
        self.name = name
        self.call_id = call_id
        self.own_call: str | None = None
        """In a tool's body: the id that the model which called the tool knows the call by."""
        self.outer = outer
        self.id = place_id(name)
        self.path: tuple[str, ...] = (*outer.path, self.id) if outer else (self.id,)
        self.scope: str = self.id if anchored or outer is None else outer.scope
        """The id of the nearest anchored place."""
        self.claims: Claims = outer.claims if outer else ()
        self.retries: tuple[str, ...] = outer.retries if outer else ()
        """The ids of the failed tries of its tool call, which had other arguments."""
        self._failed_tries: tuple[str, ...] = ()
        self.began = time.monotonic()
        self.handling = sys.exception()
        """The error that the code around it was handling when it began."""
        self.entered = False
        """What earlier executions recorded here is expected."""
        self.halted = False
        """The attempt halted in here, so whatever its code returns or raises is not its outcome."""
        self._owner: object = None
        """The task or thread that runs its code, as opposed to those which that code starts."""
        self.repeats: bool = outer is not None and outer.repeats
        """Its code has finished before, and runs again only to rebuild what it held in memory."""
        self.is_a_body = False
        """Of a step or an effect, which a replay skips once it has finished."""
        self.met_effect = False
        self.met_run = False
        """Another run, whose effects count as its own, or a signal or a schedule."""
        self.taken: set[str] = set()
        self.asked: dict[tuple[bytes, str | None], int] = {}
        """How often each request has been made here, by its hint."""
        self.unmet: dict[str, dict[str, Any]] = {}
        """For `once_writes.py`: by hint and key, the marks that it has yet to come to."""
        self._positional = in_order
        self._main: object = strand() if in_order else outer and outer._main
        self._counts: dict[tuple[str, ...], Iterator[int]] = {}

    @property
    def sequential(self) -> bool:
        """Whether this is the one task or thread whose order is the same on every replay."""
        return self._main is not None and self._main is strand()

    @property
    def _is_its_own_code(self) -> bool:
        """Whether this is its `_owner`, or a task that a framework has made for that to wait on."""
        task, current = self._owner, strand()
        while task is not current and isinstance(task, asyncio.Task):
            task = getattr(task, "_fut_waiter", None)  # asyncio has no public name for it
        return task is current or self._owner is None

    @property
    def in_order(self) -> bool:
        return self._positional and self.sequential

    def key(self, *what: str) -> str:
        """A key for the next thing of this description that happens here."""
        number = next(self._counts.setdefault(what, itertools.count()))
        return digest(self.name, number, *what).hex()

    def position(self, *what: str) -> str:
        """Like `key`, but where order is known, for the next step or effect whatever it is."""
        return self.key() if self.in_order else self.key(*what)

    def within(self, key: str, *, anchored: bool = False) -> "Place":
        """The place inside a step or an effect, whose body a replay may skip."""
        return Place(key, call_id=self.call_id, outer=self, anchored=anchored)

    def begin_try(self, inner: "Place") -> None:
        """On the place around a tool call's hooks. `inner` does not send what a failed try has."""
        inner.retries += tuple(id for id in self._failed_tries if id != inner.id)

    def end_try(self, inner: "Place", *, failed: bool) -> None:
        """After a success, other arguments are another call."""
        self._failed_tries = (*self._failed_tries, inner.id) if failed else ()

    def and_outers(self) -> Iterator["Place"]:
        place: Place | None = self
        while place is not None:
            yield place
            place = place.outer


def call_path(place: Place | None) -> tuple[str, ...]:
    """The ids of the tool calls around it, the outermost first."""
    places = list(place.and_outers())[::-1] if place else []
    own = tuple(one.own_call for one in places if one.own_call)
    outermost = next((one.call_id for one in places if one.call_id), None)
    return own if outermost is None or own[:1] == (outermost,) else (outermost, *own)


current_place: ContextVar[Place | None] = ContextVar("outlive_place", default=None)


@scopes.scope
def at(place: Place | None) -> Iterator[None]:
    token = current_place.set(place)
    if place is not None:
        place._owner = strand()
    try:
        yield
    finally:
        current_place.reset(token)
