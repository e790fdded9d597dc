"""The id of a server-sent event: all that another connection needs to go on from there."""

import re
from enum import StrEnum
from typing import NamedTuple, Self

from outlive.errors import UsageError
from outlive.streams.cursors import END, Cursor


class Stage(StrEnum):
    """Where the client is between one of the run's events and the next."""

    FRESH = "fresh"
    """It has yet to get the thread's messages."""
    BEHIND = "behind"
    """It got them before the run had the turn, so it needs them again when that begins."""
    LEVEL = "level"
    ARGS = "args"
    """It has the arguments of the next call."""
    TOLD = "told"
    """It has been told that the run waits."""
    FINAL = "final"
    """It has the messages as they stand at the run's end."""
    OVER = "over"


NOT_OURS = "Last-Event-ID must be the id of one of this thread's events."
_FORM = re.compile(rf"([0-9]{{1,15}})~([^~]+)~({'|'.join(Stage)})")


class Bookmark(NamedTuple):
    position: int
    """The run's, in its thread. So no id can lead to another thread."""
    cursor: str = str(Cursor())
    stage: Stage = Stage.FRESH

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            if (match := _FORM.fullmatch(text)) and Cursor.parse(match[2]).part < END:
                return cls(int(match[1]), match[2], Stage(match[3]))
        except UsageError:
            pass
        raise UsageError(NOT_OURS)

    def __str__(self) -> str:
        return f"{self.position}~{self.cursor}~{self.stage}"
