"""Who in this process wants a run's own events, whichever caller or worker executes it."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from outlive.db.database import Database

Emit: TypeAlias = Callable[[Any], None]


@dataclass(eq=False)
class _Stage:
    database: Database
    listeners: list[Emit] = field(default_factory=list)
    so_far: list[Any] | None = None
    """The events of a worker's attempt, for a listener that comes late."""
    hand_back: Callable[[], None] | None = None
    """Of a worker's attempt that makes no events."""
    users: int = 0

    def emit(self, event: Any) -> None:
        with _lock:
            if self.so_far is not None:
                self.so_far.append(event)
            for listener in self.listeners:
                listener(event)


_stages: dict[bytes, list[_Stage]] = {}
_lock = threading.RLock()
os.register_at_fork(after_in_child=_stages.clear)


@contextlib.contextmanager
def _stage(database: Database, run: bytes) -> Iterator[_Stage]:
    with _lock:
        alike = _stages.setdefault(run, [])
        if (stage := next((one for one in alike if one.database.is_same(database)), None)) is None:
            alike.append(stage := _Stage(database))
        stage.users += 1
    try:
        yield stage
    finally:
        with _lock:
            stage.users -= 1
            if not stage.users:
                alike.remove(stage)
                if not alike:
                    _stages.pop(run, None)


@contextlib.contextmanager
def listening(database: Database, run: bytes, listener: Emit) -> Iterator[None]:
    with _stage(database, run) as stage:
        with _lock:
            for event in stage.so_far or ():
                listener(event)
            stage.listeners.append(listener)
        try:
            yield
        finally:
            with _lock:
                stage.listeners.remove(listener)


def call_for(database: Database, run: bytes) -> None:
    """Have a worker that makes no events hand the run back. The next attempt replays them."""
    with _stage(database, run) as stage, _lock:
        if stage.hand_back is not None:
            stage.hand_back()


@contextlib.contextmanager
def performing(
    database: Database, run: bytes, hand_back: Callable[[], None] | None, *, was_streamed: bool
) -> Iterator[Emit | None]:
    """Gives what takes the attempt's events, if it is to make any. A worker's has `hand_back`."""
    with _stage(database, run) as stage:
        with _lock:
            emits = bool(stage.listeners) or (was_streamed and hand_back is not None)
            so_far: list[Any] | None = [] if emits and hand_back else None
            stage.so_far = so_far
            stage.hand_back = None if emits else hand_back
        try:
            yield stage.emit if emits else None
        finally:
            with _lock:  # the run's next attempt may have begun
                stage.so_far = None if stage.so_far is so_far else stage.so_far
                stage.hand_back = None if stage.hand_back is hand_back else stage.hand_back
