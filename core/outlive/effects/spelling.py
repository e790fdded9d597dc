"""The one spelling of a value that an intent is made from, and the others that it may have had.

Release 0.1 made an intent from each value as it came, and an erased effect keeps only a digest of
that text. So the texts that it may have made are guessed, and looked up by their digests, in one
query before a new effect starts:

- A time: in each UTC offset and named zone; as text with `Z` or an offset, `T` or a space, to the
  minute, the millisecond or in full. Several times in one intent share their zone and form.
- A `Decimal`: with up to four decimal places, or six.
- A `UUID`: with and without dashes, in either case.
- A model: without all its defaults, or without any of the first five by name.
"""

import dataclasses
import datetime as dt
import functools
import itertools
import zoneinfo
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from enum import Enum
from typing import Any, TypeAlias
from uuid import UUID

from pydantic import BaseModel

from outlive import values
from outlive.effects.parameters import Filled, InstantText, with_fields
from outlive.values.kinds import extras_of, fields_of

Style: TypeAlias = Callable[[Any], Any]

_MOST_MIXED = 256
_MOST_OMITTED = 5


def respelled(value: Any, leaf: Style, omit: frozenset[str] | None = None) -> Any:
    """With `leaf` applied throughout. Given `omit`, models become dicts without those defaults."""
    if type(value) in (str, int, dt.datetime):
        return leaf(value)
    if (fields := fields_of(value)) is not None or isinstance(value, Filled):
        left_out = omit & _at_default(value) if omit else ()
        items = (value if fields is None else fields).items()
        parts = {k: respelled(v, leaf, omit) for k, v in items if k not in left_out}
        if fields is None:
            return parts
        return with_fields(value, parts) if omit is None else parts | extras_of(value)
    if type(value) is dict:
        return {key: respelled(item, leaf, omit) for key, item in value.items()}
    if type(value) in (list, tuple, set, frozenset):
        kept = omit if isinstance(value, list | tuple) else None
        return type(value)(respelled(item, leaf, kept) for item in value)
    return leaf(value)


def normal(value: Any) -> Any:
    """Equal values come out alike, however they are then formatted."""
    return respelled(value, lambda leaf: _in_zone(dt.UTC, _number(leaf)))


def local(value: Any) -> Any:
    """`normal`, but each time stays in its zone."""
    return respelled(value, _number)


def moved(value: Any) -> Any:
    """`local`, with the same time on the clock in a zone that nobody has."""
    nowhere = dt.timezone(dt.timedelta(minutes=7))
    return respelled(value, lambda leaf: _zoned(_number(leaf), lambda t: t.replace(tzinfo=nowhere)))


def far_apart(value: Any) -> Iterator[Any]:
    """`local`, in the two zones whose clocks differ most."""
    for minutes in (-720, 825):
        zone = dt.timezone(dt.timedelta(minutes=minutes))
        yield respelled(local(value), functools.partial(_in_zone, zone))


def _number(leaf: Any) -> Any:
    if type(leaf) is float and leaf.is_integer():
        return int(leaf)
    if type(leaf) is Decimal and leaf.is_finite():
        return Decimal(str(values.plain(leaf)))
    return leaf


def _zoned(leaf: Any, change: Callable[[dt.datetime], dt.datetime]) -> Any:
    try:
        if isinstance(leaf, InstantText):
            return change(dt.datetime.fromisoformat(leaf)).isoformat()
        return change(leaf) if isinstance(leaf, dt.datetime) and leaf.tzinfo else leaf
    except (OverflowError, ValueError):  # the calendar ends there, or has no such day
        return leaf


def _in_zone(zone: dt.tzinfo, leaf: Any) -> Any:
    return _zoned(leaf, lambda time: time.astimezone(zone))


def _at_default(value: Any) -> set[str]:
    if isinstance(value, Filled):
        return {name for name, default in value.defaults.items() if value[name] == default}
    declared: Mapping[str, Any] = {}
    if isinstance(value, BaseModel):
        declared = type(value).model_fields
    elif dataclasses.is_dataclass(value):
        declared = {field.name: field for field in dataclasses.fields(value)}
    return {
        name
        for name, item in (fields_of(value) or {}).items()
        if (field := declared.get(name)) is not None
        and (item == field.default or (callable(field.default_factory) and not item))
    }


def others(value: Any, *, numbers: bool, zones: bool) -> Iterator[Any]:
    """Other spellings of `value`. Leaves of one kind are spelled alike, as by one caller.

    Without `numbers`, 17.0 is left out: it differs from 17 only where it is formatted. Without
    `zones`, so is the long list of them.
    """
    kinds: dict[type, list[Style]] = {}
    defaults: set[str] = set()
    for part in _parts(value):
        defaults |= _at_default(part)
        if (kind := _kind(part)) is not None and kind not in kinds and (numbers or kind is not int):
            kinds[kind] = _time_styles() if kind is dt.datetime else _STYLES[kind]
    few = sorted(defaults)[:_MOST_OMITTED]
    subsets = (frozenset(c) for n in range(len(few)) for c in itertools.combinations(few, n + 1))
    omits = list(dict.fromkeys([None, frozenset(defaults) or None, *subsets]))
    common = [styles[:2] if kind is dt.datetime else styles for kind, styles in kinds.items()]
    mixes: list[Any] = list(itertools.islice(itertools.product(*common, omits), _MOST_MIXED))
    if zones and dt.datetime in kinds:
        rest = [styles if kind is dt.datetime else styles[:1] for kind, styles in kinds.items()]
        mixes += itertools.product(*rest, omits[:2])
    for *styles, omit in mixes:
        chosen = dict(zip(kinds, styles, strict=True))
        yield respelled(value, functools.partial(_styled, chosen), omit)


def _styled(styles: Mapping[Any, Style], leaf: Any) -> Any:
    return styles.get(_kind(leaf), _same)(leaf)


def _parts(value: Any) -> Iterator[Any]:
    yield value
    inner = value if isinstance(value, dict) else fields_of(value)
    items = value if isinstance(value, list | tuple | set | frozenset) else (inner or {}).values()
    for item in items:
        yield from _parts(item)


def _kind(leaf: Any) -> type | None:
    if isinstance(leaf, dt.datetime | InstantText):
        return dt.datetime
    return Enum if isinstance(leaf, Enum) else type(leaf) if type(leaf) in _STYLES else None


def _same(leaf: Any) -> Any:
    return leaf


def _places(count: int, kind: Callable[[str], Any], number: Any) -> Any:
    text = f"{number:.{count}f}"
    return kind(text) if Decimal(text) == Decimal(str(number)) else number


_PLACES = [functools.partial(_places, n, kind) for kind in (str, Decimal) for n in (2, 1, 3, 4, 6)]
_STYLES: dict[type, list[Style]] = {
    int: [_same, lambda n: float(n) if abs(n) < 2**53 else n],
    float: [_same, *_PLACES[:2]],
    bool: [_same, str, int, lambda flag: str(flag).lower()],
    Decimal: [_same, str, values.plain, *_PLACES],
    UUID: [_same, str, lambda id: id.hex, lambda id: str(id).upper(), lambda id: id.hex.upper()],
    Enum: [_same, values.plain],
    dt.date: [_same, str],
    dt.time: [_same, str, lambda t: t if t.second or t.microsecond else t.isoformat("minutes")],
}


def _as_text(zone: dt.tzinfo, between: str, precision: str, utc: str, leaf: Any) -> Any:
    time = _in_zone(zone, leaf)
    if not isinstance(time, dt.datetime):
        return time
    text = time.isoformat(between, precision)
    return text.replace("+00:00", utc) if dt.datetime.fromisoformat(text) == time else time


@functools.cache
def _time_styles() -> list[Style]:
    """The commonest two come first."""
    minutes = [*range(-720, 841, 30), 345, 525, 765, 825]
    offsets = [dt.timezone(dt.timedelta(minutes=count)) for count in minutes]
    forms = [("T", "auto"), (" ", "auto"), ("T", "minutes"), ("T", "milliseconds")]
    named = map(zoneinfo.ZoneInfo, sorted(zoneinfo.available_timezones()))
    return [
        functools.partial(_in_zone, dt.UTC),
        *(functools.partial(_as_text, dt.UTC, *form, "Z") for form in forms),
        *(functools.partial(_as_text, zone, *form, "+00:00") for zone in offsets for form in forms),
        *(functools.partial(_in_zone, zone) for zone in (*offsets, *named)),
    ]
