"""A function's annotations, and what pydantic makes of them."""

import contextlib
import functools
import inspect
import sys
import typing
from collections.abc import Callable, Iterator
from types import UnionType
from typing import Any

import typing_extensions
from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python


def annotations_of(fn: Callable[..., Any]) -> dict[str, Any]:
    """Resolved one by one: some names exist only for type checkers."""
    signature = inspect.signature(fn)
    found = {name: p.annotation for name, p in signature.parameters.items()}
    found["return"] = signature.return_annotation
    for name, written in found.items():
        with contextlib.suppress(Exception):
            found[name] = _resolved(written, _body_of(fn))
    return found


def returned_by(fn: object) -> Any:
    """`Any` if it has no annotation, or names what exists only for type checkers."""
    with contextlib.suppress(Exception):
        body = _body_of(fn)
        return _resolved(body.__annotations__["return"], body)
    return Any


def _body_of(fn: Any) -> Any:
    fn = inspect.unwrap(fn)
    return _body_of(fn.func) if isinstance(fn, functools.partial) else fn


def _resolved(written: Any, body: Any) -> Any:
    if isinstance(written, type):
        return written
    holder = type("Holder", (), {"__annotations__": {"it": written}})
    scope = getattr(body, "__globals__", {})
    return typing.get_type_hints(holder, scope, include_extras=True)["it"]


def adapter_of(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(_for_pydantic(kind))


def schema_of(kind: Any, *, by_alias: bool = True) -> dict[str, Any] | None:
    """The JSON schema of a type, or None if JSON cannot say what it takes or anything would do."""
    with contextlib.suppress(Exception):  # a type's own hooks may raise anything
        schema = adapter_of(kind).json_schema(by_alias=by_alias, schema_generator=_Exact)
        return dict(to_jsonable_python(schema)) or None
    return None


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


class _Exact(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default", "skipped-discriminator"}  # noqa: RUF012

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        """Pydantic's own does not tell a Decimal from `float | str`, nor a number's places."""
        number, text = (found := super().decimal_schema(schema))["anyOf"]
        text["format"] = "decimal"
        if (places := schema.get("decimal_places")) is not None:
            number.setdefault("multipleOf", float(f"1e-{places}"))
        return found
