"""Reading an argument as its parameter's type, which an annotation or a JSON schema gives.

What is read serves to identify and compare calls. The body gets the argument as it came.
"""

import contextlib
import copy
import dataclasses
import datetime as dt
import functools
import re
import typing
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from decimal import Decimal
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, cast
from uuid import UUID

from pydantic import AwareDatetime, BaseModel, NaiveDatetime, TypeAdapter

from outlive import values
from outlive.effects.edit_checks import Signature
from outlive.effects.return_types import Returns
from outlive.values import freshness
from outlive.values.kinds import fields_of

_SCALARS = (bool, int, float, Decimal, UUID, dt.datetime, dt.date, dt.time, dt.timedelta)
_ALIASES: dict[Any, type] = {AwareDatetime: dt.datetime, NaiveDatetime: dt.datetime}
_FORMATS = {"date-time": dt.datetime, "date": dt.date, "time": dt.time, "uuid": UUID}
_JSON_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "null": NoneType}
_AMOUNT = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?")
_INSTANT = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d{6})?[+-]\d\d:\d\d")


class Arguments(dict[str, Any]):
    """A call's arguments for `guard`, with what is known of their types.

    Args:
        given: By name.
        annotations: Of the parameters.
        schema: The tool's JSON schema, for parameters without an annotation.
        factories: The parameters whose default is made anew for each call.
        defaults: Of parameters that the tool fills in by itself. They do not identify the call.
        returns: What the tool returns, as `Tool.returns` has it.
        signature: Gives what an approver's edit is checked against. By default that is `schema`.
    """

    def __init__(
        self,
        given: Mapping[str, Any],
        annotations: Mapping[str, Any] | None = None,
        *,
        schema: Mapping[str, Any] | None = None,
        factories: Collection[str] = (),
        defaults: Mapping[str, Any] | None = None,
        returns: Returns | None = None,
        signature: Callable[[], Signature] | None = None,
    ) -> None:
        super().__init__(given)
        self.returns = returns
        self.defaults = defaults or {}
        self.signature = signature or (lambda: Signature(schema=schema))
        self.types, self.factories = annotations or {}, factories
        if schema is not None:
            self.types = {**_Schema(schema, schema).properties(), **self.types}


class InstantText(str):
    """Text of no known type that is exactly how a datetime is written, and so equals that."""


class Filled(dict[str, Any]):
    """An object of a JSON schema, with the `defaults` that the schema gives."""

    defaults: Mapping[str, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class _Schema:
    node: Any
    root: Mapping[str, Any]

    def resolved(self) -> Mapping[str, Any]:
        node = self.node
        if isinstance(node, Mapping) and str(node.get("$ref")).startswith("#/"):
            node = functools.reduce(lambda at, key: at[key], node["$ref"][2:].split("/"), self.root)
        return node if isinstance(node, Mapping) else {}

    def properties(self) -> dict[str, "_Schema"]:
        return {k: _Schema(v, self.root) for k, v in self.resolved().get("properties", {}).items()}

    def read(self, value: Any) -> Any:
        node = self.resolved()
        listed = node.get("anyOf") or node.get("oneOf") or node.get("allOf") or [node]
        if isinstance(node.get("type"), list):
            listed = [{**node, "type": one} for one in node["type"]]
        options = [_Schema(one, self.root).resolved() for one in listed]
        options = [one for one in options if one.get("type") != "null"]
        if len(options) > 1:
            # This is how pydantic describes a Decimal.
            is_decimal = [one.get("type") for one in options] == ["number", "string"]
            if is_decimal and _AMOUNT.fullmatch(str(value)):
                return read(value, Decimal)
            return value if isinstance(value, str) else read(value)
        (node,) = options
        if isinstance(value, dict):
            inner = _Schema(node, self.root).properties()
            given = {k: v.node for k, v in inner.items() if isinstance(v.node, Mapping)}
            defaults = {k: read(v["default"], inner[k]) for k, v in given.items() if "default" in v}
            filled = Filled(defaults | {k: read(v, inner.get(k, Any)) for k, v in value.items()})
            filled.defaults = defaults
            return filled
        if isinstance(value, list):
            return [read(item, _Schema(node.get("items"), self.root)) for item in value]
        kind = _FORMATS.get(node.get("format", "")) or _JSON_TYPES.get(node.get("type", ""), Any)
        return read(value, kind)


def read(value: Any, kind: Any = Any) -> Any:
    """`value` as a `kind`, at every depth. What does not fit is left as it is."""
    if value is None or (type(value) is kind and kind in (str, int)):
        return value
    try:
        return kind.read(value) if isinstance(kind, _Schema) else _read(value, kind)
    except Exception:  # a model's own validators may raise anything
        return value


def _read(value: Any, kind: Any) -> Any:
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        return _read(value, inner[0])
    if origin in (Union, UnionType):
        return _read_either(value, [one for one in inner if one is not NoneType])
    if origin is Literal:
        return _read_either(value, list(dict.fromkeys(map(type, inner))))
    if named := getattr(kind, "__supertype__", None) or getattr(kind, "__value__", None):
        return _read(value, named)
    cls = origin or _ALIASES.get(kind, kind)
    cls = cls if isinstance(cls, type) else object
    if cls is str:
        return values.canonical(value).strip('"') if type(value) in _SCALARS else value
    if cls in _SCALARS or issubclass(cls, Enum):
        if issubclass(cls, Enum) and isinstance(value, str):
            members = cast(Any, cls).__members__.values()
            value = next((one for one in members if str(one.value) == value), value)
        # A float has fewer digits than its text may, and two amounts must not become one.
        if cls is float and not isinstance(value, bool):
            number = values.plain(Decimal(str(value)))
            return Decimal(number) if isinstance(number, str) else number
        return value if isinstance(value, cls) else _adapter(cls).validate_python(value)
    if isinstance(value, dict) and (issubclass(cls, BaseModel) or dataclasses.is_dataclass(cls)):
        return _read_model(value, kind)
    if (fields := fields_of(value)) is not None:
        hints = _hints(type(value))
        return with_fields(value, {k: read(v, hints.get(k, Any)) for k, v in fields.items()})
    if type(value) is dict:
        hints, rest = _hints(cls) if issubclass(cls, dict) else {}, inner[1] if inner[1:] else Any
        return {k: read(v, hints.get(k, rest)) for k, v in value.items()}
    if type(value) in (list, tuple, set, frozenset):
        fixed = cls is tuple and inner and inner[-1] is not ...
        kinds = inner if fixed else [inner[0] if inner else Any] * len(value)
        items = [read(item, one) for item, one in zip(value, kinds, strict=True)]
        return (frozenset if issubclass(cls, Set) else type(value))(items)
    return InstantText(value) if type(value) is str and _INSTANT.fullmatch(value) else value


def _read_either(value: Any, kinds: Sequence[Any]) -> Any:
    bare = [typing.get_args(k)[0] if typing.get_origin(k) is Annotated else k for k in kinds]
    if type(value) in bare:
        return _read(value, type(value))
    if len(bare) > 1 and isinstance(value, dict):
        with contextlib.suppress(Exception):
            chosen = type(_adapter(Union[tuple(kinds)]).validate_python(value))  # noqa: UP007
            bare = [chosen] if chosen in bare else bare
    for kind in sorted(bare, key=lambda one: one is str):
        with contextlib.suppress(Exception):
            return _read(value, kind)
    return value


def _read_model(given: dict[str, Any], kind: Any) -> Any:
    model = _adapter(kind).validate_python(given)
    fields = fields_of(model) or {}
    if isinstance(model, BaseModel):
        dropped = len(given) > len(model.model_fields_set)
    else:
        dropped = not given.keys() <= fields.keys()
    if dropped:  # the body gets the keys that the model ignores, so they count
        return read(given)
    return read(_without_new_ids(model, given))


def _without_new_ids(model: Any, given: Any) -> Any:
    """An id or a time that reading has just made is nothing that the caller said."""
    if isinstance(model, list) and isinstance(given, list):
        return [_without_new_ids(*pair) for pair in zip(model, given, strict=True)]
    if isinstance(model, dict) and isinstance(given, dict):
        return {k: _without_new_ids(v, given.get(k)) for k, v in model.items()}
    if (fields := fields_of(model)) is None or not isinstance(given, dict):
        return model
    made = {k for k, surely in freshness.factory_fields(model).items() if surely or k not in given}
    for name, value in fields.items():
        if name in made and not isinstance(value, dt.datetime) and isinstance(value, dt.date):
            continue  # today's date tells today's action from tomorrow's
        is_new = name in made and freshness.looks_fresh(value)
        fields[name] = None if is_new else _without_new_ids(value, given.get(name, {}))
    return with_fields(model, fields)


def with_fields(model: Any, fields: Mapping[str, Any]) -> Any:
    """A copy, unless nothing changes. No validator runs, and no field counts as newly set."""
    changed = {name: value for name, value in fields.items() if value is not getattr(model, name)}
    if not changed:
        return model
    if isinstance(model, tuple):
        return model._replace(**changed)  # type: ignore[attr-defined]
    other = copy.copy(model)
    for name, value in changed.items():
        object.__setattr__(other, name, value)
    return other


@functools.lru_cache(maxsize=512)
def _cached_hints(cls: type) -> dict[str, Any]:
    if issubclass(cls, BaseModel):
        return {name: field.annotation for name, field in cls.model_fields.items()}
    try:
        return typing.get_type_hints(cls)
    except NameError:
        return dict(getattr(cls, "__annotations__", {}))


_hints: Callable[[Any], dict[str, Any]] = _cached_hints
_adapter: Callable[[Any], TypeAdapter[Any]] = functools.lru_cache(maxsize=512)(TypeAdapter)
