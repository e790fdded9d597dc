"""Exceptions as values, so that a replay takes the same `except` branch as the first attempt."""

import contextlib
import sys
from typing import Any

from outlive import values
from outlive.errors import OutliveError, UnstorableValue


class RecordedError(OutliveError):
    """Stands in, on replay, for an exception whose class is no longer to be found."""


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:4000].removesuffix(": ")


def freeze(error: Exception) -> dict[str, Any]:
    """Its classes, arguments, and those attributes that can be stored."""
    classes = type(error).__mro__[:-3] or (Exception,)
    return {
        "classes": [[cls.__module__, cls.__qualname__] for cls in classes],
        "args": error.args if _storable(error.args) else (str(error),),
        "attributes": {name: value for name, value in vars(error).items() if _storable(value)},
        "text": describe(error),
    }


def thaw(frozen: dict[str, Any]) -> Exception:
    """An instance of the nearest class that is loaded. Its own `__init__` does not run."""
    for module, qualname in frozen["classes"]:
        with contextlib.suppress(KeyError, AttributeError, TypeError):
            cls: Any = sys.modules[module]
            for part in qualname.split("."):
                cls = getattr(cls, part)
            if issubclass(cls, Exception):
                error: Exception = cls.__new__(cls, *frozen["args"])
                error.args = frozen["args"]
                vars(error).update(frozen["attributes"])
                return error
    return RecordedError(frozen["text"])


def _storable(value: object) -> bool:
    try:
        values.dumps(value)
    except UnstorableValue:
        return False
    return True
