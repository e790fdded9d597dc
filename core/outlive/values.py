"""Python values as JSON, and back again with the types that they had.

JSON's own types stand for themselves. Anything else is an object with a `"$"` member that names
its kind. Reading builds only the kinds listed here, pydantic models, dataclasses, enums and named
tuples, and runs none of their validators. A subclass of `str` comes back as `str`.
"""

import base64
import copy
import dataclasses
import datetime as dt
import hashlib
import importlib
import json
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from enum import Enum
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path, PosixPath, PurePath
from types import FunctionType
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import AnyUrl, BaseModel

from outlive.errors import UnreadableValue, UnstorableValue

_TAG = "$"
_JSON = frozenset({type(None), bool, float, str})
_MAX_DIGITS = 600  # Python may be set to refuse longer integers as decimal text
_HUGE = 10**_MAX_DIGITS
_USE = "Use JSON's types, bytes, dates, Decimal, UUID, enums, dataclasses or pydantic models."
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}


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


_SCALARS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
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
_SCALAR_KINDS = {kind: name for name, (kind, _, _) in _SCALARS.items()}

# Classes defined inside functions cannot be imported; this process still knows them.
_known: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def remember(cls: type) -> str:
    """Make `cls` readable in this process, and return the name that it is stored under."""
    generic = getattr(cls, "__pydantic_generic_metadata__", {}).get("origin")
    cls = generic or cls
    name = f"{cls.__module__}:{cls.__qualname__}"
    _known[name] = cls
    return name


def dumps(value: object, what: str = "value") -> bytes:
    """Encode `value`, or raise `UnstorableValue` naming the place under `what` that cannot be."""
    try:
        text = json.dumps(_pack(value, what), ensure_ascii=False, separators=(",", ":"))
    except RecursionError:
        raise UnstorableValue(f"{what} contains itself or is nested too deeply.") from None
    except UnstorableValue:
        raise
    except ValueError as error:
        raise UnstorableValue(f"{what} cannot be stored: {error}") from None
    # Escapes would join two lone surrogates into one character; raw bytes keep them apart.
    return text.encode("utf-8", "surrogatepass")


def loads(data: bytes, *, strict: bool = True) -> Any:
    """Decode what `dumps` wrote.

    With `strict=False`, for showing a record, nothing is imported and an object whose class is
    not at hand comes back as a dict of its fields.
    """
    try:
        text = data.decode("utf-8", "surrogatepass")
        if '{"$":' not in text:
            return json.loads(text)
        return json.loads(text, object_hook=lambda node: _unpack(node, strict))
    except ValueError as error:
        raise UnreadableValue(f"A stored value is damaged: {error}.") from error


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
    return json.dumps(plain(value), sort_keys=True)


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value) if abs(value) < _HUGE else hex(value)
    if isinstance(value, float):
        return int(value) if value.is_integer() else float(value)
    if isinstance(value, Decimal) and value.is_finite():
        return _plain_decimal(value)
    if name := _SCALAR_KINDS.get(type(value)):
        return _SCALARS[name][1](value)
    if isinstance(value, AnyUrl | PurePath | IPv4Address | IPv6Address):
        return str(value)
    if isinstance(value, Mapping):
        return _plain_pairs(value.items())
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=canonical)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if (fields := _fields(value)) is not None:
        return _plain_pairs([*fields.items(), *_extras(value).items()])
    return _plain_object(value)


def _plain_decimal(value: Decimal) -> int | float | str:
    if value and abs(value.adjusted()) >= _MAX_DIGITS:
        return str(value)
    if value == value.to_integral_value():
        return int(value)
    return float(value) if Decimal(str(float(value))) == value else f"{value:f}".rstrip("0")


def _plain_pairs(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    entries = [(_plain(key), _plain(item)) for key, item in pairs]
    found = {key if isinstance(key, str) else canonical(key): item for key, item in entries}
    if len(found) == len(entries):
        return found
    return {_TAG: sorted(map(list, entries), key=canonical)}  # keys such as 1 and "1"


def _plain_object(value: Any) -> str:
    """An object's text may round, shorten or mask it, so a digest of its whole state follows."""
    if isinstance(value, type) or (type(value) is FunctionType and "<" not in value.__qualname__):
        return f"{value.__module__}.{value.__qualname__}"
    try:
        state = [list(p) if isinstance(p, Iterator) else p for p in value.__reduce_ex__(2)]
    except TypeError:
        raise UnstorableValue(
            f"A {type(value).__qualname__} cannot be compared with another. {_USE}"
        ) from None
    digest = hashlib.blake2b(canonical(state).encode(), digest_size=16).hexdigest()
    text = str(value)
    return f"{type(value).__qualname__ if ' at 0x' in text else text} #{digest}"


def _extras(value: Any) -> dict[str, Any]:
    return (value.model_extra or {}) if isinstance(value, BaseModel) else {}


def _fields(value: Any) -> dict[str, Any] | None:
    if isinstance(value, BaseModel):
        declared = type(value).model_fields  # the instance also holds its cached properties
        return {name: item for name, item in vars(value).items() if name in declared}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    return None


def _pack(value: Any, path: str) -> Any:
    kind = type(value)
    if kind in _JSON or (kind is int and abs(value) < _HUGE):
        return value
    if kind is list:
        return [v if type(v) in _JSON else _pack(v, f"{path}[{i}]") for i, v in enumerate(value)]
    if kind is dict:
        if _TAG not in value and all(type(key) is str for key in value):
            return {
                k: v if type(v) in _JSON else _pack(v, f"{path}[{k!r}]") for k, v in value.items()
            }
        pairs = [[_pack(k, path), _pack(v, f"{path}[{k!r}]")] for k, v in value.items()]
        return {_TAG: "dict", "v": pairs}
    if name := _SCALAR_KINDS.get(kind):
        return {_TAG: name, "v": _SCALARS[name][1](value)}
    if kind in _COLLECTIONS.values():
        return {_TAG: kind.__name__, "v": _pack(list(value), path)}
    if isinstance(value, Enum):
        return {_TAG: "object", "class": remember(kind), "v": _pack(value.value, path)}
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, AnyUrl):
        return {_TAG: "object", "class": remember(kind), "v": str(value)}
    if (fields := _fields(value)) is not None:
        node = {_TAG: "object", "class": remember(kind), "v": _pack(fields, path)}
        if isinstance(value, BaseModel):
            node["set"] = sorted(value.model_fields_set)
            if extras := _extras(value):
                node["extra"] = _pack(extras, path)
        return node
    raise UnstorableValue(
        f"{path} is a {kind.__module__}.{kind.__qualname__}, which cannot be stored. {_USE}"
    )


def _unpack(node: dict[str, Any], strict: bool) -> Any:
    kind = node.get(_TAG)
    if kind is None:
        return node
    try:
        if kind == "dict":
            return dict(node["v"])
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](node["v"])
        if kind == "object":
            return _build(_find_class(node["class"], strict), node)
        return _SCALARS[kind][2](node["v"])
    except Exception as error:
        if not strict:
            return {**node["extra"], **node["v"]} if "extra" in node else node.get("v")
        raise UnreadableValue(
            f"A stored {node.get('class', kind)} cannot be rebuilt ({error}). Run code that "
            "defines it as it was when the value was stored."
        ) from error


def _find_class(name: str, may_import: bool) -> type:
    if (known := _known.get(name)) is not None:
        return known
    module, _, qualname = name.partition(":")
    try:
        found: Any = importlib.import_module(module) if may_import else sys.modules[module]
        for part in qualname.split("."):
            found = getattr(found, part)
    except (ImportError, AttributeError, KeyError):
        # A script's classes live in `__main__`, and under its own name once a worker imports it.
        twins = [
            cls
            for other, cls in list(_known.items())
            if cls.__qualname__ == qualname and "__main__" in (module, other.partition(":")[0])
        ]
        if len(twins) != 1:
            raise
        found = twins[0]
    if not isinstance(found, type):
        raise TypeError("not a class")
    return found


def _build(cls: type, node: dict[str, Any]) -> Any:
    fields = node["v"]
    if issubclass(cls, Enum | AnyUrl):
        return cls(fields)
    if issubclass(cls, BaseModel):
        return _build_model(cls, fields, set(node["set"]), node.get("extra", {}))
    if dataclasses.is_dataclass(cls):
        value = object.__new__(cls)
        for field in dataclasses.fields(cls):
            if field.default is not dataclasses.MISSING:
                fields.setdefault(field.name, field.default)
            elif field.default_factory is not dataclasses.MISSING and field.name not in fields:
                fields[field.name] = field.default_factory()
            if field.init or field.name in fields:
                _require([field.name], fields)
                object.__setattr__(value, field.name, fields[field.name])
        return value
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return cls(**fields)
    raise TypeError("not a model, dataclass, enum or named tuple")


def _build_model(
    cls: type[BaseModel], stored: dict[str, Any], given: set[str], extras: dict[str, Any]
) -> BaseModel:
    """`model_construct` would take one field's name for another's alias, and some coerce."""
    stored = {**extras, **stored}  # an extra may have become a field since
    _require([name for name, field in cls.model_fields.items() if field.is_required()], stored)
    fields: dict[str, Any] = {}
    for name, field in cls.model_fields.items():
        if name in stored:
            fields[name] = stored.pop(name)
        else:
            fields[name] = field.get_default(call_default_factory=True, validated_data=fields)
    model = cls.__new__(cls)
    state: dict[str, Any] = {"__dict__": fields, "__pydantic_fields_set__": given}
    if not cls.__pydantic_root_model__:
        allowed = cls.model_config.get("extra") == "allow"
        state["__pydantic_extra__"] = {**stored, **extras} if allowed else None
        state["__pydantic_private__"] = None
    if cls.__pydantic_post_init__:
        # It sets up private attributes. Whatever it does to fields is in the stored ones already.
        model.__setstate__(copy.deepcopy(state))
        model.model_post_init(None)
        state["__pydantic_private__"] = model.__pydantic_private__
    model.__setstate__(state)
    return model


def _require(names: list[str], fields: dict[str, Any]) -> None:
    if missing := [name for name in names if name not in fields]:
        raise TypeError(f"the stored value has no {', '.join(missing)}")
