"""Where in a run the current code stands, in terms that are the same on every replay."""

import asyncio
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from outlive.base.flow import Flow
from outlive.base.names import digest


def _executor() -> object:
    try:
        return asyncio.current_task()
    except RuntimeError:
        return threading.current_thread()


class Place:
    """One execution of a tool call, a graph node, a step or a job.

    It counts what happens in it. Make a new one, with the same name, each time that code starts
    over, so that the counts start over too.

    Args:
        name: Unique in the run, and derived only from what is already committed.
        call_id: The id of the model's tool call, under which the transcript knows it.
        in_order: The calling task or thread replays from the top, so what it does is matched
            with the record by position, and any change of order is noticed.
    """

    def __init__(self, name: str, *, call_id: str | None = None, in_order: bool = False) -> None:
        self.name = name
        self.call_id = call_id
        self._ordered = _executor() if in_order else None
        self._counts: dict[tuple[str, ...], Iterator[int]] = {}
        self._unrecorded: dict[object, list[Callable[[], Flow[None]]]] = {}

    @property
    def in_order(self) -> bool:
        return self._ordered is not None and self._ordered is _executor()

    def defer(self, record: Callable[[], Flow[None]]) -> None:
        """Keep a step's error until the calling task or thread goes on from it to an effect."""
        self._unrecorded.setdefault(_executor(), []).append(record)

    def take_deferred(self) -> list[Callable[[], Flow[None]]]:
        return self._unrecorded.pop(_executor(), [])

    def key(self, *what: str) -> str:
        """A key for the next thing of this description that happens here."""
        number = next(self._counts.setdefault(what, itertools.count()))
        return digest(self.name, number, *what).hex()

    def position(self, *what: str) -> str:
        """Like `key`, but where order is known, for the next step or effect whatever it is."""
        return self.key() if self.in_order else self.key(*what)

    def within(self, key: str) -> "Place":
        """The place inside a step or an effect, whose body a replay may skip."""
        inner = Place(key, call_id=self.call_id)
        inner._unrecorded = self._unrecorded
        return inner


current_place: ContextVar[Place | None] = ContextVar("outlive_place", default=None)


@contextlib.contextmanager
def at(place: Place | None) -> Iterator[None]:
    token = current_place.set(place)
    try:
        yield
    finally:
        current_place.reset(token)
