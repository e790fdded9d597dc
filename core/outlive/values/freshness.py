"""Ids and times that code makes anew whenever it runs, and so on every replay."""

import contextlib
import dataclasses
import datetime as dt
import re
import time
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from outlive.values.comparing import canonical, plain
from outlive.values.kinds import extras_of, fields_of

NEAR = 120
"""A time within this many seconds of a moment may have been read from the clock for it."""

_ID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{8,}"
_TIME = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:?\d\d)?"
_TOKEN = re.compile(rf"(?<![^\W_])({_TIME}|\d{{10}}\.\d+|{_ID})(?![^\W_])", re.IGNORECASE)
_IDS = re.compile(_ID, re.IGNORECASE)


def ids_in(value: Any) -> set[str]:
    return {found.lower().replace("-", "") for found in _IDS.findall(canonical(value))}


def _is_near(token: str | float, moment: float | None) -> bool:
    """Whether it is a time near `moment`, or any time if that is None."""
    stamps: list[float] = []
    with contextlib.suppress(ValueError, OverflowError):
        stamps = [float(token) / unit for unit in (1, 1e3, 1e6, 1e9)]
    if not stamps and isinstance(token, str):
        with contextlib.suppress(ValueError, OverflowError, OSError):
            read = dt.datetime.fromisoformat(token)
            stamps = [read.timestamp(), read.replace(tzinfo=read.tzinfo or dt.UTC).timestamp()]
    return any(moment is None or abs(stamp - moment) <= NEAR for stamp in stamps)


def _is_id(token: str) -> bool:
    """Digits alone are an amount or an account's number."""
    return _IDS.fullmatch(token) is not None and not token.isdigit()


def renewed_ids(old: Any, then: float | None, new: Any, now: float) -> list[tuple[str, str]] | None:
    """The ids in which two `plain` values differ. None if anything but fresh ones and times does.

    Each time has to be near the moment of its own value.
    """
    pending, ids = [(old, new)], []
    while pending:
        a, b = pending.pop()
        if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
            pending += [(a[key], b[key]) for key in a]
        elif isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
            pending += zip(a, b, strict=True)
        elif isinstance(a, str) and isinstance(b, str):
            ours, theirs = _TOKEN.split(a), _TOKEN.split(b)
            if ours[::2] != theirs[::2]:
                return None
            for x, y in zip(ours[1::2], theirs[1::2], strict=True):
                if x == y or (_is_near(x, then) and _is_near(y, now)):
                    continue
                # One in forty short random ids has no letter.
                if len(x) != len(y) or not (_is_id(x) or _is_id(y)):
                    return None
                ids.append((x.lower().replace("-", ""), y.lower().replace("-", "")))
        elif canonical(a) != canonical(b):
            numbers = isinstance(a, int | float) and isinstance(b, int | float)
            if not (numbers and _is_near(a, then) and _is_near(b, now)):
                return None
    return ids


def looks_fresh(value: Any) -> bool:
    """Whether a scalar is or holds a random id, the present time or today's date."""
    if type(value) is dt.date:
        return value in (dt.date.today(), dt.datetime.now(dt.UTC).date())
    simple, now = plain(value), time.time()
    if isinstance(simple, str):
        return any(_is_id(token) or _is_near(token, now) for token in _TOKEN.findall(simple))
    return isinstance(simple, int | float) and _is_near(simple, now)


def without_the_time(text: str) -> str:
    """For comparing: two texts are then equal if each only tells the time of its own making."""
    now = time.time()
    return _TOKEN.sub(lambda found: "" if _is_near(found[0], now) else found[0], text)


def without_ids_and_times(value: Any) -> str:
    return _TOKEN.sub("", canonical(without_defaults(value, [])))


def factory_fields(value: Any) -> dict[str, bool]:
    """The fields that a `default_factory` may have filled, and whether it surely has.

    A model knows which fields it was given. A dataclass does not.
    """
    if isinstance(value, BaseModel):
        fields, given = type(value).model_fields, value.model_fields_set
        return {k: True for k, field in fields.items() if field.default_factory and k not in given}
    if dataclasses.is_dataclass(value):
        return {f.name: False for f in dataclasses.fields(value) if callable(f.default_factory)}
    return {}


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if type(value) in (str, int):
        return None
    if (fields := fields_of(value)) is not None:
        return fields | extras_of(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else None


def _is_fresh(leaf: Any, made: bool | None) -> bool:
    """`made` is None where no factory was at work, and True where one surely made this leaf."""
    return made is not None and (made or looks_fresh(leaf))


def _makers(value: Any, made: bool | None) -> tuple[dict[str, bool], bool | None]:
    """`made` for the parts of `value`: by name, and for the rest.

    A list that a factory made may have been filled since, so only looks count in there.
    """
    return factory_fields(value), None if made is None or fields_of(value) is not None else False


def without_defaults(value: Any, found: list[Any], made: bool | None = None) -> Any:
    """`value` for comparing, with its fresh defaults blanked and added to `found`."""
    if (parts := _parts(value)) is None:
        if not _is_fresh(value, made):
            return value
        found.append(value)
        return None
    named, rest = _makers(value, made)
    return {k: without_defaults(v, found, named.get(k, rest)) for k, v in parts.items()}


def has_factories(value: Any) -> bool:
    if isinstance(value, BaseModel):
        if any(field.default_factory for field in type(value).model_fields.values()):
            return True
    elif _parts(value) is None:
        return False
    return bool(factory_fields(value)) or any(map(has_factories, (_parts(value) or {}).values()))


def same_but_for_defaults(old: Any, new: Any, made: bool | None = None) -> bool:
    """Whether `new` differs from the earlier `old` in nothing but its fresh defaults."""
    ours, theirs = _parts(old), _parts(new)
    if ours is not None and theirs is not None and ours.keys() == theirs.keys():
        named, rest = _makers(new, made)
        if isinstance(old, BaseModel):  # what the caller gave then was no default
            named = {k: v for k, v in named.items() if k not in old.model_fields_set}
        return all(same_but_for_defaults(ours[k], v, named.get(k, rest)) for k, v in theirs.items())
    if canonical(old) == canonical(new):
        return True
    if new is None and made is not None:  # read from a dict that left it out
        return made or (ours is None and _TOKEN.search(canonical(old)) is not None)
    if theirs is not None or not _is_fresh(new, made):
        return False
    if made or old is None or type(new) is dt.date:
        return True
    return renewed_ids(plain(old), None, plain(new), time.time()) is not None
