"""Exceptions as values, so that a replay takes the same `except` branch as the first attempt."""

import contextlib
import traceback
from dataclasses import dataclass
from typing import Any, cast

from outlive.values.exceptions import RecordedError, class_for, message_of, own
from outlive.values.masking import mask_traceback
from outlive.values.storing import revive, salvage

__all__ = ["Raised", "RecordedError", "advise", "describe", "freeze", "thaw", "traceback_of"]

_ADVICE = "Outlive: "
_LONGEST_TRACEBACK = 32_000
_LONGEST_PART = 4000


@dataclass(frozen=True)
class Raised:
    """As an effect's result: it was done, and said so with this frozen error."""

    error: dict[str, Any]


def describe(error: BaseException) -> str:
    text = f"{type(error).__name__}: {message_of(error) or ''}"[:4000].removesuffix(": ")
    cause = own(error, "__cause__")  # a framework raises its own error from a tool's
    advice = _advice_on(error) or (_advice_on(cause) if cause is not None else [])
    return "\n".join([text, *advice])


def traceback_of(error: BaseException) -> str | None:
    """As Python prints it, without credentials. It reads source files."""
    try:
        parts = traceback.format_exception(error)
    except Exception:  # an error's class may redefine anything
        return None
    # Each part by itself, or one long message would crowd out all the frames.
    text = "".join(_ends(mask_traceback(part), _LONGEST_PART) for part in parts)
    return _ends(text, _LONGEST_TRACEBACK)


def _ends(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    kept = most // 2 - 30
    return f"{text[:kept]}\n[{len(text) - 2 * kept:,} characters left out]\n{text[-kept:]}"


def advise(error: BaseException, advice: str) -> None:
    """Add to someone else's error, which keeps its class and its message."""
    if not _advice_on(error):
        with contextlib.suppress(Exception):  # a frozen one takes no notes
            error.add_note(_ADVICE + advice)


def _advice_on(error: BaseException) -> list[str]:
    notes = own(error, "__dict__").get("__notes__")
    listed = notes if isinstance(notes, list) else ()
    return [note for note in listed if isinstance(note, str) and note.startswith(_ADVICE)]


def freeze(error: Exception) -> dict[str, Any]:
    """Its classes, its data and its causes. Credentials are left out."""
    return {"text": describe(error), "error": salvage(error)}


def raised_in(outcome: dict[str, Any]) -> Exception | None:
    """The exception in a run's stored outcome. A bound leaves none."""
    return thaw(outcome["raised"]) if "raised" in outcome else None


def thaw(frozen: dict[str, Any]) -> Exception:
    """An exception like the one that was frozen. Its own `__init__` does not run.

    Using a part of it that could not be stored raises `UnreadableValue`.
    """
    if "error" in frozen:
        return cast(Exception, revive(frozen["error"]))
    # An earlier release's record, which has only the arguments and the plainer attributes.
    classes, args = frozen["classes"], frozen["args"]
    for first in range(len(classes)):
        with contextlib.suppress(TypeError):
            cls = class_for(classes[first:])
            if issubclass(cls, RecordedError):
                break
            error = cls.__new__(cls, *args)
            error.args = args
            vars(error).update(frozen["attributes"])
            return cast(Exception, error)
    return RecordedError(frozen["text"])
