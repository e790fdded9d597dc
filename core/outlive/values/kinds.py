"""The kinds of value beyond JSON's own, and what each consists of."""

import base64
import dataclasses
import datetime as dt
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path, PosixPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel

TAG = "$"
MAX_DIGITS = 600  # Python may be set to refuse longer integers as decimal text
HUGE = 10**MAX_DIGITS
USE = "Use JSON's types, bytes, dates, Decimal, UUID, enums, dataclasses or pydantic models."


def _write_zoned(value: dt.datetime | dt.time) -> str:
    zone = getattr(value.tzinfo, "key", None)
    return f"{value.isoformat()} {zone}" if zone else value.isoformat()


def _read_datetime(text: str) -> dt.datetime:
    stamp, _, zone = text.partition(" ")
    value = dt.datetime.fromisoformat(stamp)
    if not zone:
        return value
    for fold in (0, 1):
        local = value.replace(tzinfo=ZoneInfo(zone), fold=fold)
        if local.utcoffset() == value.utcoffset():
            return local
    return value.astimezone(ZoneInfo(zone))  # the zone's rules have changed; the instant has not


def _read_time(text: str) -> dt.time:
    stamp, _, zone = text.partition(" ")
    value = dt.time.fromisoformat(stamp)
    return value.replace(tzinfo=ZoneInfo(zone)) if zone else value


SCALARS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "bytes": (bytes, lambda v: base64.b64encode(v).decode(), base64.b64decode),
    "int": (int, hex, lambda v: int(v, 16)),
    "decimal": (Decimal, str, Decimal),
    "datetime": (dt.datetime, _write_zoned, _read_datetime),
    "date": (dt.date, dt.date.isoformat, dt.date.fromisoformat),
    "time": (dt.time, _write_zoned, _read_time),
    "timedelta": (
        dt.timedelta,
        lambda v: [v.days, v.seconds, v.microseconds],
        lambda v: dt.timedelta(*v),
    ),
    "uuid": (UUID, str, UUID),
    "path": (PosixPath, str, Path),
}
SCALAR_KINDS = {kind: name for name, (kind, _, _) in SCALARS.items()}


def extras_of(value: Any) -> dict[str, Any]:
    return (value.model_extra or {}) if isinstance(value, BaseModel) else {}


def fields_of(value: Any) -> dict[str, Any] | None:
    if isinstance(value, BaseModel):
        declared = type(value).model_fields  # the instance also holds its cached properties
        return {name: item for name, item in vars(value).items() if name in declared}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    return None
