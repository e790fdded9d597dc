"""Comparing values: without their types, so that two spellings are equal, or with them."""

import contextlib
import datetime as dt
import hashlib
import json
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from enum import Enum
from ipaddress import IPv4Address, IPv6Address
from pathlib import PurePath
from types import FunctionType
from typing import Any

from pydantic import AnyUrl, BaseModel

from outlive.errors import UnstorableValue
from outlive.values.kinds import (
    HUGE,
    MAX_DIGITS,
    SCALAR_KINDS,
    SCALARS,
    TAG,
    USE,
    extras_of,
    fields_of,
)
from outlive.values.objects import attributes_of, contents_of

_sorted = json.JSONEncoder(sort_keys=True).encode


def plain(value: Any) -> Any:
    """`value` in JSON's types alone, for comparing and showing.

    What frameworks spell differently comes out the same: 5 and 5.0, a model and its dict, a date
    and its text. Nothing else does: what cannot be told from its like raises `UnstorableValue`.
    """
    try:
        return _plain(value)
    except RecursionError:
        raise UnstorableValue("A value contains itself or is nested too deeply.") from None


def canonical(value: object) -> str:
    """`plain(value)` as text. Compare this: to Python, True equals 1 and NaN equals nothing."""
    return _sorted(plain(value))


def identical(one: object, other: object) -> bool:
    """Whether the two are equal and of the same types, all the way down. NaN equals NaN."""
    pending: list[tuple[Any, Any]] = [(one, other)]
    met: dict[tuple[int, int], object] = {}  # holds each pair, so that its ids stay its own
    while pending:
        a, b = pair = pending.pop()
        if a is b:
            continue
        kind = type(a)
        if kind is not type(b):
            return False
        if kind in (str, int, bytes):
            if a != b:
                return False
        elif (id(a), id(b)) not in met:
            met[id(a), id(b)] = pair
            if (parts := _paired_parts(a, b)) is None:
                return False
            pending.extend(parts)
    return True


def _paired_parts(a: Any, b: Any) -> Iterable[tuple[Any, Any]] | None:
    """What must be identical for two values of one type to be, or None if they are not."""
    kind = type(a)
    if kind in (float, Decimal):
        return [(repr(a), repr(b))]
    if kind in (list, tuple):
        return zip(a, b, strict=True) if len(a) == len(b) else None
    if kind in (dict, set, frozenset):
        keys = {key: key for key in b}
        if len(a) != len(b) or any(key not in keys for key in a):
            return None
        parts = [(key, keys[key]) for key in a]
        return parts + [(a[key], b[key]) for key in a] if kind is dict else parts
    if kind in (dt.datetime, dt.time):
        write = SCALARS[kind.__name__][1]
        return [(write(a), write(b)), (a.fold, b.fold), (a.tzname(), b.tzname())]
    if isinstance(a, Enum):
        return [(a.value, b.value)]
    if kind not in SCALAR_KINDS and not isinstance(a, AnyUrl | PurePath):
        with contextlib.suppress(TypeError):
            return [(_state(a), _state(b))]
    try:
        return () if a == b else None
    except (TypeError, ValueError):  # an array's comparison has no one truth
        return None


def _state(value: object) -> list[Any]:
    contents, attributes = contents_of(value), attributes_of(value)
    if isinstance(value, BaseModel):
        del attributes["__pydantic_fields_set__"]  # how it was made, not what it is
    if isinstance(value, OrderedDict):
        contents = list(contents.items())
    elif isinstance(value, set | frozenset):
        contents = set(contents)
    return [contents, attributes]


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value) if abs(value) < HUGE else hex(value)
    if isinstance(value, float):
        return int(value) if value.is_integer() else float(value)
    if isinstance(value, Decimal) and value.is_finite():
        return _plain_decimal(value)
    if name := SCALAR_KINDS.get(type(value)):
        return SCALARS[name][1](value)
    if isinstance(value, AnyUrl | PurePath | IPv4Address | IPv6Address):
        return str(value)
    if isinstance(value, Mapping):
        return _plain_pairs(value.items())
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=canonical)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if (fields := fields_of(value)) is not None:
        if type(value).__module__.startswith("outlive.") and fields.get("damaged") == ():
            # Stored digests of Outlive's own records are from before they had this field.
            fields = {name: item for name, item in fields.items() if name != "damaged"}
        return _plain_pairs([*fields.items(), *extras_of(value).items()])
    return _plain_object(value)


def _plain_decimal(value: Decimal) -> int | float | str:
    if value and abs(value.adjusted()) >= MAX_DIGITS:
        return str(value)
    if value == value.to_integral_value():
        return int(value)
    return float(value) if Decimal(str(float(value))) == value else f"{value:f}".rstrip("0")


def _plain_pairs(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    entries = [(_plain(key), _plain(item)) for key, item in pairs]
    found = {key if isinstance(key, str) else canonical(key): item for key, item in entries}
    if len(found) == len(entries):
        return found
    return {TAG: sorted(map(list, entries), key=canonical)}  # keys such as 1 and "1"


def _plain_object(value: Any) -> str:
    """An object's text may round, shorten or mask it, so a digest of its whole state follows."""
    if isinstance(value, type) or (type(value) is FunctionType and "<" not in value.__qualname__):
        return f"{value.__module__}.{value.__qualname__}"
    try:
        state = [list(p) if isinstance(p, Iterator) else p for p in value.__reduce_ex__(2)]
    except TypeError:
        raise UnstorableValue(
            f"A {type(value).__qualname__} cannot be compared with another. {USE}"
        ) from None
    digest = hashlib.blake2b(canonical(state).encode(), digest_size=16).hexdigest()
    text = str(value)
    return f"{type(value).__qualname__ if ' at 0x' in text else text} #{digest}"
