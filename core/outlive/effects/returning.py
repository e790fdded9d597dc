"""What an effect's function is declared to return, for a result that its own call did not give.

Whoever gives that result may not have the code, so it is checked against a schema that was stored
when the effect started. It gets its type when it is handed to code.
"""

import contextlib
import functools
import sys
import typing
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any, NamedTuple

import typing_extensions
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json, to_jsonable_python

from outlive import values
from outlive.db import Row, Store, envelope
from outlive.db.damage import Damage
from outlive.errors import InvalidInput, UnstorableValue
from outlive.values import schemas

_PLAIN = (str, int, float, bool, NoneType, dict, list, Any, Mapping, Sequence)
_FORMS = (typing.Union, UnionType)
_ANY_TEXT = {"type", "title", "description"}


@dataclass(frozen=True, eq=False)
class Returns:
    annotation: Any
    for_model: bool = False
    """The function is a tool, and no code reads its result."""
    as_data: bool = False
    """Its own results are stored as JSON's types, so any other is handed over in those too."""

    @functools.cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(_for_pydantic(self.annotation))

    @functools.cached_property
    def schema(self) -> dict[str, Any] | None:
        """None if JSON cannot describe the type, or if anything would do."""
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            return dict(to_jsonable_python(self._adapter.json_schema())) or None
        return None

    @functools.cached_property
    def is_plain(self) -> bool:
        return all(part in (*_PLAIN, *_FORMS) for part in parts_of(self.annotation))

    def convert(self, value: Any) -> Any:
        """Raises whatever the type's validators do."""
        try:
            typed = self._adapter.validate_python(value)
        except ValidationError:
            # A strict model takes JSON only as text, and an object may be of a class that is alike.
            typed = self._adapter.validate_json(to_json(value))
        return self._adapter.dump_python(typed, mode="json") if self.as_data else typed


def _for_pydantic(annotation: Any) -> Any:
    """Before Python 3.12, it takes a TypedDict only from `typing_extensions`."""
    if sys.version_info >= (3, 12) or not any(map(typing.is_typeddict, parts_of(annotation))):
        return annotation
    if (origin := typing.get_origin(annotation)) is not None:
        inner = tuple(map(_for_pydantic, typing.get_args(annotation)))
        form = typing.Union if origin is UnionType else origin
        return form[inner if inner[1:] else inner[0]]
    fields = {}
    for name, hint in typing.get_type_hints(annotation, include_extras=True).items():
        if typing.get_origin(hint) not in (typing.Required, typing.NotRequired):
            is_required = name in annotation.__required_keys__
            hint = hint if is_required else typing.NotRequired[hint]
        fields[name] = _for_pydantic(hint)
    return typing.cast(Any, typing_extensions.TypedDict)(annotation.__name__, fields)


def parts_of(annotation: Any) -> Iterator[Any]:
    if typing.get_origin(annotation) is typing.Annotated:
        yield from parts_of(typing.get_args(annotation)[0])
        return
    yield typing.get_origin(annotation) or annotation
    for argument in typing.get_args(annotation):
        yield from parts_of(argument)


class Expected(NamedTuple):
    """Stored while an attempt has no result of its own. Rows of earlier releases have none."""

    settle_after: float
    schema: dict[str, Any] | None = None
    takes_anything: bool = False
    annotation: str | None = None
    """Encoded, for an `undo` in a process that has not called the tool."""


@functools.lru_cache(maxsize=1024)
def expecting(returns: Returns | None, settle_after: float, has_undo: bool) -> bytes:
    """An `Expected`, packed."""
    return envelope.seal(_encoded(returns, settle_after, has_undo), "The schema of a result")


def _encoded(returns: Returns | None, settle_after: float, has_undo: bool) -> bytes:
    if returns is None or returns.schema is None:
        return values.dumps([settle_after])
    is_unread = returns.for_model and returns.is_plain and not has_undo
    annotation = None
    if has_undo and not (returns.is_plain or returns.as_data):
        with contextlib.suppress(UnstorableValue):
            annotation = values.dumps(values.capture(returns.annotation)).decode()
    takes_anything = is_unread or returns.annotation is NoneType
    return values.dumps([settle_after, returns.schema, takes_anything, annotation])


def expected_of(store: Store, row: Row, damage: Damage | None = None) -> Expected | None:
    def read() -> Expected:
        return Expected(*store.unpack(row.expected, strict=False)[: len(Expected._fields)])

    found: Expected | None = row.expected and (damage or Damage(store)).read("returns", read)
    return found


def checked(store: Store, row: Row, result: Any) -> Any:
    """The result to store. Raises `InvalidInput` if it cannot be what the function returns."""
    expected = expected_of(store, row)
    if expected is None or expected.schema is None or expected.takes_anything:
        return result
    schema, what = expected.schema, f"This cannot be the result of {row.name}"
    if result is None and schema.get("type") == "string" and schema.keys() <= _ANY_TEXT:
        return ""
    if not (faults := schemas.faults(schema, values.plain(result))):
        return result
    if result is None:
        raise InvalidInput(what, {"": "it returns a value, so give the one that the service has"})
    # An object has its fields by name, where the schema has them by alias.
    with contextlib.suppress(ValueError):
        is_instance = type(result).__name__ == schema.get("title")
        if is_instance or not schemas.faults(schema, to_jsonable_python(result)):
            return result
    raise InvalidInput(what, faults)
