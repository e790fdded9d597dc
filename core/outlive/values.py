"""Python values as JSON, and back again with the types that they had.

JSON's own types stand for themselves. Anything else is an object with a `"$"` member that names
its kind. Reading builds only the kinds listed here, pydantic models, dataclasses, enums and named
tuples, and runs none of their validators.
"""

import base64
import dataclasses
import datetime as dt
import importlib
import json
import sys
import weakref
from collections.abc import Callable, Mapping
from decimal import Decimal
from enum import Enum
from pathlib import Path, PosixPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import AnyUrl, BaseModel

from outlive.errors import UnreadableValue, UnstorableValue

_TAG = "$"
_JSON = frozenset({type(None), bool, int, float, str})
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}


def _write_datetime(value: dt.datetime) -> str:
    zone = getattr(value.tzinfo, "key", None)
    return f"{value.isoformat()} {zone}" if zone else value.isoformat()


def _read_datetime(text: str) -> dt.datetime:
    stamp, _, zone = text.partition(" ")
    value = dt.datetime.fromisoformat(stamp)
    return value.astimezone(ZoneInfo(zone)) if zone else value


_SCALARS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "bytes": (bytes, lambda v: base64.b64encode(v).decode(), base64.b64decode),
    "decimal": (Decimal, str, Decimal),
    "datetime": (dt.datetime, _write_datetime, _read_datetime),
    "date": (dt.date, dt.date.isoformat, dt.date.fromisoformat),
    "time": (dt.time, dt.time.isoformat, dt.time.fromisoformat),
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
    text = data.decode("utf-8", "surrogatepass")
    if '{"$":' not in text:
        return json.loads(text)
    return json.loads(text, object_hook=lambda node: _unpack(node, strict))


def plain(value: Any) -> Any:
    """`value` in JSON's types alone, for comparing and showing.

    What frameworks spell differently comes out the same: a model and its dict, 5 and 5.0.
    """
    if isinstance(value, Enum):
        return plain(value.value)
    if isinstance(value, Decimal) and value.is_finite():
        if value == value.to_integral_value():
            return int(value)
        return float(value) if Decimal(str(float(value))) == value else f"{value:f}".rstrip("0")
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if type(value) in _JSON:
        return value
    if name := _SCALAR_KINDS.get(type(value)):
        return _SCALARS[name][1](value)
    if isinstance(value, Mapping):
        return {str(plain(key)): plain(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=canonical)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    fields = _fields(value)
    return str(value) if fields is None else plain(fields)


def canonical(value: object) -> str:
    """Text that is equal exactly when the `plain` values are."""
    return json.dumps(plain(value), sort_keys=True)


def _fields(value: Any) -> dict[str, Any] | None:
    if isinstance(value, BaseModel):
        return dict(BaseModel.__iter__(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    return None


def _pack(value: Any, path: str) -> Any:
    kind = type(value)
    if kind in _JSON:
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
    if isinstance(value, AnyUrl):
        return {_TAG: "object", "class": remember(kind), "v": str(value)}
    if (fields := _fields(value)) is not None:
        node = {_TAG: "object", "class": remember(kind), "v": _pack(fields, path)}
        if isinstance(value, BaseModel):
            node["set"] = sorted(value.model_fields_set)
        return node
    raise UnstorableValue(
        f"{path} is a {kind.__module__}.{kind.__qualname__}, which cannot be stored. Use JSON's "
        "types, bytes, dates, Decimal, UUID, enums, dataclasses or pydantic models."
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
            return node.get("v")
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
        _require([n for n, field in cls.model_fields.items() if field.is_required()], fields)
        # Some libraries override `model_construct` to coerce; the values are already typed.
        construct = BaseModel.model_construct.__func__  # type: ignore[attr-defined]
        if cls.__pydantic_root_model__:
            construct = cls.model_construct.__func__  # type: ignore[attr-defined]
        return construct(cls, _fields_set=set(node["set"]), **fields)
    if dataclasses.is_dataclass(cls):
        value = object.__new__(cls)
        for field in dataclasses.fields(cls):
            if field.default is not dataclasses.MISSING:
                fields.setdefault(field.name, field.default)
            elif field.default_factory is not dataclasses.MISSING and field.name not in fields:
                fields[field.name] = field.default_factory()
            _require([field.name], fields)
            object.__setattr__(value, field.name, fields[field.name])
        return value
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return cls(**fields)
    raise TypeError("not a model, dataclass, enum or named tuple")


def _require(names: list[str], fields: dict[str, Any]) -> None:
    if missing := [name for name in names if name not in fields]:
        raise TypeError(f"the stored value has no {', '.join(missing)}")
