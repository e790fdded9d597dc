"""The framework's values as stored ones, and back with the types that they had.

The framework's `to_dict` loses types, and skips what it cannot write. Here a message, a content,
a response or a session is a dict of those attributes that differ from a blank one's, and all else
is left to `values.capture`. Only `raw_representation`, the provider's own object, stays out, as it
does from the framework's own copies.
"""

import functools
from collections.abc import Callable
from enum import Enum
from typing import Any, TypeVar

from agent_framework import (
    AgentResponse,
    AgentResponseUpdate,
    AgentSession,
    ChatResponse,
    ChatResponseUpdate,
    Content,
    Message,
)

from outlive import UnreadableValue, UnstorableValue
from outlive.adapter import Codec, assemble, attributes_of, contents_of, set_attributes, values

T = TypeVar("T")

KIND, _CLASS, _RAW = "@", "@class", "raw_representation"
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
# A blank one supplies the attributes that a later release of the framework adds.
_BLANKS: dict[type, Callable[[dict[str, Any]], Any]] = {
    Content: lambda held: Content(held["type"]),
    Message: lambda _: Message(""),
    ChatResponse: lambda _: ChatResponse(),
    ChatResponseUpdate: lambda _: ChatResponseUpdate(),
    AgentResponse: lambda _: AgentResponse(),
    AgentResponseUpdate: lambda _: AgentResponseUpdate(),
    AgentSession: lambda _: AgentSession(session_id="-"),
}
_KINDS = {cls.__name__: cls for cls in _BLANKS}


def dump(value: Any, what: str = "value") -> Any:
    """A form that the ledger stores. Raises `UnstorableValue`, naming the place under `what`."""
    return values.capture(flatten(value, what), what)


def dump_text(value: Any, what: str = "value") -> str:
    """`dump` as JSON that shows all of its structure. `values.loads` reads it, for `load`."""
    form = dump(value, what)
    if isinstance(form, values.packing.Captured):
        return form.text
    return values.dumps(form, what).decode("utf-8", "surrogatepass")


def dump_tree(value: Any, what: str = "value") -> Any:
    """A tree of JSON's types, for a caller that writes the text itself. It reads as `dump_text`."""
    try:
        return values.packing.Packer(whole=True).pack(flatten(value, what), what)
    except RecursionError:
        raise _too_deep(what) from None
    except UnstorableValue:
        raise
    except ValueError as error:
        raise UnstorableValue(f"{what} cannot be stored: {error}") from None


def load(stored: Any) -> Any:
    """The value that `dump` was given."""
    return _Building().walk(values.restore(stored))


def flatten(value: Any, what: str = "value") -> Any:
    """The first half of `dump`: `value` with a dict in the place of each framework object."""
    try:
        return _Flattening().walk(value)
    except RecursionError:
        raise _too_deep(what) from None


def _too_deep(what: str) -> UnstorableValue:
    return UnstorableValue(f"{what} contains itself or is nested too deeply.")


class Values(Codec[T]):
    """For whatever a run records that may hold the framework's objects."""

    def dump(self, value: T) -> Any:
        return dump(value)

    def load(self, stored: Any) -> T:
        return load(stored)  # type: ignore[no-any-return]


class _Walk:
    """Copies lists and dicts, and any other object only if something in it is replaced."""

    def __init__(self) -> None:
        self._replaced = 0
        self._met: dict[int, tuple[Any, Any]] = {}  # holds the original, so that its id is not used

    def walk(self, value: Any) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return value
        if kind is list or kind is tuple:
            return kind(map(self.walk, value))
        return self._dict(value) if kind is dict else self._object(value)

    def _dict(self, value: dict[Any, Any]) -> Any:
        return self._each(value)

    def _each(self, value: dict[Any, Any]) -> dict[Any, Any]:
        return {k: item if type(item) in _SCALARS else self.walk(item) for k, item in value.items()}

    def _object(self, value: Any) -> Any:
        if isinstance(value, type | Enum | set | frozenset):
            return value
        if id(value) in self._met:
            made = self._met[id(value)][1]
            self._replaced += made is not value
            return made
        try:
            contents = contents_of(value)
        except TypeError:
            return value  # `values` knows it as a whole, or refuses it by name
        before, self._met[id(value)] = self._replaced, (value, value)
        contents, attributes = self.walk(contents), self._each(attributes_of(value))
        if self._replaced == before:
            return value
        made = assemble(type(value), contents, attributes)
        self._met[id(value)] = value, made
        return made


class _Flattening(_Walk):
    def _dict(self, value: dict[Any, Any]) -> Any:
        if KIND not in value:
            return self._each(value)
        self._replaced += 1
        return {KIND: "dict", "items": [[key, self.walk(item)] for key, item in value.items()]}

    def _object(self, value: Any) -> Any:
        kind = type(value)
        base = kind if kind in _BLANKS else next((c for c in kind.__mro__ if c in _BLANKS), None)
        if base is None:
            return super()._object(value)
        self._replaced += 1
        held = vars(value) if kind is base else attributes_of(value)
        blank, unset = _defaults(base, held["type"] if base is Content else None)
        node: dict[str, Any] = {KIND: base.__name__}
        if kind is not base:
            node[_CLASS] = kind
        for name, item in held.items():
            if item is None and name in unset:  # nearly all of a content's fifty attributes
                continue
            if name == "annotations" and item:
                item = [_without_raw(annotation) for annotation in item]
            is_blank = name in blank and _is_default(item, blank[name])
            if name == "type" or not (is_blank or name == _RAW):
                node[name] = self.walk(item)
        return node


class _Building(_Walk):
    def _dict(self, value: dict[Any, Any]) -> Any:
        held = self._each(value)
        if KIND not in held:
            return held
        self._replaced += 1
        if (kind := held.pop(KIND)) == "dict":
            return dict(held["items"])
        if kind not in _KINDS:
            raise UnreadableValue(f"A stored {kind} cannot be rebuilt: upgrade Outlive.")
        base = _KINDS[kind]
        made = _maker(base, held["type"] if base is Content else None)()
        # A process that only shows the value may not have its class.
        if not isinstance(cls := held.pop(_CLASS, None), type):
            vars(made).update(held)
            return made
        own: Any = object.__new__(cls)
        set_attributes(own, vars(made) | held)
        return own


@functools.lru_cache(maxsize=256)
def _defaults(base: type, kind: str | None) -> tuple[dict[str, Any], frozenset[str]]:
    """A blank one's attributes, and the names of those that are left out if they are None."""
    blank = dict(vars(_BLANKS[base]({"type": kind})))
    return blank, frozenset(name for name, item in blank.items() if item is None) - {"type"}


@functools.lru_cache(maxsize=256)
def _maker(base: type, kind: str | None) -> Callable[[], Any]:
    """Makes blank ones. Copying is quicker than `__init__`, and will do if all is empty."""
    blank = _defaults(base, kind)[0]
    own = [name for name, item in blank.items() if type(item) not in _SCALARS]
    is_empty = not any(item for name, item in blank.items() if name != "type")
    if not (is_empty and all(type(blank[name]) in (dict, list) for name in own)):
        return lambda: _BLANKS[base]({"type": kind})

    def copy() -> Any:
        made: Any = object.__new__(base)
        made.__dict__ = held = blank.copy()
        for name in own:
            held[name] = blank[name].copy()
        return made

    return copy


def _is_default(item: Any, default: Any) -> bool:
    return item is default or (type(item) is type(default) in (dict, list) and item == default)


def _without_raw(annotation: Any) -> Any:
    if type(annotation) is not dict:
        return annotation
    return {name: item for name, item in annotation.items() if name != _RAW}
