"""Crash points: the moments just before and just after a commit, an effect or a model call."""

import re
import threading
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from outlive import UsageError

PATIENCE = 120
"""Seconds after which something that should take a moment counts as stuck."""

STARTS_EFFECT = "insert outlive_effects"
MOVES_EFFECT = "update outlive_effects"


@dataclass(frozen=True)
class Event:
    """A process has reached a crash point, and stands still there."""

    process: int
    when: str
    what: str
    writes: tuple[str, ...] = ()
    """For a commit, each statement's verb and table."""
    about: str | None = None
    """An effect's order, or the user's message that a model is asked about."""
    record: bool = False
    """It stores an effect's result. Where nothing does, the next model call stands for that."""

    def is_at(self, when: str, what: str) -> bool:
        if what == "record":
            return self.record and when == (self.when if self.what == "commit" else "after")
        return (when, what) == (self.when, self.what)


@dataclass(frozen=True)
class Point:
    """The `number`th time that a kind of event comes, written like `after-effect-1`."""

    when: str
    what: str
    number: int

    @classmethod
    def parse(cls, text: str) -> Self:
        found = re.fullmatch(r"(before|after)-(commit|effect|model|record)-([1-9]\d*)", text)
        if found is None:
            raise UsageError(
                f"{text!r} is no crash point. Write before or after, then commit, effect, model "
                "or record, then a number: after-effect-1."
            )
        return cls(found[1], found[2], int(found[3]))

    def __str__(self) -> str:
        return f"{self.when}-{self.what}-{self.number}"


def points_of(events: Iterable[Event]) -> list[Point]:
    seen: Counter[tuple[str, str]] = Counter()
    points = []
    for event in events:
        seen[event.when, event.what] += 1
        points.append(Point(event.when, event.what, seen[event.when, event.what]))
    return points


class Countdown:
    """Recognises a point, counting from when it is made."""

    def __init__(self, point: Point) -> None:
        self.point = point
        self._left = point.number
        self._lock = threading.Lock()

    def ends_at(self, event: Event) -> bool:
        if not event.is_at(self.point.when, self.point.what):
            return False
        with self._lock:
            self._left -= 1
            return self._left == 0


class Trap:
    """A hook that holds the thread that reaches a point, until it is released."""

    def __init__(self, point: Point, process: int | None) -> None:
        self._countdown, self._process = Countdown(point), process
        self._reached, self._released = threading.Event(), threading.Event()

    def __call__(self, event: Event) -> None:
        if self._process in (None, event.process) and self._countdown.ends_at(event):
            self._reached.set()
            self._released.wait()

    def wait(self) -> None:
        if not self._reached.wait(PATIENCE):
            raise TimeoutError(f"No process reached {self._countdown.point}.")

    def release(self) -> None:
        self._released.set()
