"""What a tool declares of its parameters: their schema for an approver, and a check of an edit."""

import contextlib
import functools
import inspect
import json
import typing
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from types import GenericAlias
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from outlive import values
from outlive.values import freshness
from outlive.values.kinds import fields_of


@dataclass(frozen=True)
class Signature:
    """What is known of a tool's parameters. Nothing is worked out until a person is asked."""

    source: Any = None
    """The tool's function, or the pydantic model of its arguments."""
    schema: Mapping[str, Any] | None = None
    """As the model is shown it. An approver may also set what it lists and the call left out."""
    _: KW_ONLY
    validate: Callable[[dict[str, Any]], object] | None = None
    """The framework's own check of all the arguments, which raises."""
    converts: bool = False
    """The tool gets an edit as `typed` gives it. Otherwise its framework converts it from JSON."""
    editable: bool = True

    def accepts(self, args: Mapping[str, Any], without: Collection[str] = ()) -> dict[str, Any]:
        """For `Wait.accepts`. A parameter of no known type has an empty schema."""
        if not self.editable:
            return {"type": "object", "properties": {name: {"readOnly": True} for name in args}}
        given = self.schema or {}
        listed, defined = given.get("properties") or {}, dict(given.get("$defs") or {})
        properties = {}
        for name in (name for name in {**args, **listed} if name in args or name not in without):
            own = dict(listed[name]) if isinstance(listed.get(name), Mapping) else {}
            # A framework's schema may leave out constraints, or require what has a default.
            if (field := self._field(name)) and (exact := self._schema_of(field, defined)):
                own = {k: own[k] for k in ("title", "description", "default") if k in own} | exact
            properties[name] = own
        kept = {key: given[key] for key in ("$schema", "definitions") if key in given}
        required = [name for name in properties if name in args and self._is_required(name)]
        whole = {"type": "object", "properties": properties, "required": required}
        return kept | whole | ({"$defs": defined} if defined else {})

    def typed(self, args: Mapping[str, Any], edits: Mapping[str, Any]) -> dict[str, Any]:
        """The edits of parameters that have a type, as the tool is to get them.

        Raises `ValueError`, in words for the approver, if the tool's own validators refuse one.
        """
        given = {name: with_defaults(args.get(name), value) for name, value in edits.items()}
        found: dict[str, Any] = {}
        if _is_model(self.source):
            with _blaming(edits):
                model = self.source.model_validate({**args, **given}, by_name=self.converts or None)
                found = {name: getattr(model, name) for name in edits if self._field(name)}
        for name in (name for name in edits if name not in found):
            if (field := self._field(name)) and (adapter := _adapter(field)):
                with _blaming(edits, name):
                    found[name] = _validated(adapter, given[name], self.converts or None)
        if self.validate is not None:
            with _blaming(edits):
                self.validate({**args, **given})
        return found if self.converts else {}

    def problem(self, args: Mapping[str, Any], edits: Mapping[str, Any]) -> str | None:
        try:
            self.typed(args, edits)
        except ValueError as error:
            return str(error)
        return None

    def _field(self, name: str) -> FieldInfo | None:
        return self._fields.get(name) or (None if self.schema else self._fields.get("**"))

    def _is_required(self, name: str) -> bool:
        if (field := self._fields.get(name)) is not None:
            return field.is_required()
        return name in (self.schema or {}).get("required", ())

    @functools.cached_property
    def _fields(self) -> dict[str, FieldInfo]:
        if _is_model(self.source):
            return dict(self.source.model_fields)
        found: dict[str, FieldInfo] = {}
        with contextlib.suppress(TypeError, ValueError):  # it has no signature
            kinds = annotations_of(self.source)
            for name, one in inspect.signature(self.source).parameters.items():
                kind = kinds[name]
                if kind is one.empty or isinstance(kind, str):
                    kind = Any
                if one.kind is one.VAR_POSITIONAL:
                    kind = GenericAlias(tuple, (kind, ...))
                default = ... if one.default is one.empty else one.default
                field = FieldInfo.from_annotated_attribute(kind, default)
                found["**" if one.kind is one.VAR_KEYWORD else name] = field
        return found

    def _schema_of(self, field: FieldInfo, defined: dict[str, Any]) -> dict[str, Any] | None:
        if (schema := schema_of(field.rebuild_annotation())) is None:
            return None
        # A model is shown with the names of its fields, whatever aliases it takes.
        by_name = self.converts and _json_schema(field.rebuild_annotation(), by_alias=False)
        if by_name and by_name != schema:
            by_name = json.loads(json.dumps(by_name).replace('"#/$defs/', '"#/$defs/shown'))
            defined |= {f"shown{k}": v for k, v in by_name.pop("$defs", {}).items()}
            schema = {"$defs": schema.pop("$defs", {}), "anyOf": [by_name, schema]}
        defined |= schema.pop("$defs", {})
        return schema | ({"description": field.description} if field.description else {})


def schema_of(kind: Any) -> dict[str, Any] | None:
    """The JSON schema of a type, or None if JSON cannot say what it takes."""
    return _json_schema(kind, by_alias=True)


def annotations_of(fn: Callable[..., Any]) -> dict[str, Any]:
    """Resolved one by one: some names exist only for type checkers."""
    signature = inspect.signature(fn)
    found = {name: p.annotation for name, p in signature.parameters.items()}
    found["return"] = signature.return_annotation
    scope = getattr(inspect.unwrap(fn), "__globals__", {})
    for name, annotation in found.items():
        if isinstance(annotation, str):
            with contextlib.suppress(Exception):
                holder = type("Holder", (), {"__annotations__": {name: annotation}})
                found[name] = typing.get_type_hints(holder, scope, include_extras=True)[name]
    return found


def with_defaults(shown: Any, edited: Any) -> Any:
    """A fresh default that an edit leaves out stays as it was shown."""
    if isinstance(shown, list | tuple) and isinstance(edited, list) and len(shown) == len(edited):
        return [with_defaults(*pair) for pair in zip(shown, edited, strict=True)]
    fields = shown if isinstance(shown, dict) else fields_of(shown)
    if fields is None or not isinstance(edited, dict):
        return edited
    kept = {name: fields[name] for name in freshness.factory_fields(shown)}
    return kept | {name: with_defaults(fields.get(name), item) for name, item in edited.items()}


def reason_of(error: Exception, *path: str, among: Collection[str] | None = None) -> str:
    """What a validator has said, on one line. With `among`, only of those fields or of all."""
    if not isinstance(error, ValidationError):
        return ": ".join([*path, str(error) or type(error).__name__])
    faults = []
    for one in error.errors():
        where = [*path, *map(str, one["loc"])]
        if among is None or not where or where[0] in among:
            words = one["msg"].removeprefix("Value error, ")
            faults.append(f"{'.'.join(where)}: {words}" if where else words)
    return "; ".join(faults)


@contextlib.contextmanager
def _blaming(edits: Collection[str], *path: str) -> typing.Iterator[None]:
    try:
        yield
    except Exception as error:  # a validator may raise anything
        if words := reason_of(error, *path, among=edits):
            raise ValueError(words) from error


def _validated(adapter: TypeAdapter[Any], value: Any, by_name: bool | None) -> Any:
    try:
        return adapter.validate_python(value, by_name=by_name)
    except ValidationError:  # a strict type takes a date's text only from JSON
        with contextlib.suppress(ValidationError):
            return adapter.validate_json(values.canonical(value), by_name=by_name)
        raise


def _adapter(field: FieldInfo) -> TypeAdapter[Any] | None:
    kind = field.rebuild_annotation()
    return TypeAdapter(kind) if schema_of(kind) else None


def _is_model(source: Any) -> bool:
    return isinstance(source, type) and issubclass(source, BaseModel)


def _json_schema(kind: Any, *, by_alias: bool) -> dict[str, Any] | None:
    try:
        return TypeAdapter(kind).json_schema(by_alias=by_alias, schema_generator=_Exact) or None
    except Exception:  # a type's own hooks may raise anything
        return None


class _Exact(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default", "skipped-discriminator"}  # noqa: RUF012

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        """Pydantic's own does not tell a Decimal from `float | str`, nor a number's places."""
        number, text = (found := super().decimal_schema(schema))["anyOf"]
        text["format"] = "decimal"
        if (places := schema.get("decimal_places")) is not None:
            number.setdefault("multipleOf", float(f"1e-{places}"))
        return found
