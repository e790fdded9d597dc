"""Python values as JSON, and back again with the types that they had.

Reading runs no `__init__` and no validator of a model or plain object, and calls nothing that a
record names.
"""

import datetime as dt
import json
import typing
from typing import Any

from outlive.errors import UnreadableValue, UnstorableValue
from outlive.values.classes import build, find_class
from outlive.values.exceptions import Lost, rebuild
from outlive.values.kinds import SCALARS, TAG
from outlive.values.objects import assemble
from outlive.values.packing import COLLECTIONS, Captured, Packer
from outlive.values.partial_exceptions import Salvager

_FORMS: dict[str, Any] = {"union": typing.Union, "literal": typing.Literal, "none": type(None)}
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def dumps(value: object, what: str = "value") -> bytes:
    """Encode `value`, or raise `UnstorableValue` naming the place under `what` that cannot be."""
    # Escapes would join two lone surrogates into one character; raw bytes keep them apart.
    return _write(Packer(whole=False), value, what).encode("utf-8", "surrogatepass")


def loads(data: bytes, *, strict: bool = True) -> Any:
    """Decode what `dumps` wrote.

    With `strict=False`, for showing a record, nothing is imported and an object whose class is
    not at hand comes back as a dict of its fields.
    """
    return _read(data, strict)


def capture(value: object, what: str = "value") -> Any:
    """A form of `value` that `dumps` takes, and from which `restore` gives all of it back.

    Beyond what `dumps` takes, `value` may hold plain objects, subclasses of the builtin types and
    the standard collections. Where `dumps` loses nothing, the form is `value` itself. Whatever
    has live or hidden state raises `UnstorableValue`.
    """
    packer = Packer(whole=True)
    text = _write(packer, value, what)
    return Captured(text) if packer.needed_whole else value


def restore(form: Any) -> Any:
    """The value that `capture` made `form` from. Raises `UnreadableValue` if a class is gone."""
    return _read(form.text, strict=True) if type(form) is Captured else form


def salvage(error: BaseException) -> Captured:
    """A storable form of `error` and its data, without credentials."""
    node = Salvager().error(error, type(error).__name__)
    return Captured(_encode(node))


def revive(form: Captured) -> BaseException:
    """What `salvage` was given. A part that cannot be rebuilt raises when it is used."""

    def unpack(node: dict[str, Any]) -> Any:
        try:
            return _unpack(node, strict=True)
        except UnreadableValue:
            if node[TAG] == "error":
                raise
            return Lost(f"A {node.get('class', node[TAG])}")

    return json.loads(form.text, object_hook=unpack)  # type: ignore[no-any-return]


def _write(packer: Packer, value: object, what: str) -> str:
    try:
        return _encode(packer.pack(value, what))
    except RecursionError:
        raise UnstorableValue(f"{what} contains itself or is nested too deeply.") from None
    except UnstorableValue:
        raise
    except ValueError as error:
        raise UnstorableValue(f"{what} cannot be stored: {error}") from None


def _read(data: bytes | str, strict: bool) -> Any:
    try:
        text = data if isinstance(data, str) else data.decode("utf-8", "surrogatepass")
        if '{"$":' not in text:
            return json.loads(text)
        return json.loads(text, object_hook=lambda node: _unpack(node, strict))
    except ValueError as error:
        raise UnreadableValue(f"A stored value is damaged: {error}.") from error


def _unpack(node: dict[str, Any], strict: bool) -> Any:
    kind = node.get(TAG)
    if kind is None:
        return node
    try:
        return _rebuild(kind, node, strict)
    except Exception as error:
        if not strict or kind == "text":
            return _outline(node)
        raise UnreadableValue(
            f"A stored {node.get('class', kind)} cannot be rebuilt ({error}). Run code that "
            "defines it as it was when the value was stored."
        ) from error


def _rebuild(kind: str, node: dict[str, Any], strict: bool) -> Any:
    held = node["v"]
    if kind == "dict":
        return dict(held)
    if kind in COLLECTIONS:
        return COLLECTIONS[kind](held)
    if kind == "object":
        if not strict:
            node.pop("generic", None)  # its parameters have been read as names only
        return build(find_class(node["class"], strict, node.get("script")), node)
    if kind in SCALARS:
        value = SCALARS[kind][2](held)
        return _set_clock(value, node) if len(node) > 2 else value
    if not strict:
        return _read(held, strict) if kind == "captured" else _outline(node)
    if kind == "captured":
        return Captured(held)
    if kind == "error":
        return rebuild(node)
    if kind == "lost":
        return Lost(held)
    if kind == "type":
        form: Any = _FORMS.get(held) or find_class(held, strict, node.get("script"))
        of = tuple(... if part == "..." and held != "literal" else part for part in node["of"])
        return form[of] if of else form
    if kind in ("instance", "text"):
        return assemble(
            find_class(node["class"], strict, node.get("script")), held, node.get("state", {})
        )
    raise KeyError(kind)


def _set_clock(value: Any, node: dict[str, Any]) -> Any:
    zone = value.tzinfo
    if "name" in node:
        zone = dt.timezone(value.utcoffset(), node["name"])
    elif isinstance(stored := node.get("zone", {}).get("tzinfo"), dt.tzinfo):
        zone = stored
    return value.replace(tzinfo=zone, fold=node.get("fold", value.fold))


def _outline(node: dict[str, Any]) -> Any:
    """What an object holds, without its class."""
    if node[TAG] == "error":
        return {"args": node["v"], **node["members"], **node["state"]}
    if node[TAG] == "lost":
        return "(not stored)"
    if "extra" in node:
        return {**node["extra"], **node["v"]}
    return node.get("state") if node.get("v") is None else node["v"]
