"""Python values as JSON, and back again with the types that they had.

JSON's own types stand for themselves. Anything else is an object with a `"$"` member that names
its kind. Reading builds only the kinds listed here, pydantic models, dataclasses, enums and named
tuples, and runs none of their validators. A subclass of `str` comes back as `str`.
"""

import json
from enum import Enum
from typing import Any

from pydantic import AnyUrl, BaseModel

from outlive.errors import UnreadableValue, UnstorableValue
from outlive.values.classes import build, find_class, remember
from outlive.values.kinds import HUGE, SCALAR_KINDS, SCALARS, TAG, USE, extras_of, fields_of

_JSON = frozenset({type(None), bool, float, str})
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}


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


def _pack(value: Any, path: str) -> Any:
    kind = type(value)
    if kind in _JSON or (kind is int and abs(value) < HUGE):
        return value
    if kind is list:
        return [v if type(v) in _JSON else _pack(v, f"{path}[{i}]") for i, v in enumerate(value)]
    if kind is dict:
        if TAG not in value and all(type(key) is str for key in value):
            return {
                k: v if type(v) in _JSON else _pack(v, f"{path}[{k!r}]") for k, v in value.items()
            }
        pairs = [[_pack(k, path), _pack(v, f"{path}[{k!r}]")] for k, v in value.items()]
        return {TAG: "dict", "v": pairs}
    if name := SCALAR_KINDS.get(kind):
        return {TAG: name, "v": SCALARS[name][1](value)}
    if kind in _COLLECTIONS.values():
        return {TAG: kind.__name__, "v": _pack(list(value), path)}
    if isinstance(value, Enum):
        return {TAG: "object", "class": remember(kind), "v": _pack(value.value, path)}
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, AnyUrl):
        return {TAG: "object", "class": remember(kind), "v": str(value)}
    if (fields := fields_of(value)) is not None:
        node = {TAG: "object", "class": remember(kind), "v": _pack(fields, path)}
        if isinstance(value, BaseModel):
            node["set"] = sorted(value.model_fields_set)
            if extras := extras_of(value):
                node["extra"] = _pack(extras, path)
        return node
    raise UnstorableValue(
        f"{path} is a {kind.__module__}.{kind.__qualname__}, which cannot be stored. {USE}"
    )


def _unpack(node: dict[str, Any], strict: bool) -> Any:
    kind = node.get(TAG)
    if kind is None:
        return node
    try:
        if kind == "dict":
            return dict(node["v"])
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](node["v"])
        if kind == "object":
            return build(find_class(node["class"], strict), node)
        return SCALARS[kind][2](node["v"])
    except Exception as error:
        if not strict:
            return {**node["extra"], **node["v"]} if "extra" in node else node.get("v")
        raise UnreadableValue(
            f"A stored {node.get('class', kind)} cannot be rebuilt ({error}). Run code that "
            "defines it as it was when the value was stored."
        ) from error
