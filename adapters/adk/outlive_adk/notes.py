"""What the adapter records beside a run's path: a replay looks it up, and need not come to it."""

import contextvars
from collections.abc import Iterable
from typing import Any

from outlive import StepKind
from outlive.adapter import Attempt, Codec, Entry, Place, Replay, current_attempt

bound_notes: contextvars.ContextVar["Notes | None"] = contextvars.ContextVar(
    "outlive_adk_notes", default=None
)


def current_notes() -> "Notes | None":
    notes = bound_notes.get()
    return notes if notes and notes.replay.attempt is current_attempt() else None


class Unkept(Codec[Any]):
    """For work whose result is stored elsewhere, as a node's is in its events."""

    def stands(self, value: Any) -> bool:
        return False


class Notes:
    def __init__(self, attempt: Attempt) -> None:
        self.replay = Replay(attempt)
        self.place = Place("apart")
        """Nothing that is recorded here is ever owed."""
        self.replay.pass_over(self.place)

    def __contains__(self, key: str) -> bool:
        return self.replay.attempt.has_record(key)

    def get(self, key: str) -> Any:
        found = self.replay.attempt.recorded(key)
        return None if found is None else found.value

    def entry(self, key: str, name: str, kind: StepKind = StepKind.NOTE) -> Entry:
        return self.replay.entry(key, kind, name, place=self.place)

    async def keep(self, key: str, name: str, value: Any, *, temporary: bool = False) -> None:
        if key not in self:
            await self.entry(key, name).keep.aio(value, temporary=temporary)

    async def leave_behind(self, key: str, places: Iterable[Place]) -> None:
        """What is recorded in these places is over, and a replay need not come to it again."""
        trail = self.replay.attempt.trail
        marks = [mark for place in places for mark in trail.under(place.id) if not mark.excused]
        if marks and key not in self:
            trail.excuse(marks)
            await self.keep(key, "pause", None)  # the next entry is what stores an excuse
