"""What an effect's function is declared to return, for a result that its own call did not give.

Whoever gives that result may not have the code, so it is checked against a schema that was stored
when the effect started. It gets its type when it is handed to code.
"""

import contextlib
import functools
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json, to_jsonable_python

from outlive import values
from outlive.db import Row, Store, envelope
from outlive.db.damage import Damage
from outlive.effects.annotations import adapter_of, parts_of, schema_of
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
        return adapter_of(self.annotation)

    @functools.cached_property
    def schema(self) -> dict[str, Any] | None:
        return schema_of(self.annotation)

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
