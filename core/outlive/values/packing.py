"""Python values as a tree of JSON's types.

JSON's own types stand for themselves. Anything else is an object with a `"$"` member that names
its kind.
"""

import datetime as dt
import types
import typing
from dataclasses import dataclass
from enum import Enum
from typing import Any
from zoneinfo import ZoneInfo

from pydantic import AnyUrl, BaseModel

from outlive.errors import UnstorableValue
from outlive.values.classes import label
from outlive.values.kinds import HUGE, SCALAR_KINDS, SCALARS, TAG, USE, extras_of, fields_of
from outlive.values.objects import attributes_of, contents_of

COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
MAX_PARTS = 200_000  # an object may lead to the whole heap
_JSON = frozenset({type(None), bool, float, str})


@dataclass(frozen=True)
class Captured:
    """The storable form of a value that only `capture` takes."""

    text: str


class Packer:
    """Packs one value. With `whole`, it takes objects of any class, and leaves nothing out."""

    _as_is: frozenset[type] = _JSON  # within a list or dict, these need no call

    def __init__(self, *, whole: bool) -> None:
        self.needed_whole = False
        self._whole = whole
        self._within = 0  # how many objects' attributes lead here
        self._parts = 0
        self._open: set[int] = set()

    def pack(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind in _JSON or (kind is int and abs(value) < HUGE):
            return value
        if self._within:
            self._parts += 1
            if self._parts > MAX_PARTS:
                raise UnstorableValue(f"{path[:200]} leads to too many objects to be stored.")
        pack, as_is = self.pack, self._as_is
        if kind is list:
            return [v if type(v) in as_is else pack(v, f"{path}[{i}]") for i, v in enumerate(value)]
        if kind is dict:
            if TAG not in value and all(type(key) is str for key in value):
                return {
                    k: v if type(v) in as_is else pack(v, f"{path}[{k!r}]")
                    for k, v in value.items()
                }
            pairs = [[pack(k, path), pack(v, f"{path}[{k!r}]")] for k, v in value.items()]
            return {TAG: "dict", "v": pairs}
        if name := SCALAR_KINDS.get(kind):
            node = {TAG: name, "v": SCALARS[name][1](value)}
            return node | self._clock(value, path) if kind in (dt.datetime, dt.time) else node
        if kind in COLLECTIONS.values():
            return {TAG: kind.__name__, "v": pack(list(value), path)}
        if kind is Captured:
            self.needed_whole = True
            return {TAG: "captured", "v": value.text}
        if id(value) in self._open:
            raise UnstorableValue(f"{path} contains itself.")
        self._open.add(id(value))
        try:
            return self._object(value, path)
        finally:
            self._open.discard(id(value))

    def _object(self, value: Any, path: str) -> Any:
        kind = type(value)
        if isinstance(value, Enum):
            return {TAG: "object", **label(kind), "v": self.pack(value.value, path)}
        if isinstance(value, AnyUrl):
            return {TAG: "object", **label(kind), "v": str(value)}
        if isinstance(value, str) and not self._whole:
            text = {TAG: "text", **label(kind), "v": str.__str__(value)}
            return text | self._beside("state", attributes_of(value), path)
        if (fields := fields_of(value)) is not None:
            node = {TAG: "object", **label(kind), "v": self.pack(fields, path)}
            if isinstance(value, BaseModel):
                return node | self._model(value, fields, path)
            others = {k: v for k, v in attributes_of(value).items() if k not in fields}
            return node | self._beside("state", others, path)
        if not (self._whole or self._within):
            raise UnstorableValue(f"{path} is a {_name(kind)}, which cannot be stored. {USE}")
        self.needed_whole |= not self._within
        if isinstance(value, type) or typing.get_origin(value) is not None:
            return self._type(value, path)
        try:
            contents = contents_of(value)
        except TypeError as error:
            raise UnstorableValue(
                f"{path} is a {_name(kind)}, which cannot be stored: {error}."
            ) from None
        node = {TAG: "instance", **label(kind), "v": self._inside(contents, path)}
        if attributes := attributes_of(value):
            node["state"] = self._attributes(attributes, path)
        return node

    def _attributes(self, attributes: dict[str, Any], path: str) -> Any:
        return self._inside(attributes, path)

    def _model(self, model: BaseModel, fields: dict[str, Any], path: str) -> dict[str, Any]:
        cls = type(model)
        node: dict[str, Any] = {"set": sorted(model.model_fields_set)}
        if extras := extras_of(model):
            node["extra"] = self.pack(extras, path)
        if parameters := cls.__pydantic_generic_metadata__["args"]:
            node |= self._beside("generic", {"of": list(parameters)}, path)
        if private := getattr(model, "__pydantic_private__", None):
            # Reading runs a factory again, so a lock or a client that it makes need not be stored.
            made = {k for k, v in cls.__private_attributes__.items() if v.default_factory}
            node |= self._beside("private", private, path, made)
        if len(vars(model)) > len(fields):
            held = attributes_of(model)
            others = {k: held[k] for k in vars(model) if k in held and k not in fields}
            node |= self._beside("state", others, path)
        return node

    def _clock(self, value: dt.datetime | dt.time, path: str) -> dict[str, Any]:
        """What a moment's text leaves out."""
        node: dict[str, Any] = {"fold": 1} if value.fold else {}
        zone = value.tzinfo
        if isinstance(zone, dt.timezone):
            if zone.tzname(None) != dt.timezone(zone.utcoffset(None)).tzname(None):
                node["name"] = zone.tzname(None)
        elif zone is not None and not (isinstance(zone, ZoneInfo) and zone.key):
            fixed = {"tzinfo"} if zone.utcoffset(None) is not None else set()
            node |= self._beside("zone", {"tzinfo": zone}, path, fixed)
        return node

    def _type(self, value: Any, path: str) -> Any:
        origin, parameters = typing.get_origin(value), typing.get_args(value)
        if origin is typing.Annotated:
            return self.pack(parameters[0], path)
        if origin is None:
            origin = value
            parameters = getattr(value, "__pydantic_generic_metadata__", {}).get("args", ())
        node: dict[str, Any] = {TAG: "type"}
        if origin in (typing.Union, types.UnionType):
            node["v"] = "union"
        elif origin is typing.Literal:
            node["v"] = "literal"
        elif origin is types.NoneType:
            node["v"] = "none"
        elif isinstance(origin, type):
            node |= label(origin)
            node["v"] = node["class"]
        else:
            raise UnstorableValue(f"{path} is the type {value}, which cannot be stored.")
        return node | {"of": ["..." if p is ... else self._inside(p, path) for p in parameters]}

    def _inside(self, value: Any, path: str) -> Any:
        self._within += 1
        try:
            return self.pack(value, path)
        finally:
            self._within -= 1

    def _beside(
        self, member: str, attributes: dict[str, Any], path: str, spare: set[str] | None = None
    ) -> dict[str, Any]:
        """Attributes that are not fields. Unless `whole`, those that cannot be stored stay out."""
        kept = {}
        for name, item in attributes.items():
            try:
                kept[name] = self._inside(item, f"{path}.{name}")
            except (UnstorableValue, RecursionError):
                if self._whole and name not in (spare or ()):
                    raise
        if TAG in kept:
            return {member: {TAG: "dict", "v": list(kept.items())}}
        return {member: kept} if kept else {}


def _name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
